"""The mode-seeking loss of MSGAN (Mao et al., 2019, arXiv 1903.05628)."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from i2i_zoo.errors import UserError, check_positive
from i2i_zoo.models.generators.base import Generator
from i2i_zoo.ops.precision import upcast_to_float32
from i2i_zoo.registry import MODELS


@MODELS.register_module()
class ModeSeekingLoss(nn.Module):
    """Penalizes a generator whose output depends little on its noise: 1 / (|G(x, a) - G(x, b)| / |a - b| + eps).

    `a` and `b` are two noise vectors, and each distance is the mean absolute difference over the batch.

    Args:
        generator: Supplied by the method, to check that it takes noise.
        weight: Scales the loss.
        eps: Bounds the loss by 1 / `eps`.
    """

    default_inputs = ("source",)

    def __init__(self, generator: Generator | None = None, weight: float = 1.0, eps: float = 1e-5) -> None:
        super().__init__()
        if generator is not None and not generator.noise_dim:
            raise UserError("ModeSeekingLoss requires a generator that takes noise. Set model.generator.noise_dim.")
        check_positive("ModeSeekingLoss's eps", eps)
        self.weight, self.eps = weight, eps

    def forward(self, source: Tensor, *, generator: Generator) -> Tensor:
        """Return the weighted scalar loss of two new translations of `source` (N, C, H, W)."""
        noises: list[Any] = [generator.draw_noise(source) for _ in range(2)]
        sample = generator.sampler(source)
        return self.compare_samples([sample(noise).image for noise in noises], noises)

    def compare_samples(self, images: Sequence[Tensor], noises: Sequence[Tensor]) -> Tensor:
        """Return the weighted scalar loss of two translations `images` of one batch, computed from the two `noises`."""
        first, second = map(upcast_to_float32, images)
        return self.weight / (F.l1_loss(first, second) / F.l1_loss(noises[0], noises[1]) + self.eps)
