"""Writing a translation like the file that it was made from, in the units and the dtype of its domain."""

import io
import itertools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from i2i_zoo.data.arrays import IMAGE_CHANNEL_COUNTS, convert_depth
from i2i_zoo.data.images.checks import MAX_VOLUME_SAMPLES, ImageError, report_read_errors
from i2i_zoo.data.images.formats import NIFTI_SUFFIXES, PICTURE_FORMATS, TIFF_SUFFIXES, get_suffix
from i2i_zoo.data.images.npy import UnlabeledRaster
from i2i_zoo.data.images.pictures import AnimationRaster
from i2i_zoo.data.images.raster import Plane, Raster
from i2i_zoo.data.images.values import create_picture, decode_plane
from i2i_zoo.data.images.writing import write_animation, write_image
from i2i_zoo.data.provenance import encode_provenance
from i2i_zoo.structures.domains import DomainSpec
from i2i_zoo.structures.pixels import ValueRange
from i2i_zoo.utils.files import open_atomic

# The maximum height and width that each format can store.
_MAX_SIDES = dict(WEBP=16383, AVIF=32768, GIF=65535, JPEG=65500)


def check_writable(path: Path, template: Raster, band_count: int, size: tuple[int, int]) -> None:
    """Raise `ImageError` unless `path`'s format can hold `template`'s slices with `band_count` bands and `size`."""
    suffix, own_suffix, cause = get_suffix(path), template.own_suffix, None
    image_format = PICTURE_FORMATS.get(suffix)
    if suffix in NIFTI_SUFFIXES and own_suffix not in NIFTI_SUFFIXES:
        cause = "NIfTI takes its geometry from a NIfTI input"
    elif suffix == ".dcm" and own_suffix != ".dcm":
        cause = "DICOM takes its tags from a DICOM input"
    elif (image_format or suffix == ".dcm") and band_count not in IMAGE_CHANNEL_COUNTS:
        cause = f"that format cannot hold {band_count} bands"
    elif image_format and template.slice_count > 1:
        is_animated = isinstance(template, AnimationRaster) and image_format in ("GIF", "PNG", "WEBP", "AVIF")
        cause = None if is_animated else f"that format cannot hold the {template.slice_count} slices of the input"
    elif image_format in _MAX_SIDES and max(size) > _MAX_SIDES[image_format]:
        cause = f"that format holds at most {_MAX_SIDES[image_format]:,} pixels a side"
    elif suffix == ".npy" and template.slice_count * math.prod(size) * band_count > MAX_VOLUME_SAMPLES:
        cause = f"it would have more than {MAX_VOLUME_SAMPLES:,} values"
    if cause:
        raise ImageError(f"Cannot write '{path}': {cause}. Use .tif.")


def write_translation(
    path: Path, template: Raster, planes: Iterable[Plane], spec: DomainSpec, provenance: str, series_uid: str = ""
) -> None:
    """Write a translation atomically.

    Args:
        path: Its suffix selects the format, which `check_writable` has accepted.
        template: The input, whose axes, geometry and timing are kept.
        planes: The output's pixels for each slice. For TIFF, they may instead be consecutive rows of each slice.
        spec: The output's domain, with a dtype. Formats for display get its value range as black to white.
        provenance: Stored for `read_provenance`, except in BMP and .npy, which have no metadata.
        series_uid: The SeriesInstanceUID of a DICOM output.
    """
    suffix, comment = get_suffix(path), encode_provenance(provenance)
    if suffix in PICTURE_FORMATS:
        keeps_values = suffix == ".png" and template.slice_count == 1
        frames = [create_picture(plane, spec, keeps_values) for plane in planes]
        if isinstance(template, AnimationRaster):
            return write_animation(frames, path, provenance, template.durations, template.loop)
        return write_image(frames[0], path, provenance)
    if suffix in TIFF_SUFFIXES:
        return _write_tiff_translation(path, template, iter(planes), spec, comment)
    if suffix == ".dcm" and spec.band_count == 3:
        slices = (convert_depth(plane.values, np.uint8) for plane in planes)
    else:
        # These formats have no alpha, and mark no-data only by NaN.
        as_float = np.dtype(spec.dtype).kind != "f" and template.has_no_data
        slices = (decode_plane(plane._replace(alpha=None), spec, as_float=as_float) for plane in planes)
    array = _stack_slices(slices, template.slice_shape)
    source: Any = template
    with open_atomic(path) as file:
        if suffix == ".dcm":
            value_range = ValueRange(0, 255) if spec.is_8_bit_picture else spec.value_range
            # A tag of the input that cannot be encoded fails this file alone, while a full disk ends the job.
            with report_read_errors(template.path):
                source.write_translation(array, buffer := io.BytesIO(), comment, series_uid, value_range)
            file.write(buffer.getbuffer())
        elif suffix in NIFTI_SUFFIXES:
            source.write_translation(array, file, comment, is_compressed=suffix == ".nii.gz")
        elif isinstance(template, UnlabeledRaster):
            np.save(file, np.ascontiguousarray(template.restore_axes(array)))
        else:
            np.save(file, array[..., 0] if array.shape[-1] == 1 else array)


def _stack_slices(slices: Iterator[np.ndarray], slice_shape: tuple[int, ...]) -> np.ndarray:
    first = next(slices)
    array = np.empty((*slice_shape, *first.shape), first.dtype)
    for index, values in zip(np.ndindex(slice_shape), itertools.chain([first], slices), strict=True):
        array[index] = values
    return array


def _write_tiff_translation(
    path: Path, template: Raster, planes: Iterator[Plane], spec: DomainSpec, comment: str
) -> None:
    from i2i_zoo.data.images.tiff_metadata import convert_no_data_value
    from i2i_zoo.data.images.tiff_writing import write_tiff

    dtype, first = np.dtype(spec.dtype), next(planes)
    no_data_value = convert_no_data_value(template.no_data_value, dtype)
    if no_data_value is None and dtype.kind != "f" and template.has_no_data:
        no_data_value = np.iinfo(dtype.name).min
    elif no_data_value is None and template.no_data_value is not None:
        no_data_value = math.nan
    # A still picture's `size` comes from its header, which may lack the orientation.
    is_whole = not template.has_regions
    shape = (*template.slice_shape, *(first.values.shape[:2] if is_whole else template.size[::-1]))
    blocks = (decode_plane(plane, spec, no_data_value) for plane in itertools.chain([first], planes))
    with open_atomic(path) as file:
        write_tiff(file, blocks, shape, comment, template, first.alpha is not None, no_data_value)
