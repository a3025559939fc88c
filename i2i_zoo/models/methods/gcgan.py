"""GcGAN (Fu et al., 2019, arXiv 1809.05852)."""

from typing import Any

import torch
from torch import Tensor, nn

from i2i_zoo.models.building import build_network
from i2i_zoo.models.discriminators.base import Discriminator
from i2i_zoo.models.discriminators.transformed import TransformedDiscriminator
from i2i_zoo.models.generators.base import Generator
from i2i_zoo.models.losses.gan import GANLoss
from i2i_zoo.models.losses.geometry import GeometryConsistencyLoss
from i2i_zoo.models.methods.base import Method
from i2i_zoo.models.methods.updates import Losses, Optimizers, descend, frozen, settle
from i2i_zoo.models.training_buffers import ImagePool
from i2i_zoo.registry import MODELS, Cfg


@MODELS.register_module()
class GcGAN(Method):
    """One-sided translation with a geometry-consistency loss: translating and rotating an image must commute.

    Each image is translated in two views, as it is and transformed. Each view has its own discriminator and image pool.

    Args:
        generator, discriminator: The networks.
        gan_loss: The adversarial loss, logged as "gan" and "discriminator".
        geometry_loss: A GeometryConsistencyLoss, logged as "geometry". Its `transform` defines the second view.
        identity_loss: Between a target image and the generator's output for it, logged as "identity". None disables it.
        share_generator: If False, a second generator translates the transformed view. Inference does not need it.
        pool_size: The number of earlier outputs in each discriminator's image pool.
    """

    discriminators: Any

    def __init__(
        self,
        generator: Cfg = dict(type="CycleGANGenerator"),
        discriminator: Cfg = dict(type="CycleGANDiscriminator"),
        gan_loss: Cfg = dict(type="LeastSquaresGANLoss"),
        geometry_loss: Cfg = dict(type="GeometryConsistencyLoss"),
        identity_loss: Cfg | None = dict(type="L1Loss", weight=5.0),
        share_generator: bool = True,
        pool_size: int = 50,
        **kwargs: Any,
    ) -> None:
        super().__init__(generator, **kwargs)
        self.check_identity_loss(identity_loss)
        channels = dict(in_channels=self.source_channels, out_channels=self.target_channels)
        self.transformed_generator = None if share_generator else build_network(generator, Generator, {}, **channels)
        self.geometry_loss = build_network(geometry_loss, GeometryConsistencyLoss)
        first, second = (
            build_network(discriminator, Discriminator, in_channels=self.target_channels) for _ in range(2)
        )
        self.discriminators = nn.ModuleList([first, TransformedDiscriminator(second, self.geometry_loss.transform)])
        self.pools = nn.ModuleList(ImagePool(pool_size) for _ in self.discriminators)
        self.gan_loss = build_network(gan_loss, GANLoss)
        self.identity_loss = None if identity_loss is None else MODELS.build(identity_loss)

    def optimized(self) -> dict[str, list[nn.Module]]:
        generators = [each for each in (self.generator, self.transformed_generator) if each is not None]
        return dict(generator=[*generators], discriminator=[self.discriminators])

    def step(self, source: Tensor, target: Tensor, optimizers: Optimizers, iteration: int) -> Losses:
        """The GAN and identity losses are sums over the two views."""
        optimizer, count, identity = optimizers["generator"], len(source), {}
        is_joint = self.identity_loss is not None and not self.should_split_backward(source)
        if self.identity_loss is not None and not is_joint:
            identity = settle(optimizer, identity=self._compute_identity_loss(self._translate_views(target)[0], target))
        views, masks = self._translate_views(torch.cat([source, target]) if is_joint else source)
        if is_joint:
            identity = dict(identity=self._compute_identity_loss([view[count:] for view in views], target))
        fakes = [view[:count] for view in views]
        self.record_tensors(output=fakes[0], focus_mask=None if masks is None else masks[:count])

        with frozen(self.discriminators):
            gan = self.gan_loss([x for each, fake in zip(self.discriminators, fakes, strict=True) for x in each(fake)])
        geometry, focus = self.geometry_loss.compare_views(*fakes), self.compute_focus_loss(masks, iteration, count)
        losses = descend(optimizer, gan=gan, geometry=geometry, **identity, **focus)

        first_loss, second_loss = (
            self.gan_loss(*discriminator.score_both(pool(fake), target))
            for discriminator, pool, fake in zip(self.discriminators, self.pools, fakes, strict=True)
        )
        return descend(optimizers["discriminator"], discriminator=first_loss + second_loss) | losses

    def _translate_views(self, images: Tensor) -> tuple[list[Tensor], Tensor | None]:
        """Return the outputs for both views of `images`, each in the orientation of `images`, and the first's masks."""
        transform, noise = self.geometry_loss.transform, self.generator.draw_noise(images)
        first, masks, _ = self.generator.run(images, noise)
        second = (self.transformed_generator or self.generator).run(transform.apply(images), noise).image
        return [first, transform.invert(second)], masks

    def _compute_identity_loss(self, views: list[Tensor], target: Tensor) -> Tensor:
        self.record_tensors(identity=views[0])
        return torch.stack([self.identity_loss(view, target) for view in views]).sum()  # type: ignore[misc]
