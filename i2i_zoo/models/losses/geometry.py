"""The geometry-consistency loss of GcGAN (Fu et al., 2019, arXiv 1809.05852)."""

import torch.nn.functional as F
from torch import Tensor, nn

from i2i_zoo.models.generators.base import Generator
from i2i_zoo.models.geometry import GeometricTransform
from i2i_zoo.ops.precision import upcast_to_float32
from i2i_zoo.registry import MODELS


@MODELS.register_module()
class GeometryConsistencyLoss(nn.Module):
    """Penalizes a generator G that does not commute with a transform T: the L1 distance between G(x) and T⁻¹(G(T(x))).

    As in the released code, the distance is added twice, each time with one side detached. As a term, it costs one
    more pass through the generator, or two if that takes noise.

    Args:
        weight: Scales the loss.
        transform: "rotation" (by 90°), "vertical_flip" or "horizontal_flip".
    """

    default_inputs = ("output", "source")

    def __init__(self, weight: float = 20.0, transform: str = "rotation") -> None:
        super().__init__()
        self.weight, self.transform = weight, GeometricTransform(transform)

    def forward(self, output: Tensor, source: Tensor, *, generator: Generator) -> Tensor:
        """Return the weighted scalar loss of `output` (N, C, H, W), which `generator` computed from `source`."""
        noise = generator.draw_noise(source)
        if noise is not None:
            # The noise of `output` is unknown, and comparing outputs for different noise would penalize diversity.
            output = generator.run(source, noise).image
        return self.compare_views(
            output, self.transform.invert(generator.run(self.transform.apply(source), noise).image)
        )

    def compare_views(self, first: Tensor, second: Tensor) -> Tensor:
        """Return the weighted scalar loss of G(x) and T⁻¹(G(T(x))), both (N, C, H, W)."""
        first, second = upcast_to_float32(first), upcast_to_float32(second)
        return self.weight * (F.l1_loss(first, second.detach()) + F.l1_loss(second, first.detach()))
