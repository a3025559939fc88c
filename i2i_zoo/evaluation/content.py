"""Metrics that compare each output with one other image: its input, or its true translation."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from i2i_zoo.evaluation.base import MeanMetric
from i2i_zoo.registry import METRICS
from i2i_zoo.structures.pixels import convert_channels


@METRICS.register_module()
class EdgeCorrelation(MeanMetric):
    """`edge_correlation`: how well outputs preserve the structure of their inputs, from 0 (unrelated) to 1.

    The Pearson correlation of |dx| + |dy| between the two grayscale images, averaged over images. A constant image
    scores 0.
    """

    names = ("edge_correlation",)
    greater_is_better = True

    def measure(self, output: Tensor, batch: dict[str, Any]) -> Tensor:
        return F.cosine_similarity(_compute_centered_edges(output.cpu()), _compute_centered_edges(batch["source"]))


def _compute_centered_edges(images: Tensor) -> Tensor:
    gray = images.double().mean(1)
    edges = (gray.diff(dim=2)[:, :-1].abs() + gray.diff(dim=1)[:, :, :-1].abs()).flatten(1)
    return edges - edges.mean(1, keepdim=True)


@METRICS.register_module()
class PairedError(MeanMetric):
    """`mae` and `mae_input`: the mean absolute error of outputs and of inputs against `truth`, from 0 to 255.

    Args:
        include_input: Whether to report `mae_input`.
    """

    names: tuple[str, ...] = ("mae", "mae_input")
    needs_truth = True
    scores_inputs = True

    def __init__(self, include_input: bool = True) -> None:
        super().__init__()
        self.names, self.needs_source = self.names if include_input else self.names[:1], include_input

    def measure(self, output: Tensor, batch: dict[str, Any]) -> Tensor:
        compared = [output, batch["source"]] if self.needs_source else [output]
        return torch.stack([compute_mean_difference(each, batch["truth"]) for each in compared], dim=1)


def compute_mean_difference(images: Tensor, references: Tensor) -> Tensor:
    """Return the mean absolute differences (N,) between uint8 (N, C, H, W) `images` and `references`, from 0 to 255.

    If the channel counts differ, the images with fewer channels are converted with `convert_channels`.
    """
    channels = max(images.shape[1], references.shape[1])
    images, references = (convert_channels(each.cpu().double(), channels) for each in (images, references))
    return (images - references).abs().mean((1, 2, 3))
