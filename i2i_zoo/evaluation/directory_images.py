"""The images of a directory as the items of metrics, with their counterparts of the same name."""

import copy
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from i2i_zoo.data.arrays import resize_image
from i2i_zoo.data.domains import Domain
from i2i_zoo.data.file_discovery import get_output_names
from i2i_zoo.data.pairing import PairedImageIndex
from i2i_zoo.errors import UserError, check_count
from i2i_zoo.evaluation.references import Item, count_item_bytes
from i2i_zoo.structures.domains import DomainSpec
from i2i_zoo.utils.limits import MAX_IMAGE_SIZE
from i2i_zoo.utils.parallel import map_in_threads


class MatchedFiles(Domain):
    """The images of one directory whose file names match a pattern, for tools that write all their kinds together.

    Args:
        pattern: A path with one `*` in its last component, such as `images/*_fake_B.png`.
        spec: As for `Domain`.

    Attributes:
        names: The name of each image by its path: the text that `*` matches, with the suffix `.png`.
    """

    def __init__(self, pattern: Path, spec: DomainSpec) -> None:
        super().__init__(pattern.parent, spec)
        regex = re.compile("(.+)".join(map(re.escape, pattern.name.split("*"))), re.DOTALL)
        matches = {path: regex.fullmatch(path.name if pattern.suffix else path.stem) for path in self.paths}
        self.names = {path: Path(f"{m[1]}.png") for path, m in matches.items() if m and path.parent == self.directory}
        if not self.names:
            raise UserError(f"No image matches '{pattern}'. The first one there is '{self.paths[0]}'.")
        self.paths = list(self.names)


def _get_names(domain: Domain) -> dict[Path, Path]:
    if isinstance(domain, MatchedFiles):
        return domain.names
    return dict(zip(domain.paths, get_output_names(domain.paths, domain.directory), strict=True))


class DirectoryImages:
    """Yields an item for each readable image of a domain: `name`, `output` and its counterparts, (C, H, W) tensors.

    It also stands for the data set in `Metric.prepare`.

    Args:
        domain: The images that are scored.
        image_size: Resize each of them to this square, bicubically. None keeps their sizes.
        paired: Domains with an image of the same name for each, by item key. It is resized to the size of `output`.
        real: The images that `targets` yields.

    Attributes:
        source: `domain`, under the name that `HeldOutImages` has for the images that it enumerates.
        names: The name of each image by its path, which ignores the file format.
    """

    def __init__(
        self,
        domain: Domain,
        image_size: int | None,
        paired: Mapping[str, Domain] = {},
        real: "DirectoryImages | None" = None,
    ) -> None:
        if image_size is not None:
            check_count("image_size", image_size, maximum=MAX_IMAGE_SIZE)
        self.source, self.image_size, self.real = domain, image_size, real
        self.names = _get_names(domain)
        self.paired = {key: PairedImageIndex(other) for key, other in paired.items()}
        for key, other in paired.items():
            self.paired[key].indices = {name: index for index, name in enumerate(_get_names(other).values())}
        self.resized_keys: set[str] = set()

    def __len__(self) -> int:
        return len(self.source)

    def __iter__(self) -> Iterator[Item]:
        try_read = partial(self.source.try_read, read_fn=self._read_item)
        with closing(map_in_threads(try_read, range(len(self)), count_item_bytes)) as items:
            label = self.source.directory.name
            yield from filter(None, tqdm(items, label, len(self), leave=False, unit="image", disable=None, delay=1))

    def targets(self) -> Iterator[Tensor]:
        """Yield each readable real image as a uint8 or uint16 (C, H, W) tensor."""
        return (item["output"] for item in self.real or ())

    def check_pairs(self) -> None:
        """Raise `UserError` if an image lacks a counterpart."""
        for image_index in self.paired.values():
            for path in self.source.paths:
                image_index.find_index(self.names[path])

    def select_like(self, other: "DirectoryImages") -> "DirectoryImages":
        """Return the images that have the names of `other` if all exist, and otherwise a fixed sample of as many."""
        subset, names = copy.copy(self), set(other.names.values())
        subset.source = copy.copy(self.source)
        if names <= set(self.names.values()):
            subset.source.paths = [path for path in self.source.paths if self.names[path] in names]
        else:
            subset.source.subsample_paths(len(other))
        return subset

    def _read_item(self, index: int) -> Item:
        name, pixels = self.names[self.source.paths[index]], self.source.read_pixels(index)
        height, width = (self.image_size, self.image_size) if self.image_size else pixels.shape[:2]
        item: Item = dict(name=name.as_posix(), output=_convert_to_tensor(pixels, width, height))
        for key, image_index in self.paired.items():
            pixels = image_index.read_pixels(name)
            if pixels.shape[:2] != (height, width) and not self.image_size and key not in self.resized_keys:
                self.resized_keys.add(key)
                warnings.warn(
                    f"Images of '{image_index.domain.directory}' are resized bicubically to the size of those of "
                    f"'{self.source.directory}', such as '{name}' from {pixels.shape[1]}x{pixels.shape[0]} to "
                    f"{width}x{height}.",
                    stacklevel=1,
                )
            item[key] = _convert_to_tensor(pixels, width, height)
        return item


def _convert_to_tensor(pixels: np.ndarray, width: int, height: int) -> Tensor:
    return torch.from_numpy(resize_image(pixels, width, height).transpose(2, 0, 1).copy())
