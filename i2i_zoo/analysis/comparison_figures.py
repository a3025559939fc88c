"""The figures that compare runs: their validation curves, and their translations of the same inputs."""

import re
import warnings
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import torch
from matplotlib import rc_context
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from i2i_zoo.analysis.runs import Run
from i2i_zoo.checkpoint.format import open_checkpoint
from i2i_zoo.checkpoint.restoring import restore_generators
from i2i_zoo.data.arrays import composite_on_white, resize_image
from i2i_zoo.data.domains import Domain
from i2i_zoo.data.file_discovery import find_images
from i2i_zoo.data.images import Plane
from i2i_zoo.errors import UserError
from i2i_zoo.evaluation.reports import select_evenly_spaced
from i2i_zoo.inference import Translator
from i2i_zoo.structures.domains import DomainSpec

_LINE_STYLES, _COLOR_COUNT = ("-", "--", ":"), 10
# The number of curves that can be told apart.
MAX_GROUP_COUNT = len(_LINE_STYLES) * _COLOR_COUNT


def draw_curves(groups: Sequence[Sequence[Run]], score_names: Sequence[str]) -> np.ndarray:
    """Return an (H, W, 3) figure with a panel for each of `score_names` against the step, KID first.

    Each of `groups` is a line at the mean of its runs, in a band of one standard deviation.
    """
    score_names = sorted(score_names, key=lambda name: not (name == "kid" or name.startswith("kernel_")))
    labels = [_get_legend_label(group) for group in groups]
    # In inches. The legend is beside the panels, and has a line for each group.
    size = 7.5 + min(0.09 * max(map(len, labels)), 12), max(3 * len(score_names), 0.5 + 0.22 * len(groups))
    with rc_context({"text.parse_math": False}):
        figure = Figure(size, layout="constrained")
        for axes, name in zip(figure.subplots(len(score_names), squeeze=False)[:, 0], score_names, strict=True):
            lines = []
            for index, group in enumerate(groups):
                steps, values = _collect_curves(group, name)
                mean, color = values.mean(0), f"C{index % _COLOR_COUNT}"
                lines += axes.plot(steps, mean, marker=".", color=color, linestyle=_LINE_STYLES[index // _COLOR_COUNT])
                if len(group) > 1:
                    std = values.std(0, ddof=1)
                    axes.fill_between(steps, mean - std, mean + std, color=color, alpha=0.15, linewidth=0)
            axes.set(xlabel="step", title=name)
            axes.grid(alpha=0.3)
        figure.legend(lines, labels, loc="outside right upper")
        (canvas := FigureCanvasAgg(figure)).draw()
        return np.asarray(canvas.buffer_rgba())[..., :3]


def _get_legend_label(group: Sequence[Run]) -> str:
    if len(group) == 1:
        return group[0].label
    return f"{re.sub(r'[-_,]?seed[-_=]?[0-9]+', '', group[0].label)} ({len(group)} seeds)".lstrip()


def _collect_curves(group: Sequence[Run], name: str) -> tuple[list[int], np.ndarray]:
    """Return the steps at which every run of `group` has the score `name`, and its values as (runs, steps)."""
    steps = [
        step for step in sorted(group[0].validations) if all(name in run.validations.get(step, ()) for run in group)
    ]
    return steps, np.array([[run.validations[step][name] for step in steps] for run in group], dtype=float)


def create_grid_rows(runs: Sequence[Run], directory: Path, image_count: int) -> Mapping[str, list[torch.Tensor]]:
    """Return the (3, H, W) thumbnails of the inputs and of their translations by each of `runs`, by label.

    Args:
        runs: One latest checkpoint is in memory at a time. A run that cannot translate is left out with a warning.
        directory: The input images.
        image_count: The number of evenly spaced images to translate.
    """
    # A directory without images is one error here. Below, it would be a warning for each run.
    find_images(directory)

    @cache
    def read_planes(channels: int) -> list[Plane]:
        domain = Domain(directory, DomainSpec("A", channels))
        return [
            domain.read_first_valid(index, domain.read_plane)
            for index in select_evenly_spaced(image_count, len(domain))
        ]

    rows: dict[str, list[torch.Tensor]] = {}
    for run in runs:
        try:
            checkpoint = open_checkpoint(run.directory)[1]
            translator = Translator.from_model(restore_generators(checkpoint), checkpoint["meta"], fast=False)
            del checkpoint
            previews = [translator.create_previews(plane) for plane in read_planes(translator.specs[0].channels)]
        except UserError as error:
            warnings.warn(f"The grid omits {run.label}. {error}", stacklevel=1)
            continue
        rows = rows or {"(input)": [_create_thumbnail(before) for before, _ in previews]}
        rows[run.label] = [_create_thumbnail(after) for _, after in previews]
    return rows


def _create_thumbnail(image: Image.Image) -> torch.Tensor:
    pixels = composite_on_white(np.atleast_3d(image))
    scale = min(256 / max(pixels.shape[:2]), 1)
    height, width = (max(round(side * scale), 1) for side in pixels.shape[:2])
    return torch.tensor(resize_image(pixels, width, height)).permute(2, 0, 1)
