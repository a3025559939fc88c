"""A zero-padded 3x3 depthwise convolution. A program walks down a strip of the map, and reads each row once."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from i2i_zoo.ops.cuda.operators import allocate_map, convert_to_channels_last, get_autocast_dtype, register_backward

COLUMNS, CHANNELS = tl.constexpr(16), tl.constexpr(64)
_FORWARD_ROWS, _GRADIENT_ROWS = 8, 16


@triton.jit
def _locate(height: tl.tensor, width: tl.tensor, channel_count: tl.tensor, ROWS: tl.constexpr) -> Any:
    """This program's image offset, first row, columns and channels."""
    across, down = tl.cdiv(width, COLUMNS), tl.cdiv(height, ROWS)
    strip = tl.program_id(0)
    offset = (strip // (across * down)).to(tl.int64) * height * width * channel_count
    columns = strip % across * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    return offset, strip // across % down * ROWS, columns, tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]


@triton.jit
def _load_row(
    pointer: tl.tensor,
    row: tl.tensor,
    columns: tl.tensor,
    channels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    channel_count: tl.tensor,
) -> Any:
    row += tl.zeros_like(columns)
    mask = (row >= 0) & (row < height) & (columns >= 0) & (columns < width) & (channels < channel_count)
    return tl.load(pointer + (row * width + columns) * channel_count + channels, mask, 0.0).to(tl.float32)


@triton.jit
def _load_taps(pointers: tl.tensor, mask: tl.tensor, step: tl.tensor) -> Any:
    return tl.load(pointers, mask, 0.0), tl.load(pointers + step, mask, 0.0), tl.load(pointers + 2 * step, mask, 0.0)


@triton.jit(do_not_specialize=["height", "width"])
def _convolve_strip(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    y_ptr: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    channel_count: tl.tensor,
    STEP: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The weights have the shape (9, channel_count). A STEP of -1 flips them, which gives the input's gradient."""
    offset, top, columns, channels = _locate(height, width, channel_count, ROWS)
    x_ptr += offset
    valid, step = channels < channel_count, STEP * channel_count
    weight_ptr += (4 - 4 * STEP) * channel_count + channels
    w00, w01, w02 = _load_taps(weight_ptr, valid, step)
    w10, w11, w12 = _load_taps(weight_ptr + 3 * step, valid, step)
    w20, w21, w22 = _load_taps(weight_ptr + 6 * step, valid, step)
    initial = tl.zeros([COLUMNS, CHANNELS], tl.float32)
    if bias_ptr is not None:
        initial += tl.load(bias_ptr + channels, valid, 0.0)
    above, level = initial, initial
    for index in tl.static_range(ROWS + 2):
        row = top + index - 1 + tl.zeros_like(columns)
        left = _load_row(x_ptr, row, columns - 1, channels, height, width, channel_count)
        centre = _load_row(x_ptr, row, columns, channels, height, width, channel_count)
        right = _load_row(x_ptr, row, columns + 1, channels, height, width, channel_count)
        if index >= 2:
            pointers = y_ptr + offset + ((row - 1) * width + columns) * channel_count + channels
            tl.store(
                pointers, above + w20 * left + w21 * centre + w22 * right, (row <= height) & (columns < width) & valid
            )
        above = level + w10 * left + w11 * centre + w12 * right
        level = initial + w00 * left + w01 * centre + w02 * right


@triton.jit
def _store_sums(
    pointers: tl.tensor, mask: tl.tensor, step: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor
) -> None:
    tl.store(pointers, tl.sum(first, 0, keep_dims=True), mask)
    tl.store(pointers + step, tl.sum(second, 0, keep_dims=True), mask)
    tl.store(pointers + 2 * step, tl.sum(third, 0, keep_dims=True), mask)


@triton.jit(do_not_specialize=["height", "width"])
def _correlate_strip(
    x_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    channel_count: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """Write (strips, 10, channel_count) sums: the gradients of the nine weights, and of the bias."""
    offset, top, columns, channels = _locate(height, width, channel_count, ROWS)
    x_ptr += offset
    grad_ptr += offset
    zero = tl.zeros([COLUMNS, CHANNELS], tl.float32)
    s00, s01, s02, s10, s11, s12, s20, s21, s22, total = zero, zero, zero, zero, zero, zero, zero, zero, zero, zero
    above = _load_row(grad_ptr, top - 1, columns, channels, height, width, channel_count)
    level = _load_row(grad_ptr, top, columns, channels, height, width, channel_count)
    for row in tl.range(top, top + ROWS, loop_unroll_factor=2):
        below = _load_row(grad_ptr, row + 1, columns, channels, height, width, channel_count)
        left = _load_row(x_ptr, row, columns - 1, channels, height, width, channel_count)
        centre = _load_row(x_ptr, row, columns, channels, height, width, channel_count)
        right = _load_row(x_ptr, row, columns + 1, channels, height, width, channel_count)
        s00, s01, s02 = s00 + below * left, s01 + below * centre, s02 + below * right
        s10, s11, s12 = s10 + level * left, s11 + level * centre, s12 + level * right
        s20, s21, s22 = s20 + above * left, s21 + above * centre, s22 + above * right
        total += level
        above, level = level, below
    sums_ptr += tl.program_id(0).to(tl.int64) * 10 * channel_count + channels
    valid = channels < channel_count
    _store_sums(sums_ptr, valid, channel_count, s00, s01, s02)
    _store_sums(sums_ptr + 3 * channel_count, valid, channel_count, s10, s11, s12)
    _store_sums(sums_ptr + 6 * channel_count, valid, channel_count, s20, s21, s22)
    tl.store(sums_ptr + 9 * channel_count, tl.sum(total, 0, keep_dims=True), valid)


def _plan_grid(x: Tensor, row_count: int) -> tuple[int, int]:
    image_count, channel_count, height, width = x.shape
    strip_count = image_count * triton.cdiv(height, row_count) * triton.cdiv(width, COLUMNS.value)
    return strip_count, triton.cdiv(channel_count, CHANNELS.value)


@torch.library.custom_op("i2i_zoo::depthwise_conv", mutates_args=())
def _convolve(x: Tensor, taps: Tensor, bias: Tensor | None, step: int, dtype: torch.dtype) -> Tensor:
    y, grid = allocate_map(x, dtype), _plan_grid(x, _FORWARD_ROWS)
    _convolve_strip[grid](convert_to_channels_last(x), taps, bias, y, *x.shape[2:], x.shape[1], step, _FORWARD_ROWS)
    return y


@torch.library.custom_op("i2i_zoo::depthwise_weight_gradient", mutates_args=())
def _correlate(x: Tensor, grad: Tensor) -> Tensor:
    grid = _plan_grid(x, _GRADIENT_ROWS)
    sums = x.new_empty(grid[0], 10, x.shape[1], dtype=torch.float32)
    _correlate_strip[grid](convert_to_channels_last(x), grad, sums, *x.shape[2:], x.shape[1], _GRADIENT_ROWS)
    return sums.sum(0)


def _compute_gradients(grad: Tensor, needed: Sequence[bool], *arguments: Any) -> Sequence[Tensor | None]:
    x, taps, grad = *arguments[:2], convert_to_channels_last(grad)
    x_grad = _convolve(grad, taps, None, -1, x.dtype) if needed[0] else None
    if not (needed[1] or needed[2]):
        return [x_grad]
    sums = _correlate(x, grad)
    return x_grad, sums[:9], sums[9] if needed[2] else None


def _convolve_reference(x: Tensor, taps: Tensor, bias: Tensor | None, step: int, dtype: torch.dtype) -> Tensor:
    return F.conv2d(x.float(), taps.T.reshape(-1, 1, 3, 3), bias, padding=1, groups=x.shape[1]).to(dtype)


register_backward(_convolve, _compute_gradients, _convolve_reference)


def convolve_depthwise(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve each channel of NCHW `x` with its filter in the float32 (C, 1, 3, 3) `weight`, into autocast's dtype."""
    return _convolve(x, weight.flatten(1).T.contiguous(), bias, 1, get_autocast_dtype(x))
