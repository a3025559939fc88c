"""Reading regions of TIFF pages. tifffile parses the file and decodes each strip or tile."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from i2i_zoo.data.images.checks import ImageError, check_pixel_count
from i2i_zoo.structures.sizes import Region


class PageReader:
    """Reads the pages of one shape in a file. It opens the file for each call, so threads may share it.

    Args:
        path: The file.
        series: tifffile's series, whose file is still open. Their pages are concatenated.

    Attributes:
        keyframe: The page whose tags describe all.
        page_count: The number of pages, including those that a truncated series stores behind the first.
        has_square_segments: Whether a region costs about its own area, and not that of whole rows.
    """

    def __init__(self, path: Path, series: Sequence[Any]) -> None:
        self.path, self.keyframe = path, series[0].keyframe
        page, file = self.keyframe, series[0].parent
        if page.dtype is None or page.dtype.kind not in "biuf":
            raise ImageError(f"its samples must be real numbers, not {page.dtype}.")
        self.page_count = sum(each.size for each in series) // max(page.size, 1)
        self._offset = series[0].dataoffset if len(series) == 1 else None
        self._dtype = page.dtype.newbyteorder(file.byteorder)
        self.has_square_segments = page.is_tiled or self._offset is not None
        if self._offset is not None:
            if self._offset + self.page_count * page.nbytes > file.filehandle.size:
                raise ImageError("it is truncated.")
            return
        self._segment_shape = (page.tiledepth, page.tilelength, page.tilewidth)
        if not page.is_tiled:
            self._segment_shape = (1, min(page.rowsperstrip, page.imagelength), page.imagewidth)
        depth, height, width = self._segment_shape
        check_pixel_count(width, depth * height, page.shaped[4], "Save it with tiles, or with smaller strips.")
        self._grid_shape = (page.shaped[0], *map(_divide_up, page.shaped[1:4], self._segment_shape))
        self._pages = [_get_segment_table(each) for one_series in series for each in one_series.pages]
        is_complete = all(
            len(table) >= math.prod(self._grid_shape) and table.sum(1).max() <= file.filehandle.size
            for table, _, _ in self._pages
        )
        if not is_complete or len(self._pages) < self.page_count:
            raise ImageError("it is truncated.")

    def read_samples(self, page_index: int, depth_index: int, region: Region, fill_value: Any = 0) -> np.ndarray:
        """Return (h, w, samples) of a page. Segments that a sparse file omits are filled with `fill_value`."""
        plane_count, _, page_height, page_width, interleaved_count = self.keyframe.shaped
        top, left = region.top, region.left
        bottom, right = min(top + region.height, page_height), min(left + region.width, page_width)
        samples = np.empty((bottom - top, right - left, plane_count, interleaved_count), self.keyframe.dtype)
        if self._offset is not None:
            # Mapped for each call, since the pages of a lasting map would add up in the process's resident memory.
            pages = np.memmap(self.path, self._dtype, "r", self._offset, (self.page_count, *self.keyframe.shaped))
            samples[:] = np.moveaxis(pages[page_index, :, depth_index, top:bottom, left:right], 0, 2)
            return samples.reshape(*samples.shape[:2], -1)
        (depth, height, width), (table, decode_fn, options) = self._segment_shape, self._pages[page_index]
        rows, columns = range(top // height, _divide_up(bottom, height)), range(left // width, _divide_up(right, width))
        with self.path.open("rb", buffering=0) as file:
            for plane, row, column in itertools.product(range(plane_count), rows, columns):
                index = int(np.ravel_multi_index((plane, depth_index // depth, row, column), self._grid_shape))
                y, x = row * height, column * width
                target = samples[max(y - top, 0) : y + height - top, max(x - left, 0) : x + width - left, plane]
                offset, byte_count = table[index].tolist()
                if not (offset and byte_count):
                    target[:] = fill_value
                    continue
                file.seek(offset)
                segment = decode_fn(file.read(byte_count), index, **options)[0][depth_index % depth]
                target[:] = segment[max(top - y, 0) : bottom - y, max(left - x, 0) : right - x]
        return samples.reshape(*samples.shape[:2], -1)


def _get_segment_table(page: Any) -> tuple[np.ndarray, Any, dict[str, Any]]:
    """Return the offset and the length of each segment of `page`, their decoding function, and its options."""
    if page is None:
        raise ImageError("some of its pages are missing.")
    table = np.array([*zip(page.dataoffsets, page.databytecounts, strict=False)], np.int64).reshape(-1, 2)
    return table, page.keyframe.decode, dict(jpegtables=page.jpegtables, jpegheader=page.keyframe.jpegheader)


def _divide_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
