"""Convolutions with square kernels, on NCHW tensors."""

import torch.nn.functional as F
from torch import Tensor

from i2i_zoo.ops.cpu import conv as cpu
from i2i_zoo.ops.dispatch import get_kernels, has_kernels, is_tuned, is_tuned_for_cpu
from i2i_zoo.ops.precision import upcast_to_float32


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int) -> Tensor:
    """Return `F.conv2d(x, weight, bias, stride, padding)`."""
    if _has_image_kernel(x, weight, stride):
        return cpu.add_bias(get_kernels().convolve_image(x, weight, padding), bias)
    if is_tuned_for_cpu(x):
        return cpu.convolve(x, weight, bias, stride, padding)
    return F.conv2d(x, weight, bias, stride, padding)


def _has_image_kernel(x: Tensor, weight: Tensor, stride: int) -> bool:
    return has_kernels(x) and stride == 1 and get_kernels().supports_image_conv(x, weight)


def upcast_conv_input(x: Tensor, weight: Tensor) -> Tensor:
    """Return `x` in float32 for `convolve` with `weight` and stride 1, unless its kernel converts `x` as it reads."""
    if _has_image_kernel(x, weight, 1):
        return x
    return upcast_to_float32(x)


def convolve_pointwise(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return the convolution of `x` with the (outputs, inputs, 1, 1) `weight`."""
    if is_tuned() and (not x.is_cpu or cpu.is_linear_faster()):
        return F.linear(x.permute(0, 2, 3, 1), weight.flatten(1), bias).permute(0, 3, 1, 2)
    return F.conv2d(x, weight, bias)


def convolve_depthwise(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return the convolution of each channel with its own filter in `weight`, zero-padded by half the kernel."""
    if has_kernels(x) and weight.shape[2] == 3:
        return get_kernels().convolve_depthwise(x, weight, bias)
    if is_tuned_for_cpu(x):
        return cpu.convolve_depthwise(x, weight, bias)
    return F.conv2d(x, weight, bias, padding=weight.shape[2] // 2, groups=len(weight))


def convolve_nearest_upsampled(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return the zero-padded 3x3 convolution of `x` after nearest-neighbour upsampling by 2."""
    if is_tuned():
        # Repeated pixels share their products. Summing adjacent weights gives a transposed 4x4 convolution with the
        # same output, for 4/9 of the multiplications.
        weight = F.pad(weight, (1, 1, 1, 1))
        weight = weight[..., 1:, :] + weight[..., :-1, :]
        weight = (weight[..., 1:] + weight[..., :-1]).flip(2, 3).transpose(0, 1)
        return (cpu.convolve_transposed if is_tuned_for_cpu(x) else F.conv_transpose2d)(x, weight, bias, 2, 1)
    return F.conv2d(F.interpolate(x, scale_factor=2), weight, bias, padding=1)
