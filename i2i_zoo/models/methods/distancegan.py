"""DistanceGAN (Benaim and Wolf, 2017, arXiv 1706.00826)."""

from typing import Any

from torch import Tensor, nn

from i2i_zoo.models.building import build_network
from i2i_zoo.models.discriminators.base import Discriminator
from i2i_zoo.models.losses.distance import DistanceLoss
from i2i_zoo.models.losses.gan import GANLoss
from i2i_zoo.models.methods.base import Method
from i2i_zoo.models.methods.batch import Batch
from i2i_zoo.models.methods.updates import Losses, Optimizers, descend, frozen
from i2i_zoo.models.training_buffers import ImagePool
from i2i_zoo.registry import MODELS, Cfg


@MODELS.register_module()
class DistanceGAN(Method):
    """One-sided translation: a GAN loss for appearance, and preserved distances between images for content.

    Args:
        generator, discriminator: The networks.
        gan_loss: The adversarial loss, logged as "gan" and "discriminator".
        distance_loss: A DistanceLoss, logged as "distance".
        pool_size: The number of earlier outputs in the discriminator's image pool.
    """

    def __init__(
        self,
        generator: Cfg = dict(type="CycleGANGenerator"),
        discriminator: Cfg = dict(type="CycleGANDiscriminator"),
        gan_loss: Cfg = dict(type="LeastSquaresGANLoss"),
        distance_loss: Cfg = dict(type="DistanceLoss"),
        pool_size: int = 50,
        **kwargs: Any,
    ) -> None:
        super().__init__(generator, **kwargs)
        self.discriminator = build_network(discriminator, Discriminator, in_channels=self.target_channels)
        self.pool = ImagePool(pool_size)
        self.gan_loss = build_network(gan_loss, GANLoss)
        self.distance_loss = build_network(distance_loss, DistanceLoss)

    def optimized(self) -> dict[str, list[nn.Module]]:
        return dict(generator=[self.generator], discriminator=[self.discriminator])

    def check_batch(self, data: Batch) -> None:
        self.distance_loss.check_batch_size(len(data["source"]))
        super().check_batch(data)

    def step(self, source: Tensor, target: Tensor, optimizers: Optimizers, iteration: int) -> Losses:
        fake, masks, _ = self.generator.run(source)
        self.record_tensors(output=fake, focus_mask=masks)
        with frozen(self.discriminator):
            gan = self.gan_loss(self.discriminator(fake))
        distance, focus = self.distance_loss(fake, source, target), self.compute_focus_loss(masks, iteration)
        losses = descend(optimizers["generator"], gan=gan, distance=distance, **focus)

        logits = self.discriminator.score_both(self.pool(fake), target)
        return descend(optimizers["discriminator"], discriminator=self.gan_loss(*logits)) | losses
