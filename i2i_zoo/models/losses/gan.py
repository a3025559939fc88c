"""Adversarial losses."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from i2i_zoo.ops.precision import upcast_to_float32
from i2i_zoo.registry import MODELS


class GANLoss(nn.Module, ABC):
    """The mean cost of each logit map, summed over the maps. A subclass defines the cost of a single logit.

    Args:
        weight: Scales the generator's loss.
        discriminator_weight: Scales the sum of the discriminator's two terms. CUT and CycleGAN halve it.
    """

    def __init__(self, weight: float = 1.0, discriminator_weight: float = 0.5) -> None:
        super().__init__()
        self.weight, self.discriminator_weight = weight, discriminator_weight

    @abstractmethod
    def real_cost(self, logits: Tensor) -> Tensor:
        """Return the discriminator's elementwise cost for `logits` of real images, in the same shape."""

    @abstractmethod
    def fake_cost(self, logits: Tensor) -> Tensor:
        """Return the discriminator's elementwise cost for `logits` of generated images, in the same shape."""

    def generator_cost(self, logits: Tensor) -> Tensor:
        """Return the generator's elementwise cost for `logits` of generated images, in the same shape."""
        return self.real_cost(logits)

    def forward(self, fake: Sequence[Tensor], real: Sequence[Tensor] | None = None) -> Tensor:
        """Return the generator's scalar loss for the logit maps `fake` or, given `real` too, the discriminator's."""
        return (self.weight if real is None else self.discriminator_weight) * self.compute_unweighted_loss(fake, real)

    def compute_unweighted_loss(self, fake: Sequence[Tensor], real: Sequence[Tensor] | None = None) -> Tensor:
        """Return the result of `forward` without `weight` or `discriminator_weight`."""
        if real is None:
            return torch.stack([self.generator_cost(upcast_to_float32(logits)).mean() for logits in fake]).sum()
        costs = [self.fake_cost(upcast_to_float32(logits)).mean() for logits in fake]
        costs += [self.real_cost(upcast_to_float32(logits)).mean() for logits in real]
        return torch.stack(costs).sum()


@MODELS.register_module()
class LeastSquaresGANLoss(GANLoss):
    """LSGAN (Mao et al., 2017): squared distance to 1 for real and to 0 for fake."""

    def real_cost(self, logits: Tensor) -> Tensor:
        return (logits - 1).square()

    def fake_cost(self, logits: Tensor) -> Tensor:
        return logits.square()


@MODELS.register_module()
class LogGANLoss(GANLoss):
    """The original loss (Goodfellow et al., 2014), non-saturating for the generator."""

    def real_cost(self, logits: Tensor) -> Tensor:
        return F.softplus(-logits)

    def fake_cost(self, logits: Tensor) -> Tensor:
        return F.softplus(logits)


@MODELS.register_module()
class HingeGANLoss(GANLoss):
    """The hinge loss (Lim and Ye, 2017): a margin of 1 for the discriminator, the negated logit for the generator."""

    def real_cost(self, logits: Tensor) -> Tensor:
        return F.relu(1 - logits)

    def fake_cost(self, logits: Tensor) -> Tensor:
        return F.relu(1 + logits)

    def generator_cost(self, logits: Tensor) -> Tensor:
        return -logits


@MODELS.register_module()
class WassersteinGANLoss(GANLoss):
    """The Wasserstein loss (Arjovsky et al., 2017). It needs a `GradientPenalty` or spectral normalization.

    Args:
        weight: Scales the generator's loss.
        discriminator_weight: Scales the discriminator's loss.
    """

    def __init__(self, weight: float = 1.0, discriminator_weight: float = 1.0) -> None:
        super().__init__(weight, discriminator_weight)

    def real_cost(self, logits: Tensor) -> Tensor:
        return -logits

    def fake_cost(self, logits: Tensor) -> Tensor:
        return logits
