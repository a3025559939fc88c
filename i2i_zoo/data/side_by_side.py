"""Files that hold both images of a pair side by side, as in pix2pix's data sets."""

from pathlib import Path

from i2i_zoo.data.domains import Domain
from i2i_zoo.data.images import ImageError, Plane
from i2i_zoo.structures.domains import DomainSpec
from i2i_zoo.structures.sizes import Region

_HALF_SUFFIXES = ("A", "B")


class ImageHalves(Domain):
    """One half of each image in and below `directory`.

    Args:
        directory, spec: As for `Domain`.
        half_index: 0 for the left half, and 1 for the right.
    """

    def __init__(self, directory: Path, spec: DomainSpec, half_index: int) -> None:
        super().__init__(directory, spec)
        self.half_index = half_index

    def get_size(self, index: int) -> tuple[int, int]:
        width, height = super().get_size(index)
        if width % 2:
            raise ImageError(f"'{self.paths[index]}' has the odd width {width}, so it is not a side-by-side pair.")
        return width // 2, height

    def read_plane(self, index: int, region: Region | None = None) -> Plane:
        (width, height), part = self.get_size(index), self.get_part(index)
        top, left, crop_height, crop_width = region or part.region or Region(0, 0, height, width)
        shifted = Region(top, left + self.half_index * width, crop_height, min(crop_width, width - left))
        return super().read_plane(index, shifted)


def open_paired_domain(directory: Path, spec: DomainSpec) -> Domain:
    """Return the images of `directory`. If `NAMEA` or `NAMEB` does not exist, return that half of those in `NAME`."""
    name, suffix = directory.name[:-1], directory.name[-1:]
    if name and suffix in _HALF_SUFFIXES and not directory.exists() and (directory.parent / name).is_dir():
        return ImageHalves(directory.parent / name, spec, _HALF_SUFFIXES.index(suffix))
    return Domain(directory, spec)
