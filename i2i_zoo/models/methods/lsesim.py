"""FSeSim and LSeSim (Zheng et al., 2021, arXiv 2104.00854)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from i2i_zoo.models.building import build_network
from i2i_zoo.models.discriminators.base import Discriminator
from i2i_zoo.models.jitter import jitter_colors
from i2i_zoo.models.losses.gan import GANLoss
from i2i_zoo.models.losses.spatial_correlation import VGG16
from i2i_zoo.models.methods.base import Method
from i2i_zoo.models.methods.updates import Losses, Optimizers, descend, frozen
from i2i_zoo.models.training_buffers import ImagePool
from i2i_zoo.registry import MODELS, Cfg
from i2i_zoo.structures.pixels import convert_channels


@MODELS.register_module()
class LSeSim(Method):
    """A GAN loss for appearance, and for content a loss between the self-similarity maps of input and output.

    Args:
        generator, discriminator: The networks.
        backbone: The frozen network in whose feature maps self-similarity is computed.
        head: Computes the self-similarity maps. If it has no trainable parameters, the method is FSeSim.
        gan_loss: The adversarial loss, logged as "gan" and "discriminator".
        structure_loss: Between the self-similarity maps of output and input, logged as "structure".
        filter_loss: Trains the head, and is logged as "filters".
        pool_size: The number of earlier outputs in the discriminator's image pool.
    """

    def __init__(
        self,
        generator: Cfg = dict(type="ResNetGenerator"),
        discriminator: Cfg = dict(type="PatchGANDiscriminator"),
        backbone: Cfg = VGG16,
        head: Cfg = dict(type="SpatialCorrelationHead"),
        gan_loss: Cfg = dict(type="LeastSquaresGANLoss"),
        structure_loss: Cfg = dict(type="SpatialCorrelationLoss"),
        filter_loss: Cfg = dict(type="SpatialContrastLoss"),
        pool_size: int = 50,
        **kwargs: Any,
    ) -> None:
        super().__init__(generator, **kwargs)
        self.discriminator = build_network(discriminator, Discriminator, in_channels=self.target_channels)
        self.backbone = MODELS.build(backbone)
        self.head = MODELS.build(head, default_args=dict(in_channels=self.backbone.channels))
        self.is_head_trainable = any(parameter.requires_grad for parameter in self.head.parameters())
        self.gan_loss = build_network(gan_loss, GANLoss)
        self.structure_loss = MODELS.build(structure_loss)
        self.filter_loss = MODELS.build(filter_loss)
        self.pool = ImagePool(pool_size)

    def optimized(self) -> dict[str, list[nn.Module]]:
        return dict(
            generator=[self.generator],
            discriminator=[self.discriminator],
            head=[self.head] if self.is_head_trainable else [],
        )

    def step(self, source: Tensor, target: Tensor, optimizers: Optimizers, iteration: int) -> Losses:
        fake, masks, _ = self.generator.run(source)
        self.record_tensors(output=fake, focus_mask=masks)
        # The backbone never changes, so the filters and the generator train on the same features.
        source_maps, fake_maps = (self.backbone(convert_channels(images, 3)) for images in (source, fake))
        losses: Losses = {}
        if self.is_head_trainable:
            losses |= descend(
                optimizers["head"], filters=self._compute_filter_loss(source, target, source_maps, fake_maps)
            )

        logits = self.discriminator.score_both(self.pool(fake), target)
        losses |= descend(optimizers["discriminator"], discriminator=self.gan_loss(*logits))

        with frozen(self.discriminator, self.head):
            gan = self.gan_loss(self.discriminator(fake))
            positions = self.head.sample(source_maps)
            structure = self.structure_loss(self.head(fake_maps, positions), self.head(source_maps, positions))
        focus = self.compute_focus_loss(masks, iteration)
        return losses | descend(optimizers["generator"], gan=gan, structure=structure, **focus)

    def _compute_filter_loss(
        self, source: Tensor, target: Tensor, source_maps: Sequence[Tensor], fake_maps: Sequence[Tensor]
    ) -> Tensor:
        """Return `filter_loss` of the triplets (x, G(x), y) and (x, aug(x), aug(y)), each with y rotated by 180°."""
        batch_size, positions = len(source), self.head.sample(source_maps)
        negative_images = torch.cat([target, self.augment_colors(target)]).flip(2, 3)
        extra_maps = self.backbone(
            torch.cat([convert_channels(x, 3) for x in (self.augment_colors(source), negative_images)])
        )
        feature_maps = [
            torch.cat([x, fake.detach(), extra])
            for x, fake, extra in zip(source_maps, fake_maps, extra_maps, strict=True)
        ]
        layers = [
            similarities.split([batch_size, 2 * batch_size, len(negative_images)])
            for similarities in self.head(feature_maps, positions)
        ]
        anchors, positives, negatives = zip(*layers, strict=True)
        return self.filter_loss([similarities.repeat(2, 1, 1) for similarities in anchors], positives, negatives)

    def augment_colors(self, images: Tensor) -> Tensor:
        """Return `images` (N, C, H, W) in [-1, 1] with random color jitter."""
        return jitter_colors((images + 1) / 2, strength=0.5, hue=0.3) * 2 - 1
