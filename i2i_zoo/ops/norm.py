"""Normalization, with statistics in float32."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from i2i_zoo.ops.compile_state import is_exporting
from i2i_zoo.ops.dispatch import get_kernels, has_kernels, is_tuned
from i2i_zoo.ops.precision import cast_output, upcast_to_float32


def compute_instance_statistics(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the variance and the mean of each channel of NCHW `x`, both (N, C, 1, 1) in at least float32."""
    return torch.var_mean(upcast_to_float32(x), (2, 3), correction=0, keepdim=True)


def normalize_instances(x: Tensor, eps: float) -> Tensor:
    """Return NCHW `x` with zero mean and unit variance in each channel of each image. A 1x1 map becomes zeros."""
    if is_exporting():
        # One ONNX operator. Unlike `F.instance_norm`, it does not fix a minimum size.
        return torch.instance_norm(x, None, None, None, None, True, 0.0, eps, False)
    if is_tuned():
        return _InstanceNormFunction.apply(x, eps)[0]
    variance, mean = compute_instance_statistics(x)
    return ((x - mean) * torch.rsqrt(variance + eps)).to(x.dtype)


def normalize_tokens(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Return the layer norm of `x` over its last axis. The GPU kernel writes autocast's dtype."""
    if has_kernels(x) and get_kernels().supports_token_norm(x.shape[-1]):
        return get_kernels().normalize_tokens(x, weight, bias, eps)
    return F.layer_norm(x, weight.shape, weight, bias, eps)


def _compute_spatial_mean(x: Tensor) -> Tensor:
    image_count, channel_count, height, width = x.shape
    pixels = x.permute(0, 2, 3, 1)
    if torch.compiler.is_compiling() and x.is_cpu:
        # Compiled as one sum, this would read the whole map once for every few channels.
        if statically_known_true(height * width % 16 == 0):
            pixels = pixels.reshape(image_count, -1, 16, channel_count)
        return pixels.sum(2).sum(1)[..., None, None] * (1 / (height * width))
    return pixels.mean((1, 2))[..., None, None]


class _InstanceNormFunction(torch.autograd.Function):
    """Instance norm that keeps a channels-last layout, and saves only its output for the backward pass.

    Autograd's backward pass would save and read several more maps. `F.group_norm` is no substitute: on channels-last
    input it computes the variance as a difference of squares, which is inaccurate on a nearly constant map.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        x_float = upcast_to_float32(x)
        centered = x_float - _compute_spatial_mean(x_float)
        scale = torch.rsqrt(_compute_spatial_mean(centered * centered) + eps)
        # Not in place when compiling, for the reason that `cast_output` gives.
        y = cast_output(centered * scale if torch.compiler.is_compiling() else centered.mul_(scale), x.dtype)
        ctx.save_for_backward(y, scale)
        # The scale is an output so that second derivatives, as in a gradient penalty, pass through it.
        return y, scale

    @staticmethod
    def backward(ctx: Any, grad: Tensor, scale_grad: Tensor) -> tuple[Tensor, None]:
        y, scale = ctx.saved_tensors
        grad_float, y = upcast_to_float32(grad), upcast_to_float32(y)
        slope = _compute_spatial_mean(grad_float * y) + scale_grad * scale * (1 / (y.shape[2] * y.shape[3]))
        return (grad_float - _compute_spatial_mean(grad_float)).addcmul_(y, -slope).mul_(scale).to(grad.dtype), None
