"""Converting between a file's values and the pixels that transforms and networks take, by the spec of its domain."""

import cv2
import numpy as np

from i2i_zoo.data.arrays import IMAGE_CHANNEL_COUNTS, apply_alpha, convert_color, convert_depth
from i2i_zoo.data.images.raster import Plane
from i2i_zoo.data.images.samples import normalize_samples
from i2i_zoo.structures.domains import DomainSpec
from i2i_zoo.structures.pixels import WHITE_16


def is_picture_domain(spec: DomainSpec) -> bool:
    """Return whether `spec` is of gray or RGB pictures, which formats for display hold as they are."""
    return spec.channels in IMAGE_CHANNEL_COUNTS and not spec.has_units


def encode_plane(plane: Plane, spec: DomainSpec) -> np.ndarray:
    """Return `plane` as uint8 or uint16 (H, W, `spec.channels`) pixels, with its no-data pixels filled.

    Raises:
        ImageError: `spec` is of pictures, but floats are outside [0, 1] or integers outside [0, 65535].
    """
    values, alpha = plane.values if plane.no_data is None else fill_no_data(plane.values, plane.no_data), plane.alpha
    if not spec.has_units:
        values = normalize_samples(values, 8 * values.itemsize)
        # The white level also scales alpha, so that opaque pixels stay opaque.
        alpha = None if alpha is None else spec.value_range.convert_to_pixels(alpha)
    elif values.dtype == np.uint8 and spec.dtype in (None, "uint8"):
        values = values.astype(np.uint16)
    return convert_color(apply_alpha(spec.value_range.convert_to_pixels(values), alpha), spec.channels)


def decode_pixels(pixels: np.ndarray, spec: DomainSpec) -> np.ndarray:
    """Invert `encode_plane`: return (H, W, C) `pixels` as values of `spec.dtype`. A picture's floats are in [0, 1]."""
    dtype, pixels = np.dtype(spec.dtype), convert_color(pixels, spec.band_count)
    if spec.is_8_bit_picture:
        return convert_depth(pixels, np.uint8)
    pixels = convert_depth(pixels, np.uint16)
    if dtype.kind == "f" and not spec.has_units:
        return (spec.value_range.convert_to_values(pixels) / np.float32(WHITE_16)).astype(dtype, copy=False)
    return spec.value_range.convert_to_values(pixels, dtype)


def decode_plane(
    plane: Plane, spec: DomainSpec, no_data_value: float | None = None, as_float: bool = False
) -> np.ndarray:
    """Return `decode_pixels` of the pixels `plane`, followed by its alpha.

    Args:
        plane, spec: The output, and its domain.
        no_data_value: Marks the no-data pixels. A valid integer that equals it moves by 1. None is NaN.
        as_float: Convert integers to floats, so that they can hold NaN.
    """
    values = decode_pixels(plane.values, spec)
    if as_float:
        values = values.astype(np.result_type(values.dtype, np.float32), copy=False)
    elif no_data_value is not None and values.dtype.kind != "f":
        neighbor = no_data_value + (-1 if no_data_value == np.iinfo(values.dtype).max else 1)
        values = np.where(values == no_data_value, values.dtype.type(neighbor), values)
    if plane.no_data is not None:
        marker = values.dtype.type(np.nan if no_data_value is None else no_data_value)
        values = np.where(plane.no_data[..., None], marker, values)
    if plane.alpha is None:
        return values
    return np.dstack([values, decode_pixels(plane.alpha, DomainSpec("alpha", 1, dtype=values.dtype.name))])


def create_picture(plane: Plane, spec: DomainSpec, keeps_values: bool) -> np.ndarray:
    """Return the pixels `plane` as gray or RGB, with alpha if it has any or has no-data, which becomes transparent.

    With `keeps_values`, a `spec` of uint8 or uint16 gets its own values. Otherwise its value range is black to white.
    """
    color = decode_pixels(plane.values, spec) if keeps_values and spec.dtype in ("uint8", "uint16") else plane.values
    color, alpha = convert_color(color, spec.band_count), plane.alpha
    if plane.no_data is not None:
        alpha = np.full((*color.shape[:2], 1), 255, np.uint8) if alpha is None else alpha
        alpha = alpha * ~plane.no_data[..., None]
    return color if alpha is None else np.dstack([color, convert_depth(alpha, color.dtype.type)])


def fill_no_data(values: np.ndarray, no_data: np.ndarray) -> np.ndarray:
    """Return (H, W, C) `values` with the pixels in `no_data` (H, W) replaced by a reflection of the valid ones.

    A constant would add edges that a discriminator learns, and would shift the statistics of instance norms.
    """
    if no_data.all():
        return np.zeros_like(values)
    _, labels = cv2.distanceTransformWithLabels(
        no_data.astype(np.uint8), cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL
    )
    # The labels number the valid pixels from 1, in row-major order.
    nearest = np.array(np.divmod(np.flatnonzero(~no_data)[labels[no_data] - 1], no_data.shape[1]))
    reflected = (2 * nearest - np.nonzero(no_data)).clip(0, np.array(no_data.shape)[:, None] - 1)
    filled = values.copy()
    filled[no_data] = values[*np.where(no_data[*reflected], nearest, reflected)]
    return filled
