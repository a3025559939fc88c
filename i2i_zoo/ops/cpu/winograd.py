"""A 3x3 convolution for 4/9 of the products, by Winograd's F(2x2, 3x3) (Lavin and Gray, 2016, arXiv 1509.09308).

Each 2x2 tile of the output comes from 16 products, each of a sum of pixels and a sum of weights. Those sums are cheap
only when compiled. It is a custom operator, so that they are compiled once and not again inside each block.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from i2i_zoo.ops.precision import upcast_to_float32

Matrix = Sequence[Sequence[float]]
# The paper's B transposed, G, and A transposed.
_INPUT: Matrix = ((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1))
_KERNEL: Matrix = ((1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1))
_OUTPUT: Matrix = ((1, 1, 1, 0), (0, 1, -1, -1))
_FLIPPED_KERNEL = tuple(row[::-1] for row in _KERNEL)
_KERNEL_BACK, _OUTPUT_BACK = (tuple(zip(*matrix, strict=True)) for matrix in (_FLIPPED_KERNEL, _OUTPUT))


@torch.library.custom_op("i2i_zoo::winograd", mutates_args=())
def convolve_winograd(x: Tensor, weight: Tensor, padding: int) -> Tensor:
    """`F.conv2d` in the dtype of `x`, whose sides must be even, with a stride of 1 and no bias. NHWC in, NHWC out."""
    return _compile_function(_compute_output)(_pad_pixels(x, padding), weight.detach())


@torch.library.custom_op("i2i_zoo::winograd_backward", mutates_args=())
def _winograd_backward(grad: Tensor, x: Tensor, weight: Tensor, padding: int, needs_weight_grad: bool) -> list[Tensor]:
    return _compile_function(_compute_gradients)(
        _pad_pixels(grad, 2 - padding), x.detach(), weight.detach(), needs_weight_grad
    )


@convolve_winograd.register_fake
def _(x: Tensor, weight: Tensor, padding: int) -> Tensor:
    return x.new_empty(len(x), *(side + 2 * padding - 2 for side in x.shape[1:3]), len(weight))


@_winograd_backward.register_fake
def _(grad: Tensor, x: Tensor, weight: Tensor, padding: int, needs_weight_grad: bool) -> list[Tensor]:
    return [x.new_empty(x.shape), weight.new_empty(weight.shape)][: 1 + needs_weight_grad]


def _save_inputs(ctx: Any, inputs: tuple[Tensor, Tensor, int], output: Tensor) -> None:
    x, weight, ctx.padding = inputs
    ctx.save_for_backward(x, weight)


def _differentiate_conv(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    return (*_winograd_backward(grad.contiguous(), x, weight, ctx.padding, ctx.needs_input_grad[1]), None, None)[:3]


convolve_winograd.register_autograd(_differentiate_conv, setup_context=_save_inputs)


@cache
def _compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.no_grad()(torch.compile(function, dynamic=False))


def _pad_pixels(x: Tensor, padding: int) -> Tensor:
    # Compiled, this would be a masked load, and those read bfloat16 one number at a time.
    return F.pad(x.detach(), (0, 0, *[padding] * 4)) if padding else x.detach()


def _compute_output(x: Tensor, weight: Tensor) -> Tensor:
    return _multiply_tiles(_transform_pixels(_INPUT, x), _transform_weights(_KERNEL, weight, x.dtype).mT)


def _compute_gradients(grad: Tensor, x: Tensor, weight: Tensor, needs_weight_grad: bool) -> list[Tensor]:
    """The input's gradient is a convolution of `grad` by the flipped weights. The weights' shares its windows."""
    windows = _transform_pixels(_INPUT, grad)
    gradients = [_multiply_tiles(windows, _transform_weights(_FLIPPED_KERNEL, weight, x.dtype))]
    if needs_weight_grad:
        products = windows.flatten(1, 3).mT @ _transform_pixels(_OUTPUT_BACK, x).flatten(1, 3)
        gradients.append(
            torch.stack(_transform_square(_KERNEL_BACK, upcast_to_float32(products).unbind()), 1).view(weight.shape)
        )
    return gradients


def _multiply_tiles(windows: Tensor, kernels: Tensor) -> Tensor:
    _, batch, rows, columns, _ = windows.shape
    products = (windows.flatten(1, 3) @ kernels).unflatten(1, (-1, columns))
    corners = [each.to(windows.dtype) for each in _transform_square(_OUTPUT, upcast_to_float32(products).unbind())]
    tiles = torch.stack([torch.cat(corners[:2], 2), torch.cat(corners[2:], 2)], 1)
    return tiles.view(batch, 2 * rows, 2 * columns, -1)


def _transform_pixels(matrix: Matrix, x: Tensor) -> Tensor:
    """The transform of a square at every second pixel, as (16, images, rows, columns, channels)."""
    side = len(matrix[0])
    squares = upcast_to_float32(x).unfold(1, side, 2).unfold(2, side, 2)
    points = _transform_square(matrix, [pixel for row in squares.unbind(4) for pixel in row.unbind(4)])
    return torch.stack([each.to(x.dtype) for each in points])


def _transform_weights(matrix: Matrix, weight: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.stack([each.to(dtype) for each in _transform_square(matrix, weight.flatten(1, 2).unbind(1))])


def _transform_square(matrix: Matrix, square: Sequence[Tensor]) -> list[Tensor]:
    """`matrix @ square @ matrix.T`, for a square of tensors that is listed row by row."""
    side = len(matrix[0])
    for _ in range(2):
        lines = [square[start : start + side] for start in range(0, len(square), side)]
        square = [_compute_weighted_sum(factors, line) for factors in matrix for line in lines]
    return list(square)


def _compute_weighted_sum(factors: Sequence[float], terms: Sequence[Tensor]) -> Tensor:
    (first, total), *others = [(factor, term) for factor, term in zip(factors, terms, strict=True) if factor]
    total = total if first == 1 else first * total
    for factor, term in others:
        total = total.add(term, alpha=factor)
    return total
