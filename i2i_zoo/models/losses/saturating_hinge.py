"""The hinge loss as DCLGAN's released code computes it (Han et al., 2021, arXiv 2104.07689)."""

from torch import Tensor

from i2i_zoo.models.losses.gan import HingeGANLoss
from i2i_zoo.registry import MODELS


@MODELS.register_module()
class SaturatingHingeGANLoss(HingeGANLoss):
    """DCLGAN's hinge loss: the generator also has a margin, and gets no gradient from a logit above 1."""

    def generator_cost(self, logits: Tensor) -> Tensor:
        return self.real_cost(logits)
