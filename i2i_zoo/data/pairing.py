"""Matching the images of several directories by name."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from i2i_zoo.data.domains import Domain
from i2i_zoo.data.file_discovery import get_output_names
from i2i_zoo.data.images import Plane
from i2i_zoo.errors import UserError
from i2i_zoo.structures.pairs import PAIRED_PREFIX
from i2i_zoo.structures.sizes import Region, format_size

# pix2pix's convention for the two files of a pair, as in `1_A.jpg` and `1_B.jpg`.
_OPPOSITE_SUFFIXES = {"_A": "_B", "_B": "_A"}
# A part of an image that is quick to read from a file of any size.
_PROBE_REGION = Region(0, 0, 1024, 1024)


class PairedImageIndex:
    """Looks up the images of `domain` by their `get_output_names`, which ignore the file format.

    If `domain` lacks a name such as `1_A.png`, the image `1_B.png` matches it, and vice versa.
    """

    def __init__(self, domain: Domain) -> None:
        self.domain = domain
        self.indices = {name: index for index, name in enumerate(get_output_names(domain.paths, domain.directory))}

    def get_index(self, name: Path) -> int | None:
        """Return the index of the image `name` in `domain`, or None."""
        if name not in self.indices and (suffix := _OPPOSITE_SUFFIXES.get(name.stem[-2:])):
            name = name.with_stem(name.stem[:-2] + suffix)
        return self.indices.get(name)

    def find_index(self, name: Path) -> int:
        """Return the index of the image `name` in `domain`, or raise `UserError`."""
        if (index := self.get_index(name)) is None:
            raise UserError(f"'{self.domain.directory}' has no image of the same name as '{name}', in any format.")
        return index

    def read_pixels(self, name: Path) -> np.ndarray:
        """Return the image `name` as (H, W, C) pixels."""
        return self.domain.read_pixels(self.find_index(name))


class EntryReader:
    """Reads each image of a domain together with the images and masks of the same name in other directories.

    Args:
        key: The item key of the images of `domain`.
        domain: The images that are indexed.
        paired: The other domains, by item key.
        names: The name by which each image of `domain` is matched. None is its `get_output_names`.
    """

    def __init__(
        self, key: str, domain: Domain, paired: Mapping[str, Domain] = {}, names: Sequence[Path] | None = None
    ) -> None:
        self.key, self.domain = key, domain
        self.paired = {paired_key: PairedImageIndex(other) for paired_key, other in paired.items()}
        self.names = names or (get_output_names(domain.paths, domain.directory) if paired else [])
        # Report a missing counterpart, or counterparts of the wrong size or format, before training starts.
        for image_index in self.paired.values():
            for name in self.names:
                image_index.find_index(name)
        if paired:
            domain.read_first_valid(0, lambda index: self.convert_planes(index, self.read_planes(index, _PROBE_REGION)))

    def read_entries(self, index: int) -> dict[str, np.ndarray]:
        """Return image `index` and its counterparts by item key, as (H, W, C) arrays of one height and width."""
        entries = {key: domain.read_pixels(each) for key, (domain, each) in self._locate_images(index).items()}
        self._check_sizes(index, {key: pixels.shape[1::-1] for key, pixels in entries.items()})
        return entries

    def read_planes(self, index: int, region: Region | None) -> dict[str, Plane]:
        """Like `read_entries`, but return the stored values of `region`."""
        images = self._locate_images(index)
        if self.paired:
            self._check_sizes(index, {key: domain.get_size(each) for key, (domain, each) in images.items()})
        return {key: domain.read_plane(each, region) for key, (domain, each) in images.items()}

    def convert_planes(self, index: int, planes: Mapping[str, Plane]) -> dict[str, np.ndarray]:
        """Return the pixels of `planes`, which come from `read_planes` of image `index`."""
        return {
            key: domain.convert_plane(each, planes[key]) for key, (domain, each) in self._locate_images(index).items()
        }

    def _locate_images(self, index: int) -> dict[str, tuple[Domain, int]]:
        paired = {key: (each.domain, each.find_index(self.names[index])) for key, each in self.paired.items()}
        return {self.key: (self.domain, index), **paired}

    def _check_sizes(self, index: int, sizes: Mapping[str, tuple[int, ...]]) -> None:
        for key, image_index in self.paired.items():
            if sizes[key] != sizes[self.key]:
                raise UserError(
                    f"'{self.domain.paths[index]}' ({format_size(sizes[self.key])}) differs in size from its {key} in "
                    f"'{image_index.domain.directory}' ({format_size(sizes[key])})."
                )


def build_source_readers(source: Domain, truth: Domain | None, masks: Mapping[str, Domain]) -> list[EntryReader]:
    """Return the reader of `source` and its counterparts, followed by a reader of the pairs if `truth` is partial.

    If `truth` has an image for only some of `source`, the first reader omits it. The second reads that subset, under
    the keys `paired_source`, `paired_truth` and `paired_source_mask`, so that every item can include a pair.
    """
    if truth is None:
        return [EntryReader("source", source, masks)]
    names, truth_index = get_output_names(source.paths, source.directory), PairedImageIndex(truth)
    matches = {index: match for index, name in enumerate(names) if (match := truth_index.get_index(name)) is not None}
    if len(matches) == len(source):
        return [EntryReader("source", source, dict(truth=truth, **masks))]
    if unmatched := set(range(len(truth))) - set(matches.values()):
        raise UserError(
            f"'{source.directory}' has no image of the same name as '{truth.paths[min(unmatched)]}', in any format. "
            f"{len(unmatched)} of the {len(truth)} images in that truth directory have no source image."
        )
    subset = copy.copy(source)
    subset.paths = [source.paths[index] for index in matches]
    paired = {PAIRED_PREFIX + key: domain for key, domain in dict(truth=truth, **masks).items()}
    pair_reader = EntryReader(f"{PAIRED_PREFIX}source", subset, paired, [names[index] for index in matches])
    return [EntryReader("source", source, masks), pair_reader]
