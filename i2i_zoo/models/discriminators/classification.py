"""Auxiliary classifiers for a discriminator (Odena et al., 2017, arXiv 1610.09585)."""

from collections.abc import Sequence

from torch import Tensor, nn

from i2i_zoo.errors import check_count


class ClassificationHeads(nn.ModuleList):
    """Global average pooling and a linear layer for each of several feature maps.

    Args:
        channel_counts: The channels of each feature map.
        num_classes: The number of logits. With 0 there are no heads, and `forward` returns an empty list.
    """

    def __init__(self, channel_counts: Sequence[int], num_classes: int) -> None:
        check_count("The discriminator's num_classes", num_classes, minimum=0)
        super().__init__([nn.Linear(channels, num_classes) for channels in channel_counts] if num_classes else [])

    def forward(self, feature_maps: Sequence[Tensor]) -> list[Tensor]:
        """Map each (B, C, h, w) feature map to (B, num_classes) logits."""
        return [head(feature_maps[index].mean((2, 3))) for index, head in enumerate(self)]
