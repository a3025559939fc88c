"""What follows a convolution, fused: instance norm or a bias, an AdaIN style, the activation and a residual sum.

A program handles `CHANNELS` channels of one split of an image's pixels. A first kernel writes each split's sums, and a
second adds those up and applies them. The activation is GELU, or a leaky ReLU whose `slope` may also be 0 or 1.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from i2i_zoo.ops.cuda.operators import allocate_map, convert_to_channels_last, register_backward

PIXELS, CHANNELS, MAX_SPLITS = tl.constexpr(64), tl.constexpr(32), tl.constexpr(64)
# Enough for several programs on each multiprocessor.
_PROGRAM_COUNT = 1024


@triton.jit
def _locate(pixel_count: tl.tensor, channel_count: tl.tensor, split_size: tl.tensor) -> Any:
    """This program's image offset, its channels, and its range of pixels."""
    start = tl.program_id(1) * split_size
    block_count = tl.cdiv(channel_count, CHANNELS)
    image = (tl.program_id(0) // block_count).to(tl.int64)
    channels = tl.program_id(0) % block_count * CHANNELS + tl.arange(0, CHANNELS)
    return image, channels, start, tl.minimum(start + split_size, pixel_count)


@triton.jit
def _index_tile(
    image: tl.tensor,
    channels: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    pixel_count: tl.tensor,
    channel_count: tl.tensor,
) -> Any:
    pixels = first + tl.arange(0, PIXELS)[:, None]
    offsets = image * pixel_count * channel_count + (pixels * channel_count + channels[None, :])
    return offsets, (pixels < stop) & (channels < channel_count)[None, :]


@triton.jit
def _load_pair(pointer: tl.tensor, row: tl.tensor, channels: tl.tensor, channel_count: tl.tensor) -> Any:
    """From a tensor of shape (rows, 2, channel_count)."""
    pointers, mask = pointer + row * 2 * channel_count + channels, channels < channel_count
    return tl.load(pointers, mask, 0.0).to(tl.float32), tl.load(pointers + channel_count, mask, 0.0).to(tl.float32)


@triton.jit
def _store_pair(
    pointer: tl.tensor,
    row: tl.tensor,
    channels: tl.tensor,
    channel_count: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
) -> None:
    pointers, mask = pointer + row * 2 * channel_count + channels, channels < channel_count
    tl.store(pointers, first, mask)
    tl.store(pointers + channel_count, second, mask)


@triton.jit
def _sum_splits(sums_ptr: tl.tensor, image: tl.tensor, channels: tl.tensor, channel_count: tl.tensor) -> Any:
    splits = tl.arange(0, MAX_SPLITS)[:, None]
    pointers = sums_ptr + (image * tl.num_programs(1) + splits) * 2 * channel_count + channels[None, :]
    mask = (splits < tl.num_programs(1)) & (channels < channel_count)[None, :]
    return tl.sum(tl.load(pointers, mask, 0.0), 0), tl.sum(tl.load(pointers + channel_count, mask, 0.0), 0)


@triton.jit
def _load_pivot(
    x_ptr: tl.tensor,
    image: tl.tensor,
    channels: tl.tensor,
    pivot: tl.tensor,
    pixel_count: tl.tensor,
    channel_count: tl.tensor,
) -> Any:
    """Sums are taken about the central pixel's values, so that a large mean does not cancel the variance."""
    pointers = x_ptr + (image * pixel_count + pivot) * channel_count + channels
    return tl.load(pointers, channels < channel_count, 0.0).to(tl.float32)


@triton.jit
def _load_style(style_ptr: tl.tensor, image: tl.tensor, channels: tl.tensor, channel_count: tl.tensor) -> Any:
    if style_ptr is None:
        shift, scale = tl.zeros([CHANNELS], tl.float32), tl.full([CHANNELS], 1.0, tl.float32)
    else:
        shift, scale = _load_pair(style_ptr, image, channels, channel_count)
    return shift, scale


@triton.jit
def _activate(z: tl.tensor, slope: tl.tensor, GELU: tl.constexpr) -> Any:
    """The activation's value and derivative."""
    if GELU:
        # Abramowitz and Stegun, equation 26.2.17: the normal distribution's tail to within 7.5e-8.
        density = 0.3989422804 * tl.exp2(-0.7213475204 * z * z)
        t = 1 / (1 + 0.2316419 * tl.abs(z))
        tail = density * t * (0.31938153 + t * (-0.356563782 + t * (1.781477937 + t * (1.330274429 * t - 1.821255978))))
        factor = tl.where(z > 0, 1 - tail, tail)
        derivative = factor + z * density
    else:
        factor = tl.where(z > 0, 1.0, slope)
        derivative = factor
    return z * factor, derivative


@triton.jit(do_not_specialize=["pivot", "pixel_count", "split_size"])
def _sum_moments(
    x_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    pivot: tl.tensor,
    pixel_count: tl.tensor,
    channel_count: tl.tensor,
    split_size: tl.tensor,
) -> None:
    image, channels, start, stop = _locate(pixel_count, channel_count, split_size)
    origin = _load_pivot(x_ptr, image, channels, pivot, pixel_count, channel_count)
    total, squares = tl.zeros([PIXELS, CHANNELS], tl.float32), tl.zeros([PIXELS, CHANNELS], tl.float32)
    for first in range(start, stop, PIXELS):
        offsets, mask = _index_tile(image, channels, first, stop, pixel_count, channel_count)
        x = tl.where(mask, tl.load(x_ptr + offsets, mask).to(tl.float32) - origin[None, :], 0.0)
        total += x
        squares += x * x
    row = image * tl.num_programs(1) + tl.program_id(1)
    _store_pair(sums_ptr, row, channels, channel_count, tl.sum(total, 0), tl.sum(squares, 0))


@triton.jit(do_not_specialize=["pivot", "pixel_count", "split_size"])
def _apply_norm(
    x_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    style_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    y_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    eps: tl.tensor,
    slope: tl.tensor,
    pivot: tl.tensor,
    pixel_count: tl.tensor,
    channel_count: tl.tensor,
    split_size: tl.tensor,
    GELU: tl.constexpr,
) -> None:
    image, channels, start, stop = _locate(pixel_count, channel_count, split_size)
    total, squares = _sum_splits(sums_ptr, image, channels, channel_count)
    mean = total / pixel_count
    inverse_std = tl.rsqrt(tl.maximum(squares / pixel_count - mean * mean, 0.0) + eps)
    mean += _load_pivot(x_ptr, image, channels, pivot, pixel_count, channel_count)
    if tl.program_id(1) == 0:
        _store_pair(statistics_ptr, image, channels, channel_count, mean, inverse_std)
    shift, scale = _load_style(style_ptr, image, channels, channel_count)
    scale *= inverse_std
    for first in range(start, stop, PIXELS):
        offsets, mask = _index_tile(image, channels, first, stop, pixel_count, channel_count)
        x = tl.load(x_ptr + offsets, mask).to(tl.float32)
        y, _ = _activate((x - mean[None, :]) * scale[None, :] + shift[None, :], slope, GELU)
        if residual_ptr is not None:
            y += tl.load(residual_ptr + offsets, mask).to(tl.float32)
        tl.store(y_ptr + offsets, y, mask)


@triton.jit(do_not_specialize=["pixel_count", "split_size"])
def _differentiate_norm(
    grad_ptr: tl.tensor,
    x_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    style_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    x_grad_ptr: tl.tensor,
    slope: tl.tensor,
    pixel_count: tl.tensor,
    channel_count: tl.tensor,
    split_size: tl.tensor,
    GELU: tl.constexpr,
) -> None:
    """Without `x_grad_ptr`, write each split's gradients of the shift and the scale. With it, read those."""
    image, channels, start, stop = _locate(pixel_count, channel_count, split_size)
    mean, inverse_std = _load_pair(statistics_ptr, image, channels, channel_count)
    shift, scale = _load_style(style_ptr, image, channels, channel_count)
    if x_grad_ptr is None:
        shift_grad, scale_grad = tl.zeros([PIXELS, CHANNELS], tl.float32), tl.zeros([PIXELS, CHANNELS], tl.float32)
    else:
        shift_grad, scale_grad = _sum_splits(sums_ptr, image, channels, channel_count)
        shift_grad, scale_grad = shift_grad[None, :] / pixel_count, scale_grad[None, :] / pixel_count
    for first in range(start, stop, PIXELS):
        offsets, mask = _index_tile(image, channels, first, stop, pixel_count, channel_count)
        unit = (tl.load(x_ptr + offsets, mask, 0.0).to(tl.float32) - mean[None, :]) * inverse_std[None, :]
        _, derivative = _activate(unit * scale[None, :] + shift[None, :], slope, GELU)
        grad = tl.load(grad_ptr + offsets, mask, 0.0).to(tl.float32) * derivative
        if x_grad_ptr is None:
            shift_grad += grad
            scale_grad += grad * unit
        else:
            tl.store(
                x_grad_ptr + offsets, (grad - shift_grad - unit * scale_grad) * (scale * inverse_std)[None, :], mask
            )
    if x_grad_ptr is None:
        row = image * tl.num_programs(1) + tl.program_id(1)
        _store_pair(sums_ptr, row, channels, channel_count, tl.sum(shift_grad, 0), tl.sum(scale_grad, 0))


@triton.jit(do_not_specialize=["pixel_count", "split_size"])
def _apply_bias(
    x_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    out_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    slope: tl.tensor,
    pixel_count: tl.tensor,
    channel_count: tl.tensor,
    split_size: tl.tensor,
    GELU: tl.constexpr,
) -> None:
    """Write the activation or, given `grad_ptr`, the gradient of x and each split's gradient of the bias."""
    image, channels, start, stop = _locate(pixel_count, channel_count, split_size)
    bias = tl.load(bias_ptr + channels, channels < channel_count, 0.0).to(tl.float32)
    total = tl.zeros([PIXELS, CHANNELS], tl.float32)
    for first in range(start, stop, PIXELS):
        offsets, mask = _index_tile(image, channels, first, stop, pixel_count, channel_count)
        out, derivative = _activate(tl.load(x_ptr + offsets, mask, 0.0).to(tl.float32) + bias[None, :], slope, GELU)
        if grad_ptr is not None:
            out = tl.load(grad_ptr + offsets, mask, 0.0).to(tl.float32) * derivative
            total += out
        tl.store(out_ptr + offsets, out, mask)
    if grad_ptr is not None:
        row = image * tl.num_programs(1) + tl.program_id(1)
        tl.store(sums_ptr + row * channel_count + channels, tl.sum(total, 0), channels < channel_count)


def _plan_grid(x: Tensor, max_splits: int = MAX_SPLITS.value) -> tuple[tuple[int, int], tuple[int, int, int]]:
    """Return the launch grid, and the kernels' `pixel_count`, `channel_count` and `split_size`."""
    image_count, channel_count, height, width = x.shape
    column_count = image_count * triton.cdiv(channel_count, CHANNELS.value)
    split_count = min(triton.cdiv(_PROGRAM_COUNT, column_count), max_splits)
    split_size = max(triton.cdiv(height * width, split_count * PIXELS.value), 2) * PIXELS.value
    return (column_count, triton.cdiv(height * width, split_size)), (height * width, channel_count, split_size)


@torch.library.custom_op("i2i_zoo::instance_norm", mutates_args=())
def _normalize(
    x: Tensor, style: Tensor | None, residual: Tensor | None, eps: float, slope: float, gelu: bool
) -> tuple[Tensor, Tensor]:
    x, (grid, sizes) = convert_to_channels_last(x), _plan_grid(x)
    y = allocate_map(x, None if residual is None else torch.result_type(x, residual))
    sums = x.new_empty(len(x), grid[1], 2, x.shape[1], dtype=torch.float32)
    statistics, pivot = sums.new_empty(len(x), 2, x.shape[1]), x.shape[2] // 2 * x.shape[3] + x.shape[3] // 2
    residual = None if residual is None else convert_to_channels_last(residual)
    _sum_moments[grid](x, sums, pivot, *sizes)
    _apply_norm[grid](x, sums, style, residual, y, statistics, eps, slope, pivot, *sizes, gelu)
    return y, statistics


@torch.library.custom_op("i2i_zoo::instance_norm_backward", mutates_args=())
def _normalize_backward(
    grad: Tensor, x: Tensor, style: Tensor | None, statistics: Tensor, slope: float, gelu: bool
) -> tuple[Tensor, Tensor]:
    grad, x, (grid, sizes) = convert_to_channels_last(grad), convert_to_channels_last(x), _plan_grid(x)
    sums, x_grad = statistics.new_empty(len(x), grid[1], 2 * x.shape[1]), allocate_map(x)
    for output in (None, x_grad):
        _differentiate_norm[grid](grad, x, statistics, style, sums, output, slope, *sizes, gelu)
    return x_grad, sums


def _compute_norm_gradients(grad: Tensor, needed: Sequence[bool], *arguments: Any) -> Sequence[Tensor | None]:
    x, style, _, _, slope, gelu, statistics = arguments
    x_grad, sums = _normalize_backward(grad, x, style, statistics, slope, gelu)
    return x_grad, sums.sum(1) if needed[1] else None, grad if needed[2] else None


def normalize_reference(
    x: Tensor, style: Tensor | None, residual: Tensor | None, eps: float, slope: float, gelu: bool
) -> Tensor:
    """Compute `activate_normalized` with PyTorch operators."""
    variance, mean = torch.var_mean(x.float(), (2, 3), correction=0, keepdim=True)
    z = (x - mean) * torch.rsqrt(variance + eps)
    if style is not None:
        shift, scale = style[:, :, None, None].chunk(2, dim=1)
        z = z * scale + shift
    y = (F.gelu(z) if gelu else F.leaky_relu(z, slope)).to(x.dtype)
    return y if residual is None else y + residual


@torch.library.custom_op("i2i_zoo::bias_activation", mutates_args=())
def _add_bias(x: Tensor, bias: Tensor, slope: float, gelu: bool) -> Tensor:
    y, (grid, sizes) = allocate_map(x), _plan_grid(x, _PROGRAM_COUNT)
    _apply_bias[grid](convert_to_channels_last(x), bias, None, y, None, slope, *sizes, gelu)
    return y


@torch.library.custom_op("i2i_zoo::bias_activation_backward", mutates_args=())
def _add_bias_backward(grad: Tensor, x: Tensor, bias: Tensor, slope: float, gelu: bool) -> tuple[Tensor, Tensor]:
    x_grad, (grid, sizes) = allocate_map(x), _plan_grid(x, _PROGRAM_COUNT)
    sums = x.new_empty(len(x) * grid[1], x.shape[1], dtype=torch.float32)
    _apply_bias[grid](
        convert_to_channels_last(x), bias, convert_to_channels_last(grad), x_grad, sums, slope, *sizes, gelu
    )
    return x_grad, sums


def _compute_bias_gradients(grad: Tensor, needed: Sequence[bool], *arguments: Any) -> Sequence[Tensor | None]:
    x_grad, sums = _add_bias_backward(grad, *arguments)
    return x_grad, sums.sum(0) if needed[1] else None


def add_bias_reference(x: Tensor, bias: Tensor, slope: float, gelu: bool) -> Tensor:
    """Compute `activate_biased` with PyTorch operators."""
    z = x + bias[:, None, None]
    return (F.gelu(z) if gelu else F.leaky_relu(z, slope)).to(x.dtype)


register_backward(_normalize, _compute_norm_gradients, normalize_reference)
register_backward(_add_bias, _compute_bias_gradients, add_bias_reference)


def activate_normalized(
    x: Tensor, style: Tensor | None, residual: Tensor | None, eps: float, slope: float, gelu: bool
) -> Tensor:
    """Return `activation(instance_norm(x) * scale + shift) + residual` for NCHW `x`.

    Args:
        style: (N, 2C), each image's shifts followed by its scales; None for 0 and 1.
        residual: Of the shape of `x`, or None. The result has the wider of their dtypes.
    """
    return _normalize(x, None if style is None else style.contiguous(), residual, eps, slope, gelu)[0]


def activate_biased(x: Tensor, bias: Tensor, slope: float, gelu: bool) -> Tensor:
    """Return `activation(x + bias)` for NCHW `x` and a `bias` of shape (C,)."""
    return _add_bias(x, bias, slope, gelu)
