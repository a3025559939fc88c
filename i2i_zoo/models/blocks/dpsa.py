"""Dual pruned self-attention, from ITTR (Zheng et al., 2022, arXiv 2203.16015), equations 9 to 14."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from i2i_zoo.errors import UserError, check_count
from i2i_zoo.models.blocks.attention import Attention
from i2i_zoo.models.blocks.fused import fuse_with, run_dpsa
from i2i_zoo.ops.attention import compute_attention, compute_integer_sqrt, project_selected_tokens
from i2i_zoo.ops.precision import upcast_to_float32
from i2i_zoo.registry import MODELS


@MODELS.register_module()
class DPSA(Attention):
    """Every token attends to the tokens where its head's highest-scoring rows and columns cross. NCHW in, NCHW out.

    Args:
        dim, num_heads: As for `Attention`.
        keep: How many rows and columns each head selects, as one number or a pair, and at most all of them.
            None selects the square root of each side, rounded down.
        l2_norm: Make queries and keys unit vectors. False is the paper's ablation E.
        normalize_keys: Attend to the unit keys that were ranked, as the paper's text says. Its figure takes the
            keys from before the norm.
        out_proj: Apply the W of equation 13. A hybrid perception block's fusion conv includes it.

    Attributes:
        selection_hook: If set, it is called with the result of `select_tokens`, and the input's height and width.
    """

    selection_hook: Callable[[Tensor, int, int], None] | None = None

    def __init__(
        self,
        dim: int,
        num_heads: int = 8,
        keep: int | Sequence[int] | None = None,
        l2_norm: bool = True,
        normalize_keys: bool = True,
        out_proj: bool = False,
    ) -> None:
        super().__init__(dim, num_heads, out_proj)
        self.keep = None if keep is None else tuple(keep) if isinstance(keep, list | tuple) else (keep, keep)
        if self.keep is not None and len(self.keep) != 2:
            raise UserError(f"{type(self).__name__}'s keep is one number or a pair (rows, columns), not {keep!r}.")
        for count in self.keep or ():
            check_count(f"{type(self).__name__}'s keep", count)
        self.l2_norm = l2_norm
        self.normalize_keys = normalize_keys

    @fuse_with(run_dpsa)
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)

    @property
    def is_standard(self) -> bool:
        """Whether this is the paper's DPSA, with nothing overridden or hooked."""
        is_hooked = self.context_fn is not None or self.selection_hook is not None
        return type(self) is DPSA and self.l2_norm and self.normalize_keys and not is_hooked

    def split_heads(self, x: Tensor, sides: Sequence[int]) -> Tensor:
        return self._normalize_vectors(super().split_heads(x, sides))

    def context(self, tokens: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
        height, width = query.shape[1:3]
        # The selection has no gradient, so only the selected keys and values are projected with one (equation 12).
        with torch.no_grad():
            token_indices = self.select_tokens(query, self.split_heads(self.key(tokens), (height, width)))
        if self.selection_hook is not None:
            self.selection_hook(token_indices, height, width)
        key, value = project_selected_tokens(tokens, token_indices, self.key.weight, self.value.weight)
        return self._normalize_vectors(key) if self.normalize_keys else key, value

    def attend_to_keys(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # Equation 14 has no temperature.
        return compute_attention(query, key, value, scale=1.0, is_cosine=self.l2_norm and self.normalize_keys)

    def select_tokens(self, query: Tensor, key: Tensor) -> Tensor:
        """Return (N, heads, selected) indices into H*W, from a query and a key of shape (N, H, W, heads, C / heads)."""
        # A product and a sum, since autocast would round a matrix product to bfloat16.
        scores = (query.sum(2, keepdim=True).sum(1, keepdim=True) * key).sum(-1).permute(0, 3, 1, 2)
        return self.find_top_tokens(scores, *self.count_selected_lines(*key.shape[1:3]))

    def find_top_tokens(self, scores: Tensor, row_count: int, column_count: int) -> Tensor:
        """Return the indices of equations 9 to 11, from each token's score, (N, heads, H, W)."""
        rows, columns = scores.sum(3).topk(row_count).indices, scores.sum(2).topk(column_count).indices
        return (rows[..., :, None] * scores.shape[3] + columns[..., None, :]).flatten(2)

    def count_selected_lines(self, height: int, width: int) -> tuple[int, int]:
        """Return how many rows and how many columns each head selects."""
        row_count, column_count = self.keep or (compute_integer_sqrt(height), compute_integer_sqrt(width))
        return min(row_count, height), min(column_count, width)

    def _normalize_vectors(self, x: Tensor) -> Tensor:
        x = upcast_to_float32(x)
        return x * x.square().sum(-1, keepdim=True).clamp(min=1e-24).rsqrt() if self.l2_norm else x


@MODELS.register_module()
class TokenSparseAttention(DPSA):
    """ITTR's ablation D: as many tokens as DPSA selects, but those with the highest scores of their own."""

    def find_top_tokens(self, scores: Tensor, row_count: int, column_count: int) -> Tensor:
        return scores.flatten(2).topk(row_count * column_count).indices
