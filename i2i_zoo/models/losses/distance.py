"""The distance loss of DistanceGAN (Benaim and Wolf, 2017, arXiv 1706.00826)."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from i2i_zoo.errors import UserError, check_positive
from i2i_zoo.models.training_buffers import Memory
from i2i_zoo.ops.precision import upcast_to_float32
from i2i_zoo.registry import MODELS

# Below one level of an 8-bit image in [-1, 1]. It keeps the loss finite for a domain of identical images.
_MIN_STD = 1e-3


class RunningMoments(Memory):
    """The mean and the standard deviation of all positive values so far, by the parallel form of Welford's algorithm.

    The sum of squared deviations includes one extra term, (mean / 4)², whose effect decays as 1 / count. Without it,
    the first few values could give a deviation near 0, and hence a very large gradient.
    """

    count: Tensor
    mean: Tensor
    squared_deviations: Tensor

    def __init__(self) -> None:
        super().__init__(
            count=torch.zeros((), dtype=torch.long), mean=torch.zeros(()), squared_deviations=torch.zeros(())
        )

    @torch.no_grad()
    def forward(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scalar mean and standard deviation including the 1-D `values`, which are kept only in training."""
        count = self.count + len(values)
        mean = self.mean + (values - self.mean).sum() / count
        squared_deviations = self.squared_deviations + ((values - self.mean) * (values - mean)).sum()
        if self.training:
            self.count.copy_(count)
            self.mean.copy_(mean)
            self.squared_deviations.copy_(squared_deviations)
        return mean, ((squared_deviations + (mean / 4).square()) / count).sqrt().clamp(min=_MIN_STD)


@MODELS.register_module()
class DistanceLoss(nn.Module):
    """Penalizes a change in the standardized L1 distance between two images when both are translated.

    The loss is the mean of |(d(x, y) - mean_A) / std_A - (d(G(x), G(y)) - mean_B) / std_B| over all pairs in the batch,
    where mean and std describe the distances between real images of the source (A) and of the target (B).

    Args:
        weight: Scales the loss.
        self_distance: Compare each image's top and bottom halves instead, which allows a batch size of 1.
        statistics: [[mean_A, std_A], [mean_B, std_B]] for images in [-1, 1]. None estimates them from all batches
            so far.
    """

    default_inputs = ("output", "source", "target")

    def __init__(
        self, weight: float = 1.0, self_distance: bool = False, statistics: Sequence[Sequence[float]] | None = None
    ) -> None:
        super().__init__()
        if statistics is not None:
            _check_statistics(statistics)
        self.weight, self.self_distance, self.statistics = weight, self_distance, statistics
        self.moments = nn.ModuleList(RunningMoments() for _ in range(2 if statistics is None else 0))

    def check_batch_size(self, batch_size: int) -> None:
        """Raise `UserError` if a batch of `batch_size` images has no distance to compare."""
        if batch_size < 2 and not self.self_distance:
            raise UserError(
                f"DistanceLoss compares the images of a batch, so it needs --batch-size 2 or more, not {batch_size}. "
                "With self_distance=True it compares the halves of each image instead."
            )

    def forward(self, output: Tensor, source: Tensor, target: Tensor) -> Tensor:
        """Return the weighted scalar loss of `output`, the translation of `source`. All three are (N, C, H, W)."""
        self.check_batch_size(len(source))
        source_distances = self._compute_distances(source)
        (source_mean, source_std), (target_mean, target_std) = self.statistics or (
            self.moments[0](source_distances),
            self.moments[1](self._compute_distances(target)),
        )
        output_scores = (self._compute_distances(output) - target_mean) / target_std
        return self.weight * F.l1_loss(output_scores, (source_distances - source_mean) / source_std)

    def _compute_distances(self, images: Tensor) -> Tensor:
        """Return the mean absolute differences: (N,) with `self_distance`, and otherwise (N * (N - 1) / 2,)."""
        images = upcast_to_float32(images)
        if self.self_distance:
            half_height = images.shape[2] // 2
            return (images[:, :, :half_height] - images[:, :, -half_height:]).abs().mean((1, 2, 3))
        return F.pdist(images.flatten(1), p=1) / images[0].numel()


def _check_statistics(statistics: Sequence[Sequence[float]]) -> None:
    match statistics:
        case [[int() | float(), int() | float() as source_std], [int() | float(), int() | float() as target_std]]:
            check_positive("The source's standard deviation in DistanceLoss's statistics", source_std)
            check_positive("The target's standard deviation in DistanceLoss's statistics", target_std)
        case _:
            raise UserError(f"DistanceLoss's statistics must be [[mean, std], [mean, std]], not {statistics!r}.")
