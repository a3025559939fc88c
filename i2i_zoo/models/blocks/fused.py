"""The forward passes that replace those of whole blocks on a GPU, where one kernel computes several layers.

Each returns None if the kernels do not implement the block's layers. A block works unchanged without its decorator.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from i2i_zoo.models.blocks.gelu import GELU
from i2i_zoo.models.blocks.norm import InstanceNorm
from i2i_zoo.ops.dispatch import get_kernels, has_kernels


def fuse_with[Forward: Callable[..., Any]](fused_forward: Callable[..., Any]) -> Callable[[Forward], Forward]:
    """Return a decorator that tries `fused_forward` before a `forward`, wherever the kernels apply to its input."""

    def decorate(forward: Any) -> Any:
        @functools.wraps(forward)
        def dispatch_forward(block: nn.Module, x: Tensor, *args: Any, **kwargs: Any) -> Any:
            output = fused_forward(block, x, *args, **kwargs) if has_kernels(x) else None
            return forward(block, x, *args, **kwargs) if output is None else output

        return dispatch_forward

    return decorate


def _get_activation_arguments(norm: nn.Module, activation: nn.Module) -> tuple[float, bool] | None:
    """Return the kernels' `slope` and `gelu`, or None if they do not implement `norm` or `activation`."""
    if type(norm) not in (InstanceNorm, nn.Identity) or getattr(norm, "statistics_fn", None) is not None:
        return None
    if type(activation) is nn.LeakyReLU:
        return float(activation.negative_slope), False
    return {nn.Identity: (1.0, False), nn.ReLU: (0.0, False), GELU: (0.0, True)}.get(type(activation))


def _convolve_without_bias(conv: Any, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return the output of `conv`, and the bias that is still to be added to it."""
    return (conv(x, add_bias=False), conv.bias) if getattr(conv, "can_omit_bias", False) else (conv(x), None)


def run_conv_norm_act(block: Any, x: Tensor, residual: Tensor | None = None) -> Tensor | None:
    """The forward pass of `ConvNormAct`."""
    if (arguments := _get_activation_arguments(block.norm, block.act)) is None:
        return None
    x, bias = _convolve_without_bias(block.conv, x)
    if isinstance(block.norm, InstanceNorm):
        # The norm cancels the bias, whose exact gradient is therefore zero.
        return block.resample(get_kernels().activate_normalized(x, None, residual, block.norm.eps, *arguments))
    x = block.act(x) if bias is None else get_kernels().activate_biased(x, bias, *arguments)
    return block.resample(x if residual is None else residual + x)


def run_tapped_conv_norm_act(block: Any, x: Tensor) -> tuple[Tensor, Tensor] | None:
    """The forward pass of `TappedConvNormAct`."""
    if (arguments := _get_activation_arguments(block.norm, block.act)) is None or type(block.norm) is nn.Identity:
        return None
    tap, bias = _convolve_without_bias(block.conv, x)
    if bias is not None:
        tap = get_kernels().activate_biased(tap, bias, slope=1.0, gelu=False)
    return block.resample(get_kernels().activate_normalized(tap, None, None, block.norm.eps, *arguments)), tap


def run_adain_conv(block: Any, x: Tensor, style: Tensor, residual: Tensor | None = None) -> Tensor | None:
    """The forward pass of `AdaINConv`."""
    norm = block.adain.norm
    if (arguments := _get_activation_arguments(norm, block.act)) is None or type(norm) is nn.Identity:
        return None
    x, style = _convolve_without_bias(block.conv, x)[0], style.expand(len(x), -1)
    return get_kernels().activate_normalized(x, style, residual, norm.eps, *arguments)


def run_dpsa(block: Any, x: Tensor) -> Tensor | None:
    """The forward pass of `DPSA`."""
    kernels, (row_count, column_count) = get_kernels(), block.count_selected_lines(*x.shape[2:])
    head_dim, key_count = x.shape[1] // block.num_heads, row_count * column_count
    if not (block.is_standard and kernels.supports_pruned_attention(head_dim, key_count, max(x.shape[2:]))):
        return None
    qkv = F.linear(
        block.norm(x.permute(0, 2, 3, 1)), torch.cat([block.query.weight, block.key.weight, block.value.weight])
    )
    return block.proj(kernels.attend_pruned(qkv, block.num_heads, row_count, column_count)).permute(0, 3, 1, 2)
