"""Cityscapes, from its official archives or from the directories that CUT's and CycleGAN's script creates."""

import re
import warnings

import numpy as np
from PIL import Image

from i2i_zoo.data.public.orientation import orient_domains
from i2i_zoo.data.public.sources import Files, SourceFile, Sources
from i2i_zoo.errors import UserError
from i2i_zoo.structures.cityscapes import get_classes

_SIZE = 256, 256
# JPEG at the script's quality changes a uniform color by less than this in each channel.
_COLOR_TOLERANCE = 6


def select_files(sources: Sources) -> list[Files]:
    """Return the files of trainA, trainB, testA, testB, trainLabels and testLabels."""
    is_official = any(name.lower().endswith(("_leftimg8bit.png", "_labelids.png")) for name, _ in sources.files)
    if is_official or not any("/traina/" in name.lower() for name, _ in sources.files):
        train, test = _find_official(sources, "train"), _find_official(sources, "val")
    else:
        train, test = _find_prepared(sources, "train"), _find_prepared(sources, "test")
        warnings.warn(
            "The labels are recovered from resized color maps, so the DRN score will ignore object boundaries. "
            "The official archives give exact labels.",
            stacklevel=1,
        )
    for color_maps, photos, labels in (train, test):
        if unpaired := (color_maps.keys() ^ photos.keys()) | (labels.keys() ^ photos.keys()):
            raise UserError(f"The scene {min(unpaired)[:-4]} lacks its photograph, its color map or its label ids.")
    return [*train[:2], *test[:2], train[2], test[2]]


def _find_official(sources: Sources, split: str) -> list[Files]:
    groups = []
    for package, variant in ("gtFine", "_color"), ("leftImg8bit", ""), ("gtFine", "_labelIds"):
        suffix = f"_{package}{variant}.png"
        files = sources.find_files(package, split, "*", f"*{suffix}")
        groups.append({f"{name[: -len(suffix)]}.png": file for name, file in files.items()})
    return groups


def _find_prepared(sources: Sources, split: str) -> list[Files]:
    """The script puts a scene's photograph in `trainA/0_A.jpg` and its color map in `trainB/0_B.jpg`."""
    domains = orient_domains(
        sources.find_files(f"{split}A", "*"), sources.find_files(f"{split}B", "*"), score_color_map
    )
    color_maps, photos = (
        {re.sub(r"(_[AB])?\.\w+$", ".png", name, count=1): file for name, file in files.items()} for files in domains
    )
    return [color_maps, photos, color_maps]


def score_color_map(name: str, file: SourceFile) -> float:
    """Return the fraction of the pixels of `file` that have a class color. This is a `SourceScore`."""
    return float(_match_class_colors(file.open_image()).any(axis=2).mean())


def _match_class_colors(image: Image.Image) -> np.ndarray:
    """Return the (256, 256, 3) class color of each pixel, or black if none is within the tolerance."""
    pixels = np.asarray(image.convert("RGB").resize(_SIZE, Image.Resampling.NEAREST), np.int16)
    matched = np.zeros(pixels.shape, np.uint8)
    for record in get_classes():
        matched[(abs(pixels - np.array(record.color, np.int16)) <= _COLOR_TOLERANCE).all(axis=2)] = record.color
    return matched


def resize_scene(image: Image.Image) -> Image.Image:
    """Return `image` as 256x256 RGB, resized bicubically as in CUT's script."""
    return image.convert("RGB").resize(_SIZE, Image.Resampling.BICUBIC)


def make_label_map(image: Image.Image) -> Image.Image:
    """Convert an `image` of label ids, or a color map, to a 256x256 label map. Unscored classes are black."""
    if image.mode in ("RGB", "RGBA"):
        return Image.fromarray(_match_class_colors(image))
    colors = np.zeros((256, 3), np.uint8)
    for record in get_classes():
        colors[record.id] = record.color
    return Image.fromarray(colors[np.asarray(image.convert("L").resize(_SIZE, Image.Resampling.NEAREST))])
