"""Layer norm over the last axis, which writes autocast's dtype directly."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from i2i_zoo.ops.cuda.operators import get_autocast_dtype, register_backward

_TILE_SIZE, _MAX_BACKWARD_PROGRAMS = 2048, 512


@triton.jit
def _standardize_tile(
    x_ptr: tl.tensor,
    tile: tl.tensor,
    eps: tl.tensor,
    token_count: tl.tensor,
    channel_count: tl.tensor,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> Any:
    tokens, channels = tile * TOKENS + tl.arange(0, TOKENS)[:, None], tl.arange(0, CHANNELS)[None, :]
    offsets, mask = tokens.to(tl.int64) * channel_count + channels, (tokens < token_count) & (channels < channel_count)
    x = tl.load(x_ptr + offsets, mask, 0.0).to(tl.float32)
    centred = tl.where(mask, x - tl.sum(x, 1, keep_dims=True) / channel_count, 0.0)
    inverse_std = tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / channel_count + eps)
    return centred * inverse_std, inverse_std, offsets, mask


@triton.jit(do_not_specialize=["token_count"])
def _apply_layer_norm(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    y_ptr: tl.tensor,
    eps: tl.tensor,
    token_count: tl.tensor,
    channel_count: tl.tensor,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    channels = tl.arange(0, CHANNELS)[None, :]
    weight = tl.load(weight_ptr + channels, channels < channel_count)
    bias = tl.load(bias_ptr + channels, channels < channel_count)
    unit, _, offsets, mask = _standardize_tile(
        x_ptr, tl.program_id(0), eps, token_count, channel_count, TOKENS, CHANNELS
    )
    tl.store(y_ptr + offsets, unit * weight + bias, mask)


@triton.jit(do_not_specialize=["token_count"])
def _differentiate_layer_norm(
    grad_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    x_grad_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    eps: tl.tensor,
    token_count: tl.tensor,
    channel_count: tl.tensor,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Also write (programs, 2, channel_count) sums: the gradients of the weight and of the bias."""
    channels = tl.arange(0, CHANNELS)
    valid = channels < channel_count
    weight = tl.load(weight_ptr + channels, valid, 0.0)[None, :]
    weight_grad, bias_grad = tl.zeros([TOKENS, CHANNELS], tl.float32), tl.zeros([TOKENS, CHANNELS], tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(token_count, TOKENS), tl.num_programs(0)):
        unit, inverse_std, offsets, mask = _standardize_tile(
            x_ptr, tile, eps, token_count, channel_count, TOKENS, CHANNELS
        )
        grad = tl.load(grad_ptr + offsets, mask, 0.0).to(tl.float32)
        weight_grad += grad * unit
        bias_grad += grad
        grad *= weight
        projection = tl.sum(grad, 1, keep_dims=True) + unit * tl.sum(grad * unit, 1, keep_dims=True)
        tl.store(x_grad_ptr + offsets, (grad - projection / channel_count) * inverse_std, mask)
    sums_ptr += tl.program_id(0) * 2 * channel_count + channels
    tl.store(sums_ptr, tl.sum(weight_grad, 0), valid)
    tl.store(sums_ptr + channel_count, tl.sum(bias_grad, 0), valid)


def _plan_tiles(x: Tensor) -> tuple[int, tuple[int, ...]]:
    """Return the number of tiles, and the kernels' last four arguments."""
    token_count, channels = x.shape[:-1].numel(), triton.next_power_of_2(x.shape[-1])
    tokens = _TILE_SIZE // channels
    return triton.cdiv(token_count, tokens), (token_count, x.shape[-1], tokens, channels)


@torch.library.custom_op("i2i_zoo::layer_norm", mutates_args=())
def _normalize(x: Tensor, weight: Tensor, bias: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    y, (tile_count, sizes) = x.new_empty(x.shape, dtype=dtype), _plan_tiles(x)
    _apply_layer_norm[(tile_count,)](x.contiguous(), weight, bias, y, eps, *sizes)
    return y


@torch.library.custom_op("i2i_zoo::layer_norm_backward", mutates_args=())
def _normalize_backward(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    x_grad, (tile_count, sizes) = x.new_empty(x.shape), _plan_tiles(x)
    sums = x.new_empty(min(tile_count, _MAX_BACKWARD_PROGRAMS), 2, x.shape[-1], dtype=torch.float32)
    _differentiate_layer_norm[(len(sums),)](grad.contiguous(), x.contiguous(), weight, x_grad, sums, eps, *sizes)
    return x_grad, sums


def _compute_gradients(grad: Tensor, needed: Sequence[bool], *arguments: Any) -> Sequence[Tensor | None]:
    x, weight, _, eps, _ = arguments
    x_grad, sums = _normalize_backward(grad, x, weight, eps)
    return x_grad, *(sums.sum(0) if needed[1] or needed[2] else ())


def _normalize_reference(x: Tensor, weight: Tensor, bias: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    return F.layer_norm(x.float(), weight.shape, weight, bias, eps).to(dtype)


register_backward(_normalize, _compute_gradients, _normalize_reference)


def supports_token_norm(channel_count: int) -> bool:
    """Return whether a token of `channel_count` channels fits in one tile."""
    return channel_count <= _TILE_SIZE


def normalize_tokens(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Return `F.layer_norm` over the last axis of `x`, in autocast's dtype."""
    return _normalize(x, weight, bias, eps, get_autocast_dtype(x))
