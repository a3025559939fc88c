"""The base classes of metrics."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import torch
from mmengine.dist import all_gather_object
from mmengine.evaluator import BaseMetric
from torch import Tensor

from i2i_zoo.errors import UserError
from i2i_zoo.evaluation.accumulators import Accumulator, RowAccumulator
from i2i_zoo.structures.pixels import convert_to_uint8
from i2i_zoo.utils.devices import get_default_device
from i2i_zoo.utils.parallel import group_into_batches

# The limits of a batch on a CPU. A feature network upsamples small images to its input size.
_MAX_BATCH_IMAGES, _MAX_BATCH_PIXELS = 8, 512 * 1024
_GPU_BATCH_FACTOR = 8


class Metric(BaseMetric):
    """Measures each translated image, then reduces the measurements to named scores. Images are uint8 (N, C, H, W).

    Attributes:
        names: The names of its scores. The first can rank checkpoints.
        greater_is_better: Whether a higher value of the first score is better.
        needs_truth: Whether it compares with true translations. It is skipped if the data set has none.
        needs_source: Whether it reads the inputs, so that the command `score` requires them.
        needs_real: Whether `prepare` reads the real target images. A test without any omits it.
        scores_inputs: Whether `test` and `score` also apply it to the untranslated inputs, as a reference.
        each_member: Whether a council's test also reports it for each member, as `NAME/memberI`.
    """

    names: tuple[str, ...]
    results: list[Accumulator]
    default_prefix = ""
    greater_is_better = False
    needs_truth = False
    needs_source = True
    needs_real = False
    scores_inputs = False
    each_member = True

    def is_greater_better(self, name: str) -> bool:
        """Return whether a higher value of the score `name` is better."""
        return self.greater_is_better

    def prepare(self, dataset: Any) -> None:
        """Precompute from the held-out `dataset`. It is called once per run, before training."""

    @abstractmethod
    def measure(self, output: Tensor, batch: dict[str, Any]) -> Tensor:
        """Return the measurements of a batch, of shape (N, ...).

        Args:
            output: The translations, uint8 (N, C, H, W).
            batch: The entries of the items: `source`, `name` and, if the data set has it, `truth`.
        """

    @abstractmethod
    def reduce(self, measures: Tensor) -> Sequence[float]:
        """Return the scores in the order of `names`, from the rows of all calls of `measure`, in arbitrary order."""

    def create_accumulator(self) -> Accumulator:
        """Return the storage for measurements until `reduce`. The default keeps every row."""
        return RowAccumulator()

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        """Measure one batch into `self.results`: one accumulator for the outputs, followed by one per member."""
        batch = data_batch | {key: torch.stack([sample[key] for sample in data_samples]) for key in data_samples[0]}
        members = batch["members"].unbind(1) if self.each_member and "members" in batch else ()
        measures = [self.measure(output, batch).cpu() for output in members or [batch["output"]]]
        if members:
            # The output equals that of one member, so reuse that member's measurements.
            measures.insert(0, torch.stack(measures)[batch["member"], torch.arange(len(data_samples))])
        self.results = self.results or [self.create_accumulator() for _ in measures]
        for accumulator, rows in zip(self.results, measures, strict=True):
            accumulator.add_rows(rows)

    def evaluate(self, size: int) -> dict[str, float]:
        """Return the scores. Unlike mmengine's method, it gathers without files in the current directory."""
        gathered = all_gather_object([accumulator.get_rows() for accumulator in self.results])
        self.results = []
        # A process has no measurements if there are fewer images than processes.
        by_rank = [measures for measures in gathered if measures]
        return self.compute_metrics(by_rank[0] if len(by_rank) == 1 else [*map(torch.cat, zip(*by_rank, strict=True))])

    def compute_metrics(self, results: list[Tensor]) -> dict[str, float]:
        """Reduce the rows of each accumulator, in the order of `process`, to named scores."""
        scores = {}
        for member_index, measures in enumerate(results, -1):
            for name, score in zip(self.names, self.reduce(measures), strict=True):
                scores[name if member_index < 0 else f"{name}/member{member_index}"] = float(score)
        return scores


class MeanMetric(Metric):
    """A metric whose scores are the means of its measurements over the images."""

    def reduce(self, measures: Tensor) -> list[float]:
        return measures.mean(0).reshape(-1).tolist()


class DistributionMetric(Metric):
    """Compares the set of outputs with the set of real target images, whose features it computes once.

    Attributes:
        real: The features of the real images, which `prepare` sets.
        min_image_count: The number of images that it needs in each set.
    """

    real: Tensor
    min_image_count = 2
    needs_source = False
    needs_real = scores_inputs = True

    @cached_property
    def real_count(self) -> int:
        """The number of real images. Unless `prepare` assigns it, it is the number of rows of `real`."""
        return len(self.real)

    @abstractmethod
    def features(self, images: Tensor) -> Tensor:
        """Return the features (N, ...) of uint8 (N, C, H, W) `images`."""

    def get_features(self, images: Tensor) -> Tensor:
        """Return the result of `features`. An override may take it from a cache."""
        return self.features(images)

    @torch.no_grad()
    def prepare(self, dataset: Any) -> None:
        accumulator, self.real_count = self.create_accumulator(), 0
        images = map(convert_to_uint8, dataset.targets())
        for batch in group_into_batches(images, lambda image: image.shape, get_batch_size, lambda image: image.nbytes):
            accumulator.add_rows(self.get_features(torch.stack(batch)).cpu())
            self.real_count += len(batch)
        if min(len(dataset), self.real_count) < self.min_image_count:
            raise UserError(
                f"{type(self).__name__} needs at least {self.min_image_count} test images in each domain, "
                f"not {len(dataset)} and {self.real_count}."
            )
        self.real = accumulator.get_rows()

    def measure(self, output: Tensor, batch: dict[str, Any]) -> Tensor:
        return self.get_features(output)


def get_batch_size(image: Tensor) -> int:
    """Return how many images of the size of `image` (C, H, W) a metric takes at once."""
    factor = 1 if get_default_device().type == "cpu" else _GPU_BATCH_FACTOR
    return min(factor * _MAX_BATCH_PIXELS // image[0].numel(), factor * _MAX_BATCH_IMAGES)


def count_real_images(metrics: Iterable[Metric]) -> int | None:
    """Return the number of real images that the first `DistributionMetric` in `metrics` uses, or None."""
    return next((metric.real_count for metric in metrics if isinstance(metric, DistributionMetric)), None)
