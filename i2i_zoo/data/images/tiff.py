"""TIFF, with its variants: stacks, OME, ImageJ, GeoTIFF and slides."""

import logging
import math
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from i2i_zoo.data.arrays import IMAGE_CHANNEL_COUNTS
from i2i_zoo.data.images import checks
from i2i_zoo.data.images.checks import ImageError
from i2i_zoo.data.images.npy import UnlabeledRaster
from i2i_zoo.data.images.raster import Plane, Raster, find_no_data, is_band_last
from i2i_zoo.data.images.samples import apply_orientation
from i2i_zoo.data.images.tiff_color import SampleInterpreter
from i2i_zoo.data.images.tiff_metadata import read_metadata, read_no_data_value
from i2i_zoo.data.images.tiff_pages import PageReader
from i2i_zoo.structures.sizes import Region

# tifffile's codes for an axis of unknown meaning.
_UNLABELED_AXES = "QI"

# Without a handler, tifffile's warnings about nonstandard tags go to stderr.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


class TiffRaster(Raster):
    """The full-resolution pages of a TIFF file.

    Args:
        path, channels: As for `Raster`.
        series: tifffile's series of those pages, whose file is still open.
        is_mask: Return the stored labels, without color management or no-data.

    Attributes:
        slice_axes: tifffile's code for each axis of `slice_shape`.
        has_band_pages: Whether each band is on a page of its own.
        metadata: What a translation inherits.
    """

    def __init__(self, path: Path, channels: int, series: Sequence[Any], is_mask: bool) -> None:
        super().__init__(path, channels)
        self._reader, file = PageReader(path, series), series[0].parent
        page = self._reader.keyframe
        axes, self._page_shape = _find_page_axes(series, self._reader.page_count)
        self._band_axis = _find_band_axis(axes, self._page_shape, channels) if page.samplesperpixel == 1 else None
        self.has_band_pages = self._band_axis is not None
        lengths = [
            each for index, each in enumerate(zip(axes, self._page_shape, strict=True)) if index != self._band_axis
        ]
        lengths += [("Z", page.imagedepth)] * (page.imagedepth > 1)
        self.slice_axes, self.slice_shape = "".join(code for code, _ in lengths), tuple(each for _, each in lengths)
        sample_count = page.samplesperpixel if self._band_axis is None else self._page_shape[self._band_axis]
        self._check_limits(page, sample_count)

        self.metadata = read_metadata(series[0])
        is_measured = bool(self.metadata.geo_tags) and page.dtype.itemsize > 1
        self._interpreter = SampleInterpreter(page, sample_count, channels, is_mask or is_measured)
        is_8_bit = page.dtype.itemsize == 1 or page.photometric == tifffile.PHOTOMETRIC.PALETTE
        self.dtype = np.dtype((np.uint8 if is_8_bit else np.uint16) if self._interpreter.is_converted else page.dtype)
        self.is_picture = self._interpreter.is_converted or self.dtype == np.uint8
        self.no_data_value = None if is_mask else read_no_data_value(page)
        # GDAL stores the validity of pixels in a mask page where compression would change a no-data value.
        masks = [each for each in file.series if each.keyframe.is_mask and each.shape == page.shaped[2:4]]
        self._mask_reader = PageReader(path, masks[:1]) if masks and not self.slice_shape and not is_mask else None
        if self._mask_reader is not None:
            self.has_no_data = True

        self._orientation = page.tags.valueof("Orientation")
        self.has_regions = self._orientation not in range(2, 9)
        self.has_square_segments = self._reader.has_square_segments and self.has_regions
        self.size = (page.imagewidth, page.imagelength)[:: -1 if self._orientation in range(5, 9) else 1]
        if not self.has_regions:
            checks.check_pixel_count(*self.size, sample_count, "Save it without the tag Orientation.")
        is_plain = self.is_picture and self._interpreter.band_count in (*IMAGE_CHANNEL_COUNTS, 4) and not lengths
        is_plain &= not (self.metadata.is_calibrated or masks) and self.no_data_value is None
        self.own_suffix = None if is_plain and math.prod(self.size) <= checks.MAX_PIXELS else self.metadata.suffix

    def decode_plane(self, index: int, region: Region | None) -> Plane:
        if self.has_regions and region is not None:
            return self._decode_region(index, region)
        plane = self._decode_region(index, Region(0, 0, *self._reader.keyframe.shaped[2:4]))
        oriented = (None if each is None else apply_orientation(each, self._orientation) for each in plane)
        return Plane._make(oriented).crop_region(region)

    @cached_property
    def _page_indices(self) -> np.ndarray:
        """A row for each slice, with the index of its page or, with `has_band_pages`, of the page of each band."""
        indices = np.arange(self._reader.page_count).reshape(self._page_shape)
        if self._band_axis is None:
            return indices.reshape(-1, 1)
        return np.moveaxis(indices, self._band_axis, -1).reshape(-1, self._page_shape[self._band_axis])

    def _decode_region(self, index: int, region: Region) -> Plane:
        index, depth_index = divmod(index, self._reader.keyframe.imagedepth)
        fill_value = 0 if self.no_data_value is None else self.no_data_value
        pages = [self._reader.read_samples(each, depth_index, region, fill_value) for each in self._page_indices[index]]
        samples = pages[0] if len(pages) == 1 else np.dstack(pages)
        no_data = find_no_data(samples[..., : self._interpreter.band_count], self.no_data_value)
        if (
            self._mask_reader is not None
            and (masked := self._mask_reader.read_samples(0, 0, region)[..., 0] == 0).any()
        ):
            no_data = masked if no_data is None else masked | no_data
        return Plane(*self._interpreter.split_samples(samples), no_data)

    def _check_limits(self, page: Any, sample_count: int) -> None:
        width, height = page.imagewidth, page.imagelength
        max_width = min(checks.MAX_ROW_SAMPLES // sample_count, checks.MAX_STREAMED_SIDE)
        is_too_large = width > max_width or height > checks.MAX_STREAMED_SIDE
        if not width * height or (is_too_large and width * height * sample_count > checks.MAX_PIXELS):
            raise ImageError(
                f"a TIFF of {sample_count} samples per pixel may have 1x1 to {max_width}x{checks.MAX_STREAMED_SIDE} "
                f"pixels, not {width}x{height}."
            )
        if self.slice_count > checks.MAX_SLICE_COUNT:
            raise ImageError(f"it may have at most {checks.MAX_SLICE_COUNT:,} slices, not {self.slice_count:,}.")


def open_tiff(path: Path, channels: int, is_mask: bool = False) -> Raster | None:
    """Open the TIFF file `path`. With `is_mask`, return None unless it stores one label per pixel as plain gray."""
    with _open_file(path) as file:
        series = _select_series(file)
        page, shape = series[0].keyframe, series[0].shape
        is_gray = page.samplesperpixel == 1 and page.photometric == tifffile.PHOTOMETRIC.MINISBLACK
        # tifffile stores an unlabeled (H, W, C) array as H gray pages of C columns.
        if is_gray and len(series) == 1 and series[0].axes.endswith("QYX") and is_band_last(shape, channels):
            return UnlabeledRaster(path, channels, shape, page.dtype, partial(tifffile.imread, series=0), ".tif")
        return (
            None
            if is_mask and not (is_gray and page.bitspersample >= 8)
            else TiffRaster(path, channels, series, is_mask)
        )


def _open_file(path: Path) -> tifffile.TiffFile:
    """Open only `path`. By default, tifffile would also open every file that its OME metadata names."""
    return tifffile.TiffFile(path, _multifile=False)


def _select_series(file: tifffile.TiffFile) -> list[Any]:
    """Return the series of the image, without thumbnails, overviews, masks, and a slide's label."""
    if not file.pages:
        raise ImageError("it is truncated or has no pages.")
    series = [each for each in file.series if not (each.keyframe.is_reduced or each.keyframe.is_mask)]
    if len(series) < 2 or series[0].is_pyramidal or file.is_svs:
        return series[:1] or [file.series[0]]
    if len({(each.shape, each.dtype, each.keyframe.photometric) for each in series}) > 1 or len(series[0].pages) > 1:
        raise ImageError(
            f"it has {len(series)} series of pages, which are not one stack. Save each as a separate file."
        )
    return series


def _find_page_axes(series: Sequence[Any], page_count: int) -> tuple[str, tuple[int, ...]]:
    """Return the codes and the lengths of the axes that enumerate the pages."""
    axes, shape = series[0].axes, series[0].shape
    for count in range(len(shape) if len(series) == 1 else 0):
        if math.prod(shape[:count]) == page_count:
            return axes[:count], shape[:count]
    return "I", (page_count,)


def _find_band_axis(axes: str, shape: Sequence[int], channels: int) -> int | None:
    if "C" in axes:
        return axes.index("C")
    is_implied = axes and axes[-1] in _UNLABELED_AXES and shape[-1] == channels not in IMAGE_CHANNEL_COUNTS
    return len(axes) - 1 if is_implied else None
