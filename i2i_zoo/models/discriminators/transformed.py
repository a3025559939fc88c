"""A discriminator for geometrically transformed images."""

from torch import Tensor

from i2i_zoo.models.discriminators.base import Discriminator, DiscriminatorOutput
from i2i_zoo.models.geometry import GeometricTransform


class TransformedDiscriminator(Discriminator):
    """Applies `transform` to each image before `network` scores it, so that callers pass untransformed images.

    Args:
        network: The discriminator of the transformed images.
        transform: Applied to real and generated images alike.
    """

    def __init__(self, network: Discriminator, transform: GeometricTransform) -> None:
        super().__init__()
        self.network, self.transform, self.in_channels = network, transform, network.in_channels

    def forward_outputs(self, image: Tensor) -> DiscriminatorOutput:
        return self.network.compute_outputs(self.transform.apply(image))
