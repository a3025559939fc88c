"""Multi-head attention over a feature map, and the standard kinds that ITTR's DPSA is compared with."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from i2i_zoo.errors import UserError, check_count
from i2i_zoo.models.blocks.norm import TokenNorm
from i2i_zoo.ops.attention import compute_attention
from i2i_zoo.ops.compile_state import is_exporting
from i2i_zoo.ops.precision import cast_to_autocast_dtype
from i2i_zoo.registry import MODELS

# Up to this many keys, one image's attention matrix takes at most 64 MB.
_MAX_KEYS_TO_STORE_LOGITS = 4096


class Attention(nn.Module, ABC):
    """Every token attends to the keys and values that a subclass's `context` returns. NCHW in, NCHW out.

    Args:
        dim: The number of channels.
        num_heads: The number of heads, which must divide `dim`.
        out_proj: Apply a linear layer to the concatenated heads. A hybrid perception block's fusion conv includes that.

    Attributes:
        scale: The factor of the logits; None for the inverse square root of a head's channels.
        context_fn: If set, it is called instead of `context`. Tiles share their keys through it.
    """

    scale: float | None = None
    context_fn: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None

    def __init__(self, dim: int, num_heads: int = 8, out_proj: bool = False) -> None:
        super().__init__()
        name = type(self).__name__
        check_count(f"{name}'s num_heads", num_heads)
        if dim % num_heads:
            raise UserError(f"{name}'s dim ({dim}) must be a multiple of its num_heads ({num_heads}).")
        self.num_heads = num_heads
        self.norm = TokenNorm(dim)
        self.query = nn.Linear(dim, dim, bias=False)
        self.key = nn.Linear(dim, dim, bias=False)
        self.value = nn.Linear(dim, dim, bias=False)
        self.proj = nn.Linear(dim, dim, bias=False) if out_proj else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        # Keep `tokens` as (N, H*W, C). Inductor treats a reused 4-D tensor as NCHW and inserts a layout conversion.
        tokens = cast_to_autocast_dtype(self.norm(rearrange(x, "b c h w -> b (h w) c")))
        query = self.split_heads(self.query(tokens), x.shape[2:])
        key, value = self.context(tokens, query) if self.context_fn is None else self.context_fn(tokens, query)
        output = self.attend_to_keys(rearrange(query, "b h w heads d -> b heads (h w) d"), key, value)
        output = rearrange(output, "b heads (h w) d -> b h w (heads d)", h=x.shape[2])
        return rearrange(self.proj(output), "b h w c -> b c h w")

    def split_heads(self, x: Tensor, sides: Sequence[int]) -> Tensor:
        """Reshape (N, H*W, C) tokens to (N, H, W, heads, C / heads), where `sides` is (H, W)."""
        return x.unflatten(2, (self.num_heads, -1)).unflatten(1, sides)

    @abstractmethod
    def context(self, tokens: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
        """Return the keys and the values, each (N, heads, keys, C / heads).

        Args:
            tokens: The normalized input, (N, H*W, C).
            query: (N, H, W, heads, C / heads).
        """

    def attend_to_keys(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Return the attention's output. Each tensor is (N, heads, tokens, C / heads)."""
        return compute_attention(query, key, value, self.scale or key.shape[3] ** -0.5)


@MODELS.register_module()
class FullAttention(Attention):
    """Scaled dot-product attention among all tokens, at a cost quadratic in their number. NCHW in, NCHW out."""

    def context(self, tokens: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
        key, value = (layer(tokens).unflatten(2, (self.num_heads, -1)) for layer in (self.key, self.value))
        return key.transpose(1, 2), value.transpose(1, 2)


@MODELS.register_module()
class SpatialReductionAttention(FullAttention):
    """PVT's attention (Wang et al., 2021), ITTR's ablation C: keys and values come from a strided convolution.

    Args:
        reduction: That convolution's size and stride. 8 leaves 8x8 tokens of a 64x64 input, as many as DPSA selects.
    """

    def __init__(self, dim: int, num_heads: int = 8, reduction: int = 8, out_proj: bool = False) -> None:
        super().__init__(dim, num_heads, out_proj)
        check_count("SpatialReductionAttention's reduction", reduction)
        self.reduction = reduction
        self.reduce = nn.Conv2d(dim, dim, reduction, stride=reduction)
        self.reduced_norm = nn.LayerNorm(dim)

    def context(self, tokens: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
        # Padded to a multiple of the stride, so that every token contributes.
        bottom, right = (-side % self.reduction for side in query.shape[1:3])
        reduced = self.reduce(F.pad(tokens.mT.unflatten(2, query.shape[1:3]), (0, right, 0, bottom)))
        return super().context(self.reduced_norm(reduced.flatten(2).mT), query)


@MODELS.register_module()
class SAGANAttention(FullAttention):
    """SAGAN's block (Zhang et al., 2019): the input plus a gated, single-head attention. NCHW in, NCHW out.

    The input is not normalized, and the logits are not scaled. The gate starts at 0, which gives the identity.

    Args:
        dim: The number of channels.
        key_ratio: The channels of the queries and keys, as a fraction of `dim`.
    """

    scale = 1.0
    norm: Any

    def __init__(self, dim: int, key_ratio: float = 0.125) -> None:
        super().__init__(dim, num_heads=1)
        if not 0 < key_ratio <= 1:
            raise UserError(f"SAGANAttention's key_ratio must be above 0 and at most 1, not {key_ratio}.")
        key_dim = max(int(dim * key_ratio), 1)
        self.norm = nn.Identity()
        self.query, self.key, self.value = (nn.Linear(dim, width) for width in (key_dim, key_dim, dim))
        self.gate = nn.Parameter(torch.zeros(1))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.gate * super().forward(x)

    def attend_to_keys(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if query.is_cpu and not is_exporting() and key.shape[2] > _MAX_KEYS_TO_STORE_LOGITS:
            # The CPU's fused attention, whose memory is linear in the tokens, requires keys as wide as the values.
            query, key = (F.pad(x, (0, value.shape[3] - x.shape[3])) for x in (query, key))
        return super().attend_to_keys(query, key, value)
