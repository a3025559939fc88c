"""Crops at the images' own scale: random ones for training, and a fixed grid for scoring.

Each image is divided into cells of the crop's size. Cells that are blank or have no-data are avoided.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from i2i_zoo.data.domains import Domain, Part
from i2i_zoo.data.images import Plane
from i2i_zoo.data.pairing import EntryReader
from i2i_zoo.data.pipeline import Pipeline
from i2i_zoo.structures.foreground import is_blank
from i2i_zoo.structures.sizes import Region, Size, get_sides
from i2i_zoo.utils.parallel import map_in_threads

# The decoded bytes that a sampler holds, and the items that it draws from them before it decodes other files. They do
# not depend on the machine, so that a seed gives the same crops everywhere.
POOL_BYTES, POOL_ITEM_COUNT = 2**30, 2048
# A larger image is read by regions if its format allows, and is then always in the pool.
_MAX_DECODED_BYTES = 2**27
# `score_crop` of a crop that is not blank and has at most 2% of no-data.
_MIN_USABLE_SCORE = 1.98
_MAX_ATTEMPTS = 64
# The sampler shuffles the indices of an epoch in memory.
_MAX_EPOCH_LENGTH = 2**22
# The cells that are examined for each one that a grid keeps.
_CANDIDATES_PER_CELL = 4


def count_cells(image_size: Sequence[int], crop_size: Size) -> tuple[int, int]:
    """Return the number of columns and of rows of cells in an image whose width and height are `image_size`."""
    column_count, row_count = (
        max(side // crop, 1) for side, crop in zip(image_size, get_sides(crop_size), strict=True)
    )
    return column_count, row_count


def locate_cell(image_size: Sequence[int], crop_size: Size, cell: int, jitter: Sequence[float] | None = None) -> Region:
    """Return the region of `cell`, which counts in row-major order.

    The cells span the image evenly. With `jitter`, two numbers in [0, 1), they instead divide all possible offsets.
    """
    counts, (width, height) = count_cells(image_size, crop_size), get_sides(crop_size)
    row, column = divmod(cell, counts[0])
    offsets = []
    for axis, (position, side) in enumerate([(column, width), (row, height)]):
        max_offset, count = max(image_size[axis] - side, 0), counts[axis]
        if jitter is not None:
            offsets.append(min(int((position + jitter[axis]) / count * (max_offset + 1)), max_offset))
        else:
            offsets.append(min(position, count - 1) * max_offset // (count - 1) if count > 1 else max_offset // 2)
    return Region(offsets[1], offsets[0], height, width)


def score_crop(domain: Domain, index: int, plane: Plane) -> float:
    """Return the valid fraction of `plane`, a crop of image `index`, plus 1 if it has any and is not blank."""
    valid_fraction = plane.valid_fraction
    return valid_fraction and valid_fraction + (not is_blank(domain.convert_plane(index, plane)))


class CropSampler:
    """Draws random crops from all images of `reader`, in proportion to their areas, and passes them through `pipeline`.

    Files that must be decoded whole form a pool of `POOL_BYTES`. If they do not all fit, the pool changes every
    `POOL_ITEM_COUNT` items, so that each decode serves many crops.

    Attributes:
        serial: The number of items that the run draws before the next one. The loader sets it.
        is_rotating: Whether the pool changes.
        reads_regions: Whether any image is read from its file for each crop.
    """

    serial = 0

    def __init__(self, reader: EntryReader, pipeline: Pipeline, crop_size: Size) -> None:
        self.reader, self.domain, self.pipeline, self.crop_size = reader, reader.domain, pipeline, crop_size
        self._cell_counts, self._byte_counts = np.zeros((2, len(self.domain)), np.int64)
        self._indices_by_file: dict[Path, list[int]] = {}
        for index in range(len(self.domain)):
            if counts := self.domain.try_read(index, self._count_cells_and_bytes):
                self._cell_counts[index], self._byte_counts[index] = counts
                self._indices_by_file.setdefault(self.domain.get_part(index).path, []).append(index)
        if not self._indices_by_file:
            raise self.domain.create_unreadable_error()
        self.is_rotating = bool(self._byte_counts.sum() > POOL_BYTES)
        self.reads_regions = bool(self._cell_counts[self._byte_counts == 0].any())
        self._length = min(int(self._cell_counts.sum()), _MAX_EPOCH_LENGTH)
        self._planes: dict[int, dict[str, Plane]] = {}
        self._scores: dict[tuple[int, int], float] = {}
        self._pool_number, self._pool, self._cell_offsets = -1, list[int](), np.zeros(1, np.int64)
        self._is_preloading = False

    def __len__(self) -> int:
        """Return the number of cells, which is the length of an epoch."""
        return self._length

    def load_item(self, index: int) -> dict[str, Tensor]:
        """Return the (C, H, W) tensors of a random crop by item key, whatever `index` is."""
        self._select_pool()
        for _ in range(_MAX_ATTEMPTS):
            image_index, cell, score = self._draw_cell()
            if score and (entries := self.domain.try_read(image_index, partial(self._read_crop, cell=cell))):
                return self.pipeline.apply_suffix(entries)
        raise self.domain.create_unreadable_error()

    def preload_pool(self, is_cancelled: Callable[[], Any] = bool) -> None:
        """Decode the files of the pool on all cores until `is_cancelled` returns true, and likewise later pools."""
        self._select_pool()
        self._is_preloading = True
        files = dict.fromkeys(self.domain.get_part(index).path for index in self._pool if self._byte_counts[index])
        with closing(map_in_threads(self._decode_file, files, lambda _: 0)) as results:
            any(is_cancelled() for _ in results)

    def _count_cells_and_bytes(self, index: int) -> tuple[int, int]:
        """Return the cells of image `index`, and the bytes that it takes in the pool, or 0 if it is read by regions."""
        raster = self.domain.open_raster(index)
        byte_count = self.domain.count_pixels(index) * self.domain.spec.channels * raster.dtype.itemsize
        file_bytes = byte_count * raster.slice_count
        is_by_regions = raster.has_regions and file_bytes > (
            _MAX_DECODED_BYTES if raster.has_square_segments else POOL_BYTES
        )
        return math.prod(count_cells(self.domain.get_size(index), self.crop_size)), 0 if is_by_regions else byte_count

    def _select_pool(self) -> None:
        if (number := self.serial // POOL_ITEM_COUNT * self.is_rotating) == self._pool_number:
            return
        groups, pool, total = list(self._indices_by_file.values()), list[int](), 0
        for position in np.random.default_rng(number).permutation(len(groups)):
            byte_count = int(self._byte_counts[groups[position]].sum())
            if not (total and byte_count) or total + byte_count <= POOL_BYTES:
                pool += groups[position]
                total += byte_count
        self._pool_number, self._pool = number, sorted(pool)
        self._cell_offsets = np.concatenate([[0], self._cell_counts[self._pool].cumsum()])
        self._planes = {index: self._planes[index] for index in self._pool if index in self._planes}
        if self._is_preloading:
            self.preload_pool()

    def _draw_cell(self) -> tuple[int, int, float]:
        """Return the image, the number and the score of the first usable random cell, or else of the best."""
        best = 0, 0, 0.0
        for position in np.random.randint(self._cell_offsets[-1], size=_MAX_ATTEMPTS).tolist():
            rank = int(self._cell_offsets.searchsorted(position, "right")) - 1
            key = index, cell = self._pool[rank], position - int(self._cell_offsets[rank])
            if key not in self._scores:
                self._scores[key] = self.domain.try_read(index, partial(self._score_cell, cell=cell)) or 0
            if self._scores[key] > best[2]:
                best = index, cell, self._scores[key]
            if best[2] >= _MIN_USABLE_SCORE:
                break
        return best

    def _score_cell(self, index: int, cell: int) -> float:
        return score_crop(self.domain, index, self._read_planes(index, cell, None, is_paired=False)[self.reader.key])

    def _read_crop(self, index: int, cell: int) -> dict[str, np.ndarray]:
        planes = self._read_planes(index, cell, np.random.random(2).tolist())
        # The shift must not add no-data.
        if planes[self.reader.key].valid_fraction < (self._scores[index, cell] % 1 or 1):
            planes = self._read_planes(index, cell, None)
        return self.reader.convert_planes(index, planes)

    def _read_planes(
        self, index: int, cell: int, jitter: Sequence[float] | None, is_paired: bool = True
    ) -> dict[str, Plane]:
        if not self._byte_counts[index]:
            region = locate_cell(self.domain.get_size(index), self.crop_size, cell, jitter)
            if is_paired:
                return self.reader.read_planes(index, region)
            return {self.reader.key: self.domain.read_plane(index, region)}
        if index not in self._planes:
            self._decode_file(self.domain.get_part(index).path)
        planes = self._planes.get(index) or self._read_whole_planes(index)
        region = locate_cell(planes[self.reader.key].values.shape[1::-1], self.crop_size, cell, jitter)
        return {key: plane.crop_region(region) for key, plane in planes.items()}

    def _decode_file(self, path: Path) -> None:
        """Store all slices of `path` together, since a compressed volume is decoded as a whole."""
        for index in self._indices_by_file[path]:
            if index not in self._planes and (planes := self.domain.try_read(index, self._read_whole_planes)):
                self._planes[index] = planes

    def _read_whole_planes(self, index: int) -> dict[str, Plane]:
        # A region is exempt from the limit on whole images.
        has_regions = self.domain.open_raster(index).has_regions
        return self.reader.read_planes(index, Region(0, 0, *self.domain.get_size(index)[::-1]) if has_regions else None)


def split_into_crops(domain: Domain, crop_size: Size, max_count: int) -> int:
    """Replace the images of `domain` with at most `max_count` of their cells, the same in every run.

    The path of a cell is that of its image, followed by a name with its position. Blank cells and those with no-data
    are kept only if there are no others.

    Returns:
        The number of cells that were dropped because of `max_count`.
    """
    sizes = [domain.try_read(index, domain.get_size) for index in range(len(domain))]
    offsets = [0, *itertools.accumulate(math.prod(count_cells(size, crop_size)) if size else 0 for size in sizes)]
    rng = np.random.default_rng(0)
    positions = np.sort(rng.choice(offsets[-1], min(_CANDIDATES_PER_CELL * max_count, offsets[-1]), replace=False))

    def score_position(position: int) -> tuple[float, int, Region]:
        index = int(np.searchsorted(offsets, position, "right")) - 1
        region = locate_cell(sizes[index] or (), crop_size, position - offsets[index])
        return domain.try_read(index, lambda i: score_crop(domain, i, domain.read_plane(i, region))) or 0, index, region

    cells = [cell for cell in map(score_position, positions.tolist()) if cell[0]]
    if not cells:
        raise domain.create_unreadable_error()
    cells = [cell for cell in cells if cell[0] >= _MIN_USABLE_SCORE] or cells
    kept = [cells[index] for index in sorted(rng.permutation(len(cells))[:max_count])]
    parts: dict[Path, Part] = {
        domain.paths[index] / f"y{region.top:06}_x{region.left:06}.png": domain.get_part(index)._replace(region=region)
        for _, index, region in kept
    }
    domain.paths, domain.parts = list(parts), parts
    return offsets[-1] - len(positions) + len(cells) - len(kept)
