"""pix2pix (Isola et al., 2017, arXiv 1611.07004)."""

from typing import Any

import torch
from torch import Tensor, nn

from i2i_zoo.models.blocks.affine_norm import AFFINE_INSTANCE_NORM
from i2i_zoo.models.building import build_network
from i2i_zoo.models.discriminators.base import Discriminator
from i2i_zoo.models.losses.gan import GANLoss
from i2i_zoo.models.methods.base import Method
from i2i_zoo.models.methods.updates import Losses, Optimizers, descend, frozen
from i2i_zoo.registry import MODELS, Cfg


@MODELS.register_module()
class Pix2Pix(Method):
    """Supervised translation: a reconstruction loss against the paired target, and a GAN loss given the source.

    Args:
        generator: The network that translates.
        discriminator: Scores the source concatenated with an output or with the target.
        gan_loss: The adversarial loss, logged as "gan" and "discriminator".
        reconstruction_loss: Between each output and its target, logged as "reconstruction".
    """

    requires_pairs = True

    def __init__(
        self,
        generator: Cfg = dict(type="UNetGenerator", norm_cfg=AFFINE_INSTANCE_NORM),
        discriminator: Cfg = dict(type="CycleGANDiscriminator", norm_cfg=AFFINE_INSTANCE_NORM),
        gan_loss: Cfg = dict(type="LogGANLoss"),
        reconstruction_loss: Cfg = dict(type="L1Loss", weight=100.0),
        **kwargs: Any,
    ) -> None:
        super().__init__(generator, **kwargs)
        pair_channels = self.source_channels + self.target_channels
        self.discriminator = build_network(discriminator, Discriminator, in_channels=pair_channels)
        self.gan_loss = build_network(gan_loss, GANLoss)
        self.reconstruction_loss = MODELS.build(reconstruction_loss)

    def optimized(self) -> dict[str, list[nn.Module]]:
        return dict(generator=[self.generator], discriminator=[self.discriminator])

    def step(self, source: Tensor, target: Tensor, optimizers: Optimizers, iteration: int) -> Losses:
        fake, masks, _ = self.generator.run(source)
        self.record_tensors(output=fake, focus_mask=masks)

        scores = self.discriminator.score_phases(torch.cat([source, fake], dim=1), torch.cat([source, target], dim=1))
        losses = descend(optimizers["discriminator"], discriminator=self.gan_loss(scores.fake, scores.real))

        with frozen(self.discriminator):
            gan = self.gan_loss(scores.rescore_fake())
        reconstruction, focus = self.reconstruction_loss(fake, target), self.compute_focus_loss(masks, iteration)
        return losses | descend(optimizers["generator"], gan=gan, reconstruction=reconstruction, **focus)
