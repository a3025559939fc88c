"""The images of one directory. Each slice of a stack is an image. Unreadable files are reported and skipped."""

import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from i2i_zoo.data.file_discovery import find_images, get_output_names
from i2i_zoo.data.images import ImageError, Plane, Raster, get_suffix, is_supported, open_raster
from i2i_zoo.data.images.checks import report_read_errors
from i2i_zoo.data.images.formats import STILL_SUFFIXES
from i2i_zoo.data.images.masks import convert_to_labels
from i2i_zoo.data.images.values import encode_plane
from i2i_zoo.errors import UserError
from i2i_zoo.structures.domains import DomainSpec
from i2i_zoo.structures.sizes import Region


class Part(NamedTuple):
    """Where an image is stored: in `region` of the slice `slice_index` of the file `path`, or in all of that slice."""

    path: Path
    slice_index: int = 0
    region: Region | None = None


class Domain:
    """The images in and below one directory.

    Args:
        directory: Searched recursively. It must contain at least one image in a supported format.
        spec: The channel count and the value range with which the images are read.

    Attributes:
        paths: The sorted paths of the images. A slice of `a.nii` has a path such as `a/slice_0007.png`, which does
            not exist.
        parts: The location of each image whose path is not that of its file.
        unreadable: The paths that `try_read` has failed to read.
    """

    is_mask = False

    def __init__(self, directory: Path, spec: DomainSpec = DomainSpec("A")) -> None:
        self.directory, self.spec = directory, spec
        paths = find_images(directory)
        self.paths = [path for path in paths if is_supported(path)]
        if unsupported := [path for path in paths if not is_supported(path)]:
            suffixes = ", ".join(sorted({path.suffix.lower() for path in unsupported}))
            message = f"{len(unsupported)} files such as '{unsupported[0]}' are in unsupported formats ({suffixes})."
            if not self.paths:
                raise UserError(f"{message} Save them as TIFF, PNG or JPEG.")
            warnings.warn(f"{message} They are left out.", stacklevel=1)
        self.parts: dict[Path, Part] = {}
        self.unreadable: set[Path] = set()
        self._last_error = ""
        self._split_stacks()

    def _split_stacks(self) -> None:
        counts = {}
        for index, path in enumerate(self.paths):
            # The error is reported when the image is read.
            with suppress(ImageError):
                if get_suffix(path) not in STILL_SUFFIXES and (count := self.open_raster(index).slice_count) > 1:
                    counts[path] = count
        if not counts:
            return
        files, self.paths = self.paths, []
        for path, name in zip(files, get_output_names(files, self.directory), strict=True):
            stem = self.directory / name.with_suffix("")
            slices = {stem / f"slice_{index:04}.png": Part(path, index) for index in range(counts.get(path, 0))}
            self.parts |= slices
            self.paths += slices or [path]

    def __len__(self) -> int:
        return len(self.paths)

    def get_part(self, index: int) -> Part:
        """Return the location of image `index`."""
        return self.parts.get(self.paths[index]) or Part(self.paths[index])

    def list_files(self) -> list[Path]:
        """Return the path of each file that holds any of the images."""
        return list(dict.fromkeys(self.get_part(index).path for index in range(len(self))))

    def open_raster(self, index: int) -> Raster:
        """Return the file of image `index`, or raise `ImageError`."""
        return open_raster(self.get_part(index).path, self.spec.channels, self.is_mask)

    def get_size(self, index: int) -> tuple[int, int]:
        """Return the width and the height of image `index`, from its header."""
        return self.open_raster(index).size

    def count_pixels(self, index: int) -> int:
        """Return the product of `get_size`."""
        return math.prod(self.get_size(index))

    def read_plane(self, index: int, region: Region | None = None) -> Plane:
        """Return the stored values of `region` of image `index`, or of all of it, or raise `ImageError`."""
        part = self.get_part(index)
        return self.open_raster(index).read_plane(part.slice_index, region or part.region)

    def convert_plane(self, index: int, plane: Plane) -> np.ndarray:
        """Return `plane`, which is of image `index`, as (H, W, `spec.channels`) pixels, or raise `ImageError`."""
        with report_read_errors(self.paths[index]):
            return convert_to_labels(plane.values) if self.is_mask else encode_plane(plane, self.spec)

    def read_pixels(self, index: int, region: Region | None = None) -> np.ndarray:
        """Return `convert_plane` of `read_plane`. An image without any valid pixel is an `ImageError`."""
        plane = self.read_plane(index, region)
        if plane.valid_fraction == 0:
            raise ImageError(f"Every pixel of '{self.paths[index]}' is no-data.")
        return self.convert_plane(index, plane)

    def list_shuffled_indices(self) -> list[int]:
        """Return all indices in a random order that is the same in every run, so that any prefix is a sample."""
        # A stride could coincide with a pattern in the file names.
        return np.random.RandomState(0).permutation(len(self)).tolist()

    def subsample_paths(self, count: int) -> int:
        """Keep at most `count` paths, the same in every run, and return the number that were dropped."""
        total = len(self)
        self.paths = [self.paths[index] for index in sorted(self.list_shuffled_indices()[:count])]
        return total - len(self)

    def try_read[Item](self, index: int, read_fn: Callable[[int], Item]) -> Item | None:
        """Return `read_fn(index)`, or None if it raises `ImageError`. The first failure of each file is a warning."""
        if self.paths[index] not in self.unreadable:
            try:
                return read_fn(index)
            except ImageError as error:
                self.unreadable.add(self.paths[index])
                self._last_error = str(error)
                warnings.warn(f"{error} It is left out.", stacklevel=1)
        return None

    def read_first_valid[Item](self, index: int, read_fn: Callable[[int], Item]) -> Item:
        """Return `read_fn` of the first readable image from `index` on, so that a corrupt file does not end a run."""
        for offset in range(len(self)):
            if (item := self.try_read((index + offset) % len(self), read_fn)) is not None:
                return item
        raise self.create_unreadable_error()

    def create_unreadable_error(self) -> UserError:
        """Return the error for a domain in which no image can be read."""
        return UserError(f"None of the images in '{self.directory}' can be read. {self._last_error}".rstrip())


class MaskDomain(Domain):
    """The label masks in and below `directory`. They are read as uint8 (H, W, 1) arrays, with their stored values."""

    is_mask = True

    def __init__(self, directory: Path) -> None:
        super().__init__(directory, DomainSpec("mask", channels=1))


def resolve_directory(data_root: str | Path, directory: str) -> Path:
    """Return `directory`, relative to `data_root` unless it is absolute or starts with `~`."""
    return Path(data_root, Path(directory).expanduser())
