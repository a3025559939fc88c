"""Query-selected attention (QS-Attn; Hu et al., 2022), in its global form."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from i2i_zoo.errors import check_count
from i2i_zoo.models.heads.patch_projection import PatchProjectionHead
from i2i_zoo.ops.precision import disable_autocast, upcast_to_float32
from i2i_zoo.registry import MODELS

# The attention matrix is quadratic in the pixels, so only this many of its entries exist at a time.
_MAX_CHUNK_ELEMENTS = 2**22


@MODELS.register_module()
class QueryAttentionHead(PatchProjectionHead):
    """QS-Attn's patch sampler: selects the rows of lowest entropy in the self-attention of the input's feature map.

    Those rows average the features of both the input and the output, before the MLP. It adds no parameters.

    Args:
        in_channels: The channel count of each feature map. The method supplies it.
        num_attention_taps: The number of last feature maps that use attention. The others are sampled at random.
    """

    needs_key_gradient = True

    def __init__(self, in_channels: Sequence[int], num_attention_taps: int = 2, **kwargs: Any) -> None:
        super().__init__(in_channels, **kwargs)
        check_count("QueryAttentionHead's num_attention_taps", num_attention_taps, maximum=len(in_channels))
        self.num_attention_taps = num_attention_taps

    def sample(self, feature_maps: Sequence[Tensor], group_count: int = 1) -> list[Tensor]:
        """Return indices (N, patches) for the first feature maps, and weights (N, patches, H * W) for the last."""
        positions = super().sample(feature_maps[: -self.num_attention_taps], group_count)
        return positions + [self._select_attention_rows(x) for x in feature_maps[-self.num_attention_taps :]]

    def gather_patches(self, tokens: Tensor, selection: Tensor) -> Tensor:
        if selection.is_floating_point():
            return selection @ upcast_to_float32(tokens)
        return super().gather_patches(tokens, selection)

    def _select_attention_rows(self, feature_map: Tensor) -> Tensor:
        tokens = upcast_to_float32(feature_map).flatten(2).mT
        with disable_autocast(tokens):
            indices = _compute_attention_entropy(tokens).argsort(dim=1, stable=True)[:, : self.num_patches]
            # Recomputed, so that the backward pass covers only the selected rows.
            return (self.gather_patches(tokens, indices) @ tokens.mT).softmax(2)


@torch.no_grad()
def _compute_attention_entropy(tokens: Tensor) -> Tensor:
    """Return the entropy (N, L) of each row of the unscaled self-attention of `tokens` (N, L, C)."""
    entropies = []
    for queries in tokens.split(max(_MAX_CHUNK_ELEMENTS // tokens.shape[:2].numel(), 1), dim=1):
        logits = queries @ tokens.mT
        entropies.append(-logits.softmax(2).mul_(logits.log_softmax(2)).sum(2))
    return torch.cat(entropies, dim=1)
