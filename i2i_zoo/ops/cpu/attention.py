"""Attention over few keys. Each tensor is (images, heads, tokens, channels)."""

import torch.nn.functional as F
from torch import Tensor

from i2i_zoo.ops.precision import upcast_to_float32

# Up to this many keys, the fused CPU kernel takes up to three times as long as separate matrix products.
MAX_KEYS = 256


def compute_unfused_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Return `softmax(scale * query @ key.mT) @ value`."""
    return upcast_to_float32(query.contiguous() @ (scale * key).mT).softmax(3) @ value


def compute_cosine_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Return attention for unit queries and keys. Cosines cannot overflow, so the softmax subtracts no maximum."""
    batch_shape = query.shape[:2]
    # In three axes: Inductor treats a reused 4-D tensor as NCHW, and inserts a layout conversion.
    query, key, value = (x.flatten(0, 1) for x in (query, key, value))
    weights = (query.contiguous() @ key.mT).exp()
    if query.requires_grad:
        output, total = weights @ value, upcast_to_float32(weights).sum(2, keepdim=True)
    else:
        # Compiled for dynamic shapes, that sum is slow. A column of ones computes it inside the matrix product.
        output, total = (weights @ F.pad(value, (0, 1), value=1)).tensor_split([-1], dim=2)
    return (upcast_to_float32(output) / total).to(value.dtype).unflatten(0, batch_shape)
