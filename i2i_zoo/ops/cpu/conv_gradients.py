"""Convolutions whose gradients avoid a CPU's slow kernels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class DepthwiseByForwardKernel(torch.autograd.Function):
    """The input's gradient is a convolution by the flipped weights, which oneDNN runs in half the time as such."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return F.conv2d(x, weight, padding=weight.shape[2] // 2, groups=len(weight))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        padding, weight_grad = weight.shape[2] // 2, None
        if ctx.needs_input_grad[1]:
            weight_grad = _compute_native_gradient(1, grad, x, weight, 1, padding, groups=len(weight))
        return F.conv2d(grad, weight.flip(2, 3), padding=padding, groups=len(weight)), weight_grad


class ConvWithMatrixGradient(torch.autograd.Function):
    """Without AVX-512, oneDNN's channels-last weight gradient has down to a third of a matrix product's throughput."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int, transposed: bool
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.geometry = stride, padding, transposed
        return (F.conv_transpose2d if transposed else F.conv2d)(x, weight, bias, stride, padding)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        stride, padding, transposed = ctx.geometry
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        x_grad = weight_grad = None
        if needs_x:
            x_grad = _compute_native_gradient(0, grad, x, weight, stride, padding, transposed)
        if needs_weight:
            fine, coarse = (grad, x) if transposed else (x, grad)
            weight_grad = _correlate_windows(fine, coarse, weight.shape[2], stride, padding)
        return x_grad, weight_grad, grad.sum(3).sum((0, 2)) if needs_bias else None, None, None, None


def _compute_native_gradient(
    input_index: int,
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    stride: int,
    padding: int,
    transposed: bool = False,
    groups: int = 1,
) -> Tensor:
    """Return torch's gradient of a convolution's input, for an `input_index` of 0, or of its weight, for 1."""
    geometry = [stride] * 2, [padding] * 2, [1, 1], transposed, [0, 0], groups
    output_mask = [input_index == 0, input_index == 1, False]
    return torch.ops.aten.convolution_backward(grad, x, weight, None, *geometry, output_mask)[input_index]


def _correlate_windows(fine: Tensor, coarse: Tensor, size: int, stride: int, padding: int) -> Tensor:
    """The sum of each position of `coarse` times its window of `fine`: a matrix product for each row of the window."""
    padded = F.pad(fine.permute(0, 2, 3, 1), (0, 0, *[padding] * 4))
    windows = padded.unfold(1, size, stride).unfold(2, size, stride).permute(4, 0, 1, 2, 5, 3)
    positions = coarse.permute(0, 2, 3, 1).flatten(0, 2)
    rows = torch.stack([row.reshape(len(positions), -1).T @ positions for row in windows])
    return rows.unflatten(1, (size, -1)).permute(3, 2, 0, 1)
