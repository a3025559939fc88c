"""Preprocessing an image for a network, and restoring its translation to the original's size."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from i2i_zoo.checkpoint.preprocessing import RESIZE_TRANSFORMS
from i2i_zoo.data.arrays import convert_depth, resize_image
from i2i_zoo.data.images import Plane
from i2i_zoo.data.images.values import encode_plane
from i2i_zoo.data.transforms import Resize
from i2i_zoo.structures.domains import DomainSpec
from i2i_zoo.structures.pixels import WHITE_16
from i2i_zoo.structures.sizes import Size, compute_covering_size, get_sides


class WorkingImage(NamedTuple):
    """A preprocessed image, and the data needed to restore its translation.

    Attributes:
        pixels: HWC, at the working size, with the generator's channels and over the dtype's full range.
        size: The original's width and height.
        alpha, no_data: Those of the original's `Plane`.
        output_spec: The domain of the translation, with its dtype.
    """

    pixels: np.ndarray
    size: tuple[int, int]
    alpha: np.ndarray | None
    no_data: np.ndarray | None
    output_spec: DomainSpec

    def restore_output(self, output: np.ndarray) -> Plane:
        """Return the HWC pixels `output` at the original's size, with its alpha and no-data."""
        return Plane(resize_image(output, *self.size), self.alpha, self.no_data)

    def count_bytes(self) -> int:
        """Return the approximate memory of this image at its working size and its original size."""
        return self.pixels.nbytes + (self.pixels.shape[2] + 1) * math.prod(self.size) * self.pixels.itemsize


def create_working_image(plane: Plane, specs: Sequence[DomainSpec], size: Size | None, resize: str) -> WorkingImage:
    """Preprocess `plane` for the source and the target `specs`. `size` and `resize` are as for `Translator`."""
    white = specs[0].white_level
    if white < WHITE_16 and plane.values.dtype == np.uint16 and plane.no_data is None and plane.values.max() > white:
        warnings.warn(f"Values above {white}, the white of the training images, are read as white.", stacklevel=1)
    (width, height), output_spec = plane.values.shape[1::-1], resolve_output_spec(specs, plane.values.dtype)
    method = RESIZE_TRANSFORMS.get(resize, Resize).resampling
    pixels = resize_image(encode_plane(plane, specs[0]), *compute_working_size(width, height, size, resize), method)
    # The generator's output has the depth of its input.
    if not output_spec.is_8_bit_picture:
        pixels = convert_depth(pixels, np.uint16)
    alpha = None if plane.alpha is None else plane.alpha.copy()
    return WorkingImage(pixels, (width, height), alpha, plane.no_data, output_spec)


def resolve_output_spec(specs: Sequence[DomainSpec], input_dtype: np.dtype) -> DomainSpec:
    """Return the target of `specs` with a dtype. Between two domains of pictures, that follows `input_dtype`."""
    source, target = specs
    if source.has_units or target.has_units:
        return replace(target, dtype=target.dtype or ("float32" if target.has_units else "uint16"))
    return replace(target, dtype=input_dtype.name if input_dtype.kind == "f" or input_dtype == np.uint8 else "uint16")


def compute_working_size(width: int, height: int, size: Size | None, resize: str) -> tuple[int, int]:
    """Return the width and height to which `Translator`'s `size` and `resize` map an image of `width` x `height`."""
    if size is None:
        return width, height
    if resize == "square":
        return get_sides(size)
    scale = math.sqrt(math.prod(get_sides(size))) / math.sqrt(width * height)
    if resize == "short_side":
        # Bound the enlargement of an image with an extreme aspect ratio.
        scale = max(4 * scale, 1)
        if all(each <= scale * side for each, side in zip(get_sides(size), (width, height), strict=True)):
            return compute_covering_size(width, height, size)
    return max(round(width * scale), 1), max(round(height * scale), 1)
