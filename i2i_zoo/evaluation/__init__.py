"""Metrics and reports. Importing this package registers the metrics."""

from i2i_zoo.evaluation.base import DistributionMetric, MeanMetric, Metric
from i2i_zoo.evaluation.content import EdgeCorrelation, PairedError
from i2i_zoo.evaluation.directories import save_statistics, score_directory
from i2i_zoo.evaluation.frechet import BackboneDistance, InceptionDistance
from i2i_zoo.evaluation.overlap import ForegroundOverlap
from i2i_zoo.evaluation.segmentation import DRNScore, SegmentationScore
from i2i_zoo.evaluation.similarity import LPIPS, PSNR, SSIM
from i2i_zoo.evaluation.sliced_wasserstein import SlicedWasserstein
from i2i_zoo.evaluation.structure import StructureDistance

__all__ = [
    "LPIPS",
    "PSNR",
    "SSIM",
    "BackboneDistance",
    "DRNScore",
    "DistributionMetric",
    "EdgeCorrelation",
    "ForegroundOverlap",
    "InceptionDistance",
    "MeanMetric",
    "Metric",
    "PairedError",
    "SegmentationScore",
    "SlicedWasserstein",
    "StructureDistance",
    "save_statistics",
    "score_directory",
]
