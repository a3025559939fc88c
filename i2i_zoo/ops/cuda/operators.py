"""What the kernels' operators share: memory layout, output precision and autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def convert_to_channels_last(x: Tensor) -> Tensor:
    """Return `x` (N, C, H, W) in the channels-last layout, which is a copy only if it has another."""
    return x.contiguous(memory_format=torch.channels_last)


def allocate_map(like: Tensor, dtype: torch.dtype | None = None, shape: Sequence[int] | None = None) -> Tensor:
    """Return an uninitialized channels-last tensor, by default with the dtype and the shape of `like`."""
    return torch.empty(
        tuple(shape or like.shape), dtype=dtype or like.dtype, device=like.device, memory_format=torch.channels_last
    )


def get_autocast_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype to which autocast would convert `x` for a matrix product."""
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype


def register_backward(operator: Any, backward: Callable[..., Sequence[Tensor | None]], reference: Any) -> None:
    """Make the first output of a custom `operator` differentiable.

    Args:
        backward: Takes the output's gradient, `needs_input_grad`, the operator's arguments and its further outputs.
            Returns the gradients of the leading arguments.
        reference: The first output as a plain PyTorch function of the operator's arguments. It replaces `backward`
            under `create_graph=True`, as in a gradient penalty, because the backward kernels have no derivatives.
    """

    def save_arguments(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        further_outputs = output[1:] if isinstance(output, tuple) else ()
        ctx.mark_non_differentiable(*further_outputs)
        ctx.set_materialize_grads(False)
        ctx.constants = [None if isinstance(value, Tensor) else value for value in inputs]
        ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in inputs), *further_outputs)

    def differentiate(ctx: Any, grad: Tensor | None, *unused: Any) -> tuple[Tensor | None, ...]:
        saved, needed, count = ctx.saved_tensors, ctx.needs_input_grad, len(ctx.constants)
        if grad is None:
            return (None,) * count
        arguments = [constant if x is None else x for constant, x in zip(ctx.constants, saved, strict=False)]
        if not torch.is_grad_enabled():
            return (*backward(grad, needed, *arguments, *saved[count:]), *[None] * count)[:count]
        # Views, so that no gradient reaches an argument by way of another that was computed from it.
        arguments = [x.view_as(x) if need else x for x, need in zip(arguments, needed, strict=True)]
        variables = [x for x, need in zip(arguments, needed, strict=True) if need]
        with torch.autocast(grad.device.type, enabled=False):
            gradients = iter(torch.autograd.grad(reference(*arguments), variables, grad, create_graph=True))
        return tuple(next(gradients) if need else None for need in needed)

    operator.register_autograd(differentiate, setup_context=save_arguments)
