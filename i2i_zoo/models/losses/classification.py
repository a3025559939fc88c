"""The loss of an auxiliary classifier (Odena et al., 2017, arXiv 1610.09585)."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from i2i_zoo.ops.precision import upcast_to_float32
from i2i_zoo.registry import MODELS


@MODELS.register_module()
class ClassificationLoss(nn.Module):
    """The cross-entropy of a discriminator's class logits, averaged over the images and summed over its heads.

    Args:
        weight: Scales the loss.
    """

    def __init__(self, weight: float = 1.0) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, class_logits: Sequence[Tensor], labels: Tensor) -> Tensor:
        """Return the weighted scalar loss.

        Args:
            class_logits: A (B, num_classes) tensor for each head.
            labels: (B,) class indices, for a softmax; or (B, num_classes) attributes of 0 or 1, for a sigmoid each.
        """
        losses = [
            F.cross_entropy(logits, labels.long())
            if labels.ndim == 1
            else F.binary_cross_entropy_with_logits(logits, labels.to(logits), reduction="sum") / len(logits)
            for logits in map(upcast_to_float32, class_logits)
        ]
        return self.weight * torch.stack(losses).sum()
