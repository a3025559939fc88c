"""Padding and resampling of NCHW tensors."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from i2i_zoo.ops.compile_state import is_compiling_for_speed
from i2i_zoo.ops.cpu import resample as cpu
from i2i_zoo.ops.dispatch import get_kernels, has_kernels, is_tuned, is_tuned_for_cpu


def pad_feature_map(x: Tensor, padding: int, mode: str) -> Tensor:
    """Return `x` with `padding` pixels added on each side, in one of the modes of `F.pad`."""
    if mode == "reflect" and has_kernels(x):
        return get_kernels().resample_map(x, "reflect", padding)
    if mode == "replicate" and is_compiling_for_speed():
        # Inductor compiles the gradient of this mode for the wrong layout, and then fails its own assertion.
        for axis in (2, 3):
            x = torch.cat([x.narrow(axis, 0, 1)] * padding + [x] + [x.narrow(axis, -1, 1)] * padding, axis)
        return x
    return F.pad(x, [padding] * 4, mode)


def downsample_blurred(x: Tensor, blur_pool: Callable[[Tensor], Tensor]) -> Tensor:
    """Return `blur_pool(x)`, where `blur_pool` is timm's BlurPool2d with its default filter, stride and padding."""
    if has_kernels(x):
        return get_kernels().resample_map(x, "blur")
    if is_tuned_for_cpu(x) and x.requires_grad:
        # oneDNN has no fast kernel for the gradient of a strided depthwise convolution.
        return cpu.downsample_blurred(x)
    return blur_pool(x)


def upsample_bilinear(x: Tensor) -> Tensor:
    """Return `x` upsampled bilinearly by 2."""
    if has_kernels(x):
        return get_kernels().resample_map(x, "bilinear")
    if is_tuned() and is_compiling_for_speed():
        # Inductor compiles the gradient of `interpolate` to atomic additions, which are slow and unordered.
        return cpu.upsample_bilinear(x)
    return F.interpolate(x, scale_factor=2, mode="bilinear")
