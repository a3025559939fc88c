"""Scores of Cityscapes label maps, and the DRN score of photographs made from them."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from i2i_zoo.checkpoint.format import SAFETENSORS, CorruptCheckpointError, open_checkpoint
from i2i_zoo.checkpoint.restoring import restore_generators
from i2i_zoo.data.domains import Domain, resolve_directory
from i2i_zoo.data.pairing import PairedImageIndex
from i2i_zoo.errors import UserError, create_missing_path_error
from i2i_zoo.evaluation.base import Metric
from i2i_zoo.models import DRNSegmenter
from i2i_zoo.registry import METRICS
from i2i_zoo.structures.cityscapes import IGNORE_INDEX, decode_label_maps, get_classes
from i2i_zoo.structures.pixels import denormalize_pixels, normalize_pixels
from i2i_zoo.utils.devices import get_default_device
from i2i_zoo.utils.pretrained import read_weights

_ADVICE = (
    "The DRN score needs a segmenter. Train one with `i2i-zoo train drn/drn-d-22_cityscapes`, name one with "
    "--cfg-options val_evaluator.drn.weights=FILE, or disable it with val_evaluator.drn=None."
)


def compute_confusion_matrix(truth: Tensor, prediction: Tensor) -> Tensor:
    """Return the (19, 19) pixel counts by true class (rows) and predicted class, from training ids of one shape."""
    is_scored, class_count = truth != IGNORE_INDEX, len(get_classes())
    counts = torch.bincount(truth[is_scored] * class_count + prediction[is_scored], minlength=class_count**2)
    return counts.view(class_count, class_count)


@METRICS.register_module()
class SegmentationScore(Metric):
    """`mAP` (the mean IoU), `pixAcc` and `clsAcc` of output label maps against the true ones, in percent.

    All images share one confusion matrix. A class for which a ratio is undefined is excluded from that mean.
    """

    names = ("mAP", "pixAcc", "clsAcc")
    greater_is_better = True
    needs_truth = True
    needs_source = False

    def measure(self, output: Tensor, batch: dict[str, Any]) -> Tensor:
        truth, predictions = decode_label_maps(batch["truth"]), decode_label_maps(output.cpu())
        if (predictions == IGNORE_INDEX).any():
            raise UserError("SegmentationScore takes label maps. For photographs, use DRNScore.")
        return torch.stack([compute_confusion_matrix(*pair) for pair in zip(truth, predictions, strict=True)])

    def reduce(self, measures: Tensor) -> list[float]:
        matrix = measures.sum(0).double()
        correct, actual, predicted = matrix.diagonal(), matrix.sum(1), matrix.sum(0)
        ratios = correct / (actual + predicted - correct), correct.sum() / actual.sum(), correct / actual
        return [100 * float(ratio.nanmean()) for ratio in ratios]


@METRICS.register_module()
class DRNScore(SegmentationScore):
    """`mAP`, `pixAcc` and `clsAcc` of a segmenter's label maps for the outputs, against the true ones.

    Args:
        weights: A checkpoint of `drn/drn-d-22_cityscapes`, or a DRN-D-22 from its authors' code.
        labels: The directory of label maps. A relative path is a sibling of the held-out source directory.
        size: The height and width to which outputs are resized for the segmenter. None is the label maps' size.
    """

    needs_truth = False

    def __init__(self, weights: str, labels: str = "testLabels", size: tuple[int, int] | None = None) -> None:
        super().__init__()
        self.device, self.label_directory, self.size = get_default_device(), labels, size
        self.segmenter = _open_segmenter(Path(weights).expanduser()).eval().requires_grad_(False).to(self.device)

    def prepare(self, dataset: Any) -> None:
        self.labels = PairedImageIndex(Domain(resolve_directory(dataset.source.directory.parent, self.label_directory)))
        for path in dataset.source.paths:
            self.labels.find_index(dataset.names[path])

    def measure(self, output: Tensor, batch: dict[str, Any]) -> Tensor:
        matrices = []
        for image, name in zip(output.split(1), batch["name"], strict=True):
            truth = decode_label_maps(torch.tensor(self.labels.read_pixels(Path(name))).permute(2, 0, 1)[None])
            x = normalize_pixels(image.to(self.device))
            x = F.interpolate(x, self.size or truth.shape[1:], mode="bicubic", antialias=True).clamp(-1, 1)
            prediction = F.interpolate(self.segmenter.translate(x).image, truth.shape[1:], mode="nearest-exact")
            matrices.append(compute_confusion_matrix(truth, decode_label_maps(denormalize_pixels(prediction).cpu())))
        return torch.stack(matrices)


def _open_segmenter(path: Path) -> DRNSegmenter:
    if not path.exists():
        raise UserError(f"{create_missing_path_error('segmenter', path)}\n{_ADVICE}")
    try:
        checkpoint = open_checkpoint(path)[1]
    except CorruptCheckpointError:
        # A file that is not an i2i_zoo checkpoint may hold the DRN authors' weights.
        if path.is_dir() or path.suffix == SAFETENSORS:
            raise
        if isinstance(weights := read_weights(path), dict) and "meta" in weights:
            raise
        segmenter = DRNSegmenter()
        segmenter.load_official_weights(weights, str(path))
        return segmenter
    generator = restore_generators(checkpoint).generator
    if not isinstance(generator, DRNSegmenter):
        raise UserError(f"'{path}' holds a {type(generator).__name__}.\n{_ADVICE}")
    return generator
