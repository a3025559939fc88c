"""Calling a conditional discriminator with one image."""

import torch
from torch import Tensor

from i2i_zoo.models.discriminators.base import Discriminator, DiscriminatorOutput


class SourceConditionedDiscriminator(Discriminator):
    """Scores each image concatenated with its source, as pix2pix does, so that loss terms need not know the source.

    Args:
        network: A discriminator whose input channels are the source's, followed by the image's.
        source: The source images of the current step, (N, C, H, W).
    """

    def __init__(self, network: Discriminator, source: Tensor) -> None:
        super().__init__()
        self.network, self.source = network, source
        self.in_channels = network.in_channels - source.shape[1]

    def forward_outputs(self, image: Tensor) -> DiscriminatorOutput:
        # `score_both` passes the generated and the real images as one batch.
        source = self.source.repeat(len(image) // len(self.source), 1, 1, 1)
        return self.network.compute_outputs(torch.cat([source, image], dim=1))
