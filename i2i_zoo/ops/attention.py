"""Attention, and the projection of selected tokens."""

import math

import torch
import torch.nn.functional as F
from einops import einsum, rearrange
from torch import Tensor

from i2i_zoo.ops.compile_state import is_compiling_for_speed
from i2i_zoo.ops.cpu import attention as cpu
from i2i_zoo.ops.dispatch import is_tuned, is_tuned_for_cpu


def compute_attention(query: Tensor, key: Tensor, value: Tensor, scale: float, is_cosine: bool = False) -> Tensor:
    """Return `softmax(scale * query @ key.mT) @ value`. Each tensor is (images, heads, tokens, channels).

    Args:
        is_cosine: Whether the queries and keys are unit vectors and `scale` is 1, which bounds the logits.
    """
    if is_tuned_for_cpu(query) and key.shape[2] <= cpu.MAX_KEYS:
        if is_cosine and is_compiling_for_speed():
            return cpu.compute_cosine_attention(query, key, value)
        if query.requires_grad:
            return cpu.compute_unfused_attention(query, key, value, scale)
    return F.scaled_dot_product_attention(query, key, value, scale=scale)


def project_selected_tokens(tokens: Tensor, indices: Tensor, *weights: Tensor) -> list[Tensor]:
    """Apply linear layers to `tokens`, split each result into heads, and keep each head's own tokens.

    Args:
        tokens: (images, tokens, channels).
        indices: (images, heads, selected) indices into the tokens.
        weights: Each (channels, channels).

    Returns:
        For each weight, (images, heads, selected, channels of a head).
    """
    head_count = indices.shape[1]
    if is_tuned():
        # Selecting first leaves few tokens to project. Unlike that of indexing, gather's gradient has a fixed order.
        selected = tokens.gather(1, indices.flatten(1)[..., None].expand(-1, -1, tokens.shape[2]))
        selected = selected.unflatten(1, (head_count, -1))
        pattern = "b heads n c, heads d c -> b heads n d"
        return [einsum(selected, weight.unflatten(0, (head_count, -1)), pattern) for weight in weights]
    heads = (
        rearrange(F.linear(tokens, weight), "b n (heads d) -> b heads n d", heads=head_count) for weight in weights
    )
    return [x.take_along_dim(indices[..., None], dim=2) for x in heads]


def compute_integer_sqrt(side: int) -> int:
    """Return `math.isqrt(side)`, also where `side` is a symbolic size."""
    if torch.compiler.is_compiling():
        # The 0.5 keeps an inexact root above the integer. ONNX cannot represent `sym_sqrt`, and Inductor would evaluate
        # a power inside its innermost loops.
        return torch.sym_int(torch.sym_sqrt(side + 0.5) if is_compiling_for_speed() else (side + 0.5) ** 0.5)
    return math.isqrt(side)
