"""A distribution metric that needs no weights, after Karras et al. (2018, arXiv 1710.10196)."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from i2i_zoo.evaluation.accumulators import Accumulator
from i2i_zoo.evaluation.base import DistributionMetric
from i2i_zoo.registry import METRICS
from i2i_zoo.structures.pixels import convert_channels, normalize_pixels

LEVEL_COUNT, PATCH_SIZE, GRID_SIZE, DIRECTION_COUNT = 4, 5, 12, 64
# Bin i is centred on scale * sinh(i * step), so it is 0.2% of its value wide, and 2e-5 near zero. The bins reach 18,
# and no projection exceeds 2 * sqrt(3 * PATCH_SIZE**2) = 17.3.
_BIN_COUNT, _BIN_SCALE, _BIN_STEP = 8192, 0.01, 0.002


@METRICS.register_module()
class SlicedWasserstein(DistributionMetric):
    """`swd`: the distance between output and real patches, in color and in texture at three scales.

    Each level of a Laplacian pyramid gives a grid of patches, which are projected on fixed directions. The score is
    the mean distance along a direction, in units of the real patches' standard deviation at that level. Karras
    et al. standardize each set separately, which hides color errors, so their figures are on another scale.
    """

    names = ("swd",)

    def __init__(self) -> None:
        super().__init__()
        # NumPy guarantees that RandomState's stream never changes, so scores stay comparable across versions.
        directions = torch.from_numpy(np.random.RandomState(0).standard_normal((DIRECTION_COUNT, 3 * PATCH_SIZE**2)))
        self.directions = F.normalize(directions, dim=1).float()

    def features(self, images: Tensor) -> Tensor:
        """Return the projections (N, levels, directions, patches) of uint8 (N, C, H, W) `images`."""
        x, levels = convert_channels(normalize_pixels(images.cpu()), 3), []
        for _ in range(LEVEL_COUNT - 1):
            half_size = [-(-side // 2) for side in x.shape[2:]]
            coarse = F.interpolate(x, half_size, mode="bilinear", antialias=True)
            levels.append(x - F.interpolate(coarse, x.shape[2:], mode="bilinear"))
            x = coarse
        return torch.stack([self.directions @ _extract_patches(level) for level in [*levels, x]], dim=1)

    def create_accumulator(self) -> Accumulator:
        return _Histograms()

    def reduce(self, measures: Tensor) -> list[float]:
        """`measures` and `self.real` are histograms: (processes, levels, directions, bins)."""
        centers = _BIN_SCALE * torch.sinh((torch.arange(_BIN_COUNT).double() - _BIN_COUNT // 2) * _BIN_STEP)
        fake, real = (F.normalize(counts.sum(0).double(), p=1, dim=-1) for counts in (measures, self.real))
        sample_count = self.real_count * GRID_SIZE**2
        variances = (real @ centers.square() - (real @ centers).square()) * sample_count / (sample_count - 1)
        # At least one 8-bit level, in case the real images are constant.
        deviations = variances.mean(1, keepdim=True).clamp(min=127.5**-2).sqrt()
        # In one dimension, the Wasserstein distance is the area between the cumulative distributions.
        distances = (fake - real).cumsum(-1)[..., :-1].abs() @ centers.diff()
        return [float((distances / deviations).mean())]


class _Histograms(Accumulator):
    """Histograms of the projections for each level and direction. They take 8 MB for any number of images."""

    def __init__(self) -> None:
        self.counts = torch.zeros(1, LEVEL_COUNT, DIRECTION_COUNT, _BIN_COUNT, dtype=torch.int32)

    def add_rows(self, rows: Tensor) -> None:
        bins = (torch.asinh(rows / _BIN_SCALE) / _BIN_STEP).round().long() + _BIN_COUNT // 2
        bins = bins.permute(1, 2, 0, 3).flatten(2)
        self.counts[0].scatter_add_(2, bins, torch.ones_like(bins, dtype=torch.int32))

    def get_rows(self) -> Tensor:
        return self.counts


def _extract_patches(x: Tensor) -> Tensor:
    """Return the (N, C * PATCH_SIZE**2, GRID_SIZE**2) patches of `x` (N, C, H, W) at the centres of a grid's cells."""
    rows, columns = ((((torch.arange(GRID_SIZE) + 0.5) * side / GRID_SIZE).long()) for side in x.shape[2:])
    windows = F.pad(x, [PATCH_SIZE // 2] * 4, mode="replicate").unfold(2, PATCH_SIZE, 1).unfold(3, PATCH_SIZE, 1)
    return windows[:, :, rows[:, None], columns].permute(0, 1, 4, 5, 2, 3).reshape(len(x), -1, GRID_SIZE**2)
