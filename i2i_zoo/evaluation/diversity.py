"""Metrics of the variation among translations of one image. `test` adds them for models with noise or members."""

import itertools
from typing import Any

import torch
from torch import Tensor

from i2i_zoo.evaluation.base import MeanMetric
from i2i_zoo.evaluation.content import compute_mean_difference


class Diversity(MeanMetric):
    """`diversity`: the mean absolute difference between a member's outputs for two noise vectors, in 8-bit levels."""

    names = ("diversity",)
    each_member = False

    def measure(self, output: Tensor, batch: dict[str, Any]) -> Tensor:
        return compute_mean_difference(output, batch["resampled"])


class Disagreement(MeanMetric):
    """`disagreement`: the mean absolute difference between two members' outputs for the same noise, in 8-bit levels."""

    names = ("disagreement",)
    each_member = False

    def measure(self, output: Tensor, batch: dict[str, Any]) -> Tensor:
        pairs = itertools.combinations(batch["members"].unbind(1), 2)
        return torch.stack([compute_mean_difference(a, b) for a, b in pairs]).mean(0)
