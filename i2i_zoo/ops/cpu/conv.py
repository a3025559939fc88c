"""Convolutions, rearranged where oneDNN's or MKL's kernels are slow."""

from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from i2i_zoo.ops.compile_state import is_compiling_for_speed, is_exporting
from i2i_zoo.ops.cpu.conv_gradients import ConvWithMatrixGradient, DepthwiseByForwardKernel
from i2i_zoo.ops.cpu.winograd import convolve_winograd
from i2i_zoo.ops.precision import cast_to_autocast_dtype

_HAS_AMX = bool(torch.cpu.get_capabilities().get("amx_tile"))
_IS_AVX2 = torch.backends.cpu.get_cpu_capability() == "AVX2"


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int) -> Tensor:
    """Return `F.conv2d(x, weight, bias, stride, padding)` for a square kernel."""
    out_channels, in_channels, size, _ = weight.shape
    if stride == 1 and out_channels <= 4 and in_channels >= 16 and size >= 5:
        return add_bias(_convolve_by_kernel_rows(x, weight, padding), bias)
    if stride == 1 and size == 3 and _should_use_winograd(x, min(out_channels, in_channels)):
        pixels, taps = (each.permute(0, 2, 3, 1).contiguous() for each in (cast_to_autocast_dtype(x), weight))
        return add_bias(convolve_winograd(pixels, taps, padding).permute(0, 3, 1, 2), bias)
    if _should_use_matrix_gradient(x, weight):
        return ConvWithMatrixGradient.apply(x, weight, bias, stride, padding, False)
    return F.conv2d(x, weight, bias, stride, padding)


def convolve_transposed(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int) -> Tensor:
    """Return `F.conv_transpose2d(x, weight, bias, stride, padding)` for a square kernel."""
    if _should_use_matrix_gradient(x, weight):
        return ConvWithMatrixGradient.apply(x, weight, bias, stride, padding, True)
    if is_compiling_for_speed():
        # oneDNN takes as long for the gradient of this bias as for that of the weights.
        return add_bias(F.conv_transpose2d(x, weight, None, stride, padding), bias)
    return F.conv_transpose2d(x, weight, bias, stride, padding)


def convolve_depthwise(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return the depthwise convolution of `x`, zero-padded by half the kernel."""
    if is_compiling_for_speed() and x.requires_grad and weight.shape[2] % 2:
        y = DepthwiseByForwardKernel.apply(cast_to_autocast_dtype(x), cast_to_autocast_dtype(weight))
        return add_bias(y, bias)
    return F.conv2d(x, weight, bias, padding=weight.shape[2] // 2, groups=len(weight))


def is_linear_faster() -> bool:
    """Return whether a 1x1 convolution should run as a linear layer.

    Its weight gradient is faster, but in float32 it runs in MKL, which has as little as 40% of oneDNN's throughput on
    AMD's CPUs.
    """
    return not is_exporting() and (torch.is_autocast_enabled("cpu") or _has_slow_weight_gradient())


def add_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    """Return NCHW `y` plus the per-channel `bias`, in the dtype of `y`."""
    return y if bias is None else (y + bias[:, None, None]).to(y.dtype)


def _has_slow_weight_gradient() -> bool:
    return _IS_AVX2 and torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


def _should_use_matrix_gradient(x: Tensor, weight: Tensor) -> bool:
    """With few channels or pixels, the copies cost more than the matrix product saves."""
    return _has_slow_weight_gradient() and min(weight.shape[:2]) >= 32 and x.numel() >= 2**17


def _should_use_winograd(x: Tensor, channel_count: int) -> bool:
    """Winograd's transforms cost O(C) and save O(C^2) multiplications, so only wide, large convolutions gain.

    In float32 its matrix products would run in MKL, and with AMX the direct convolution is already cheap.
    """
    image_count, _, height, width = x.shape
    conditions = height % 2 == 0, width % 2 == 0, channel_count >= 256, image_count * height * width >= 2048
    is_supported = is_compiling_for_speed() and torch.is_autocast_enabled("cpu") and not _HAS_AMX
    return is_supported and all(map(statically_known_true, conditions))


def _convolve_by_kernel_rows(x: Tensor, weight: Tensor, padding: int) -> Tensor:
    """Three output channels leave most of a vector register unused. One channel for each kernel row fills it."""
    out_channels, in_channels, size, _ = weight.shape
    rows = weight.permute(2, 0, 3, 1).reshape(size * out_channels, 1, size, in_channels).permute(0, 3, 1, 2)
    parts = F.conv2d(x, rows, padding=padding).split(out_channels, dim=1)
    height = x.shape[2] + 2 * padding - size + 1
    return reduce(torch.add, (part.narrow(2, row, height) for row, part in enumerate(parts)))
