"""PatchNCE, from CUT (Park et al., 2020, arXiv 2007.15651); equation 16 of the ITTR paper."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from i2i_zoo.errors import UserError, check_choice, check_positive
from i2i_zoo.models.generators.base import Generator
from i2i_zoo.ops.precision import disable_autocast, upcast_to_float32
from i2i_zoo.registry import MODELS, Cfg


def compute_diagonal_cross_entropy(logits: Tensor) -> Tensor:
    """Return the mean cross-entropy of `logits` (N, rows, classes), where row i has the label i."""
    return -logits.log_softmax(-1).diagonal(dim1=1, dim2=2).mean()


class PatchContrast(nn.Module):
    """A projection head for a generator's taps, and a contrastive loss on its embeddings.

    Args:
        generator: Gives the channel count of each tap.
        taps: The names of the feature maps. None uses the generator's `default_taps`.
        head, loss: The configs of the head and of the loss.
    """

    def __init__(self, generator: Generator, taps: Sequence[str] | None, head: Cfg, loss: Cfg) -> None:
        super().__init__()
        self.taps = generator.default_taps if taps is None else (taps,) if isinstance(taps, str) else tuple(taps)
        if not self.taps:
            raise UserError(f"PatchNCE needs at least one tap of {type(generator).__name__}.")
        for tap in self.taps:
            check_choice("tap", tap, generator.tap_channels)
        self.head = MODELS.build(head, default_args=dict(in_channels=[generator.tap_channels[t] for t in self.taps]))
        self.loss = MODELS.build(loss)

    def forward(self, query_maps: Sequence[Tensor], key_maps: Sequence[Tensor], group_count: int = 1) -> Tensor:
        """Return the scalar loss between two lists of (N, C, H, W) feature maps, one for each tap.

        The batch is split into `group_count` equal groups, each of which samples its own positions.
        """
        return self.loss(*self.embed_patches(query_maps, key_maps, group_count))

    def embed_patches(
        self, query_maps: Sequence[Tensor], key_maps: Sequence[Tensor], group_count: int = 1, key_head: Any = None
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Return each tap's queries and detached keys, (N, patches, dim). `key_head` replaces the head for the keys."""
        key_head = self.head if key_head is None else key_head
        positions = key_head.sample(key_maps, group_count)
        with torch.no_grad():
            keys = key_head(key_maps, positions)
        return self.head(query_maps, positions), keys

    def compute_key_maps(self, generator: Generator, image: Tensor) -> list[Tensor]:
        """Return the taps of `image` (N, C, H, W), without a graph unless the head's sampling is differentiable."""
        with nullcontext() if getattr(self.head, "needs_key_gradient", False) else torch.no_grad():
            return generator.features(image, self.taps)


class PatchNCETerm(nn.Module):
    """Applies PatchNCE to two images, as a loss term. The arguments are those of `PatchContrast`."""

    def __init__(
        self,
        generator: Generator,
        loss: Cfg,
        taps: Sequence[str] | None = None,
        head: Cfg = dict(type="PatchProjectionHead"),
    ) -> None:
        super().__init__()
        self.contrast = PatchContrast(generator, taps, head, loss)

    def forward(self, image: Tensor, original: Tensor, *, generator: Generator) -> Tensor:
        """Return the scalar loss with queries from `image` and keys from `original`, both (N, C, H, W)."""
        key_maps = self.contrast.compute_key_maps(generator, original)
        return self.contrast(generator.features(image, self.contrast.taps), key_maps)


@MODELS.register_module()
class PatchNCELoss(nn.Module):
    """InfoNCE loss over patch embeddings.

    For each query, the key at the same spatial index is the positive, and the other keys of that image are the
    negatives. As a loss term, it takes two images, and also the parameters `taps` and `head`, as in CUT.

    Args:
        temperature: Divides the logits.
        weight: Scales the loss.
    """

    default_inputs = ("output", "source")
    term_adapter = PatchNCETerm

    def __init__(self, temperature: float = 0.07, weight: float = 1.0) -> None:
        super().__init__()
        check_positive("PatchNCELoss's temperature", temperature)
        self.temperature = temperature
        self.weight = weight

    def forward(self, queries: Sequence[Tensor], keys: Sequence[Tensor]) -> Tensor:
        """Return the weighted mean over taps, images and patches. Each tensor is one tap's (N, patches, dim)."""
        losses = []
        for query, key in zip(queries, keys, strict=True):
            with disable_autocast(query):
                logits = self.compute_logits(upcast_to_float32(query) @ upcast_to_float32(key).detach().mT)
            losses.append(compute_diagonal_cross_entropy(logits))
        return self.weight * torch.stack(losses).mean()

    def compute_logits(self, similarity: Tensor) -> Tensor:
        """Return the logits for `similarity` (N, queries, keys), whose diagonal holds the positives."""
        return similarity / self.temperature
