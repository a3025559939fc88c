"""The interface of every format: a file is a sequence of slices, of which any region can be read."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from i2i_zoo.data.arrays import IMAGE_CHANNEL_COUNTS
from i2i_zoo.data.images import checks
from i2i_zoo.data.images.checks import BandCountError, ImageError, check_pixel_count, report_read_errors
from i2i_zoo.structures.sizes import Region

_REGION_ADVICE = "A larger TIFF is read by regions: train with --crop, and translate with --size native to a .tif file."
_SCAN_ROW_COUNT = 512
# An unlabeled last axis up to this length holds bands, if it is shorter than the two before it.
_MAX_IMPLIED_BAND_COUNT = 16


class Plane(NamedTuple):
    """One slice of a file, or a region of it.

    Attributes:
        values: (H, W, C), in any real dtype.
        alpha: uint8 or uint16 (H, W, 1), or None.
        no_data: Boolean (H, W), true where `values` are meaningless. None if there is no such pixel.
    """

    values: np.ndarray
    alpha: np.ndarray | None = None
    no_data: np.ndarray | None = None

    @property
    def valid_fraction(self) -> float:
        """The fraction of the pixels that are not no-data."""
        return 1.0 if self.no_data is None else 1 - int(np.count_nonzero(self.no_data)) / self.no_data.size

    def crop_region(self, region: Region | None) -> "Plane":
        """Return a view of `region`. None is the whole plane."""
        if region is None:
            return self
        alpha, no_data = (None if each is None else each[region.slices] for each in (self.alpha, self.no_data))
        return Plane(self.values[region.slices], alpha, no_data if no_data is not None and no_data.any() else None)


def find_no_data(values: np.ndarray, no_data_value: float | None = None) -> np.ndarray | None:
    """Return `Plane.no_data` for (H, W, C) `values`: true where any band is NaN, infinite or `no_data_value`.

    In 8 bits, all bands must equal `no_data_value`, since valid colors also have bands at 0 or 255.
    """
    mask = ~np.isfinite(values).all(2) if values.dtype.kind == "f" else None
    if no_data_value is not None:
        matches = values == no_data_value
        mask = (matches.all(2) if values.dtype == np.uint8 else matches.any(2)) | (False if mask is None else mask)
    return mask if mask is not None and mask.any() else None


class Raster(ABC):
    """A file whose header has been read. It holds no open handle, so threads and forked processes may share it.

    Args:
        path: The file.
        channels: The band count that the caller needs. For other than 1 or 3, alpha may count as a band.

    Attributes:
        size: The width and the height of a slice.
        dtype: That of the values.
        slice_shape: The lengths of the axes that enumerate the slices, such as time and depth.
        no_data_value: The value that the file declares as no-data, if any.
        has_regions: Whether a region can be read without its whole slice.
        has_square_segments: Whether a region then costs about its own area, and not that of whole rows.
        is_picture: Whether the values are display levels, as opposed to measurements.
        own_suffix: The suffix of the format that a translation needs to keep the file's structure. None if any will do.
        series_id: Identifies the volume that the file belongs to, if a volume is stored as several files.
        position: Orders the files of that volume.
    """

    size: tuple[int, int]
    dtype: np.dtype
    slice_shape: tuple[int, ...] = ()
    no_data_value: float | None = None
    has_regions = has_square_segments = False
    is_picture = False
    own_suffix: str | None = None
    series_id: str | None = None
    position = 0

    def __init__(self, path: Path, channels: int) -> None:
        self.path, self.channels = path, channels

    @property
    def slice_count(self) -> int:
        """The number of slices, pages or frames."""
        return math.prod(self.slice_shape)

    @abstractmethod
    def decode_plane(self, index: int, region: Region | None) -> Plane:
        """Implement `read_plane`. It may raise any exception for a corrupt file."""

    def read_plane(self, index: int = 0, region: Region | None = None) -> Plane:
        """Return `region` of the slice `index`, or all of it. Raises `ImageError` unless its bands suit `channels`."""
        with report_read_errors(self.path):
            if region is None and self.has_regions:
                check_pixel_count(*self.size, self.channels, _REGION_ADVICE)
            plane = self.decode_plane(index, region)
            check_band_count(plane.values.shape[2], self.channels)
            return plane

    def read_single_plane(self) -> Plane:
        """Like `read_plane`, but raise `ImageError` if the file has several slices."""
        with report_read_errors(self.path):
            checks.check_frame_count(self.slice_count, "slices or frames")
        return self.read_plane()

    @cached_property
    def has_no_data(self) -> bool:
        """Whether the file declares a no-data value or has a NaN. For floats, that may take a pass over the file."""
        if self.no_data_value is not None or self.is_picture or self.dtype.kind != "f":
            return self.no_data_value is not None
        return any(plane.no_data is not None for plane in self._iterate_row_blocks())

    def _iterate_row_blocks(self) -> Iterator[Plane]:
        for index in range(self.slice_count):
            for top in range(0, self.size[1], _SCAN_ROW_COUNT):
                yield self.read_plane(index, Region(top, 0, _SCAN_ROW_COUNT, self.size[0]))


class ArrayRaster(Raster):
    """A file that is decoded or memory-mapped as one array. The four latest are kept, for their other slices."""

    def __init__(self, path: Path, channels: int) -> None:
        super().__init__(path, channels)
        self._lock = threading.Lock()

    def set_shape(self, shape: Sequence[int], dtype: Any) -> None:
        """Validate and store the `shape` and the `dtype` of the result of `load_array`."""
        *slice_shape, height, width, band_count = shape
        self.slice_shape, self.size, self.dtype = tuple(slice_shape), (width, height), np.dtype(np.dtype(dtype).name)
        if self.dtype.kind not in "biuf":
            raise ImageError(f"its values must be real numbers, not {np.dtype(dtype)}.")
        check_pixel_count(width, height, band_count)
        if not 0 < math.prod(shape) <= checks.MAX_VOLUME_SAMPLES or self.slice_count > checks.MAX_SLICE_COUNT:
            raise ImageError(
                f"it may have 1 to {checks.MAX_VOLUME_SAMPLES:,} values in at most {checks.MAX_SLICE_COUNT:,} slices, "
                f"not the shape {tuple(shape)}. Split it."
            )
        self.is_picture = self.dtype in (np.uint8, np.bool)

    @abstractmethod
    def load_array(self) -> np.ndarray:
        """Return the whole file as (*slice_shape, H, W, C)."""

    def create_plane(self, samples: np.ndarray) -> Plane:
        """Interpret (H, W, C) `samples`, which are a part of the result of `load_array`."""
        values = (
            samples * np.uint8(255) if samples.dtype == np.bool else np.array(samples, samples.dtype.name, order="C")
        )
        return Plane(values, None, find_no_data(values))

    def decode_plane(self, index: int, region: Region | None) -> Plane:
        if region is None and not self.slice_shape:
            return self.create_plane(self.load_array())
        with self._lock:
            samples = _load_cached_array(self)[np.unravel_index(index, self.slice_shape)]
        return self.create_plane(samples if region is None else samples[region.slices])


@lru_cache(maxsize=4)
def _load_cached_array(raster: ArrayRaster) -> np.ndarray:
    return raster.load_array()


def check_band_count(band_count: int, channels: int) -> None:
    """Raise `BandCountError` unless `band_count` bands can be read as `channels` channels."""
    if band_count != channels and not {band_count, channels} <= {*IMAGE_CHANNEL_COUNTS}:
        raise BandCountError(f"it has {band_count} bands, but --channels is {channels}.")


def is_band_last(shape: Sequence[int], channels: int) -> bool:
    """Return whether the last axis of an array of `shape`, whose axes have no labels, holds bands."""
    return len(shape) > 2 and (
        shape[-1] == channels or shape[-1] <= min(_MAX_IMPLIED_BAND_COUNT, shape[-2] - 1, shape[-3] - 1)
    )


def apply_rescale(stored: np.ndarray, slope: Any, intercept: Any) -> np.ndarray:
    """Return `stored * slope + intercept`: int16 if all three are integers and it fits, and otherwise floats."""
    if np.all(slope == 1) and np.all(intercept == 0):
        return stored
    precision = np.result_type(stored.dtype, np.float32)
    values = stored * np.array(slope, precision) + np.array(intercept, precision)
    is_integer = stored.dtype.kind != "f" and np.all(slope % 1 == 0) and np.all(intercept % 1 == 0)
    return values.astype(np.int16) if is_integer and abs(values).max() < 2**15 else values
