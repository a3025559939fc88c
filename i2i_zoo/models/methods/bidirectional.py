"""The base class of methods that train a generator and a discriminator for each of two directions."""

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.optim import OptimWrapper
from torch import Tensor, nn

from i2i_zoo.models.building import build_network
from i2i_zoo.models.discriminators.base import Discriminator, split_batches
from i2i_zoo.models.generators.base import Translation
from i2i_zoo.models.losses.gan import GANLoss
from i2i_zoo.models.methods.base import Method
from i2i_zoo.models.methods.updates import Losses, settle
from i2i_zoo.registry import MODELS, Cfg


class BidirectionalMethod(Method):
    """Builds the networks of both directions, and runs a translation together with its identity loss.

    Args:
        generator, discriminator: The networks of each direction.
        gan_loss: The adversarial loss, logged as "gan" and "discriminator".
        identity_loss: Between a target image and the generator's output for it, logged as "identity". None disables it.

    Attributes:
        discriminators: The one at each index scores the outputs of the generator at that index.
    """

    directions = ("AtoB", "BtoA")
    discriminators: Any

    def __init__(
        self, generator: Cfg, discriminator: Cfg, gan_loss: Cfg, identity_loss: Cfg | None, /, **kwargs: Any
    ) -> None:
        super().__init__(generator, **kwargs)
        self.check_identity_loss(identity_loss)
        self.discriminators = nn.ModuleList(
            build_network(discriminator, Discriminator, in_channels=network.out_channels) for network in self.generators
        )
        self.gan_loss = build_network(gan_loss, GANLoss)
        self.identity_loss = None if identity_loss is None else MODELS.build(identity_loss)

    def optimized(self) -> dict[str, list[nn.Module]]:
        return dict(generator=[self.generators], discriminator=[self.discriminators])

    def translate_with_identity(
        self, index: int, source: Tensor, target: Tensor, optimizer: OptimWrapper, taps: Sequence[str] = ()
    ) -> tuple[Translation, Losses]:
        """Return the translation of `source` by the generator at `index`, and `compute_identity_losses` of `target`.

        If `should_split_backward`, those losses have already been backpropagated through `optimizer`.
        """
        generator = self.generators[index]
        if self.identity_loss is None:
            translation, losses = generator.run(source, taps=taps), {}
        elif self.should_split_backward(source):
            losses = settle(optimizer, **self.compute_identity_losses(index, generator.run(target, taps=taps), target))
            translation = generator.run(source, taps=taps)
        else:
            translation, identity = _split_translation(generator.run(torch.cat([source, target]), taps=taps))
            losses = self.compute_identity_losses(index, identity, target)
        # Detached, for the discriminator's terms. A backward pass in the other direction must not free this graph.
        masks = None if translation.masks is None else translation.masks.detach()
        self.record_tensors(index, output=translation.image.detach(), focus_mask=masks)
        return translation, losses

    def compute_identity_losses(self, index: int, identity: Translation, target: Tensor) -> Losses:
        """Return the losses on `identity`, which the generator at `index` computed from `target`."""
        assert self.identity_loss is not None
        self.record_tensors(index, identity=identity.image)
        return dict(identity=self.identity_loss(identity.image, target))

    def settle_if_large(self, optimizer: OptimWrapper, losses: Losses, batch: Tensor) -> Losses:
        """Return the first direction's `losses`, after backpropagating them if `should_split_backward(batch)`."""
        return settle(optimizer, **losses) if self.should_split_backward(batch) else losses


def sum_losses(*groups: Losses) -> Losses:
    """Return the sum of the losses of each name in any of `groups`."""
    totals: Losses = {}
    for losses in groups:
        totals |= {name: totals[name] + loss if name in totals else loss for name, loss in losses.items()}
    return totals


def _split_translation(translation: Translation) -> tuple[Translation, Translation]:
    """Return the first and the second half of the batch of `translation`."""
    images, taps = translation.image.chunk(2), split_batches(translation.taps, len(translation.image) // 2)
    masks = (None, None) if translation.masks is None else translation.masks.chunk(2)
    return Translation(images[0], masks[0], taps[0]), Translation(images[1], masks[1], taps[1])
