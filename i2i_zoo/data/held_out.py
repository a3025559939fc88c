"""The data set that validation and testing read."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from i2i_zoo.data.calibration import build_domains
from i2i_zoo.data.crops import split_into_crops
from i2i_zoo.data.domains import Domain, resolve_directory
from i2i_zoo.data.file_discovery import get_output_names
from i2i_zoo.data.pairing import PairedImageIndex
from i2i_zoo.data.pipeline import Pipeline
from i2i_zoo.data.side_by_side import open_paired_domain
from i2i_zoo.errors import UserError, check_count
from i2i_zoo.registry import DATASETS, Cfg
from i2i_zoo.structures.domains import ValueRanges
from i2i_zoo.structures.pixels import WHITE_16, PerDomain
from i2i_zoo.structures.sizes import Size
from i2i_zoo.utils.parallel import map_in_threads
from i2i_zoo.utils.seeding import restore_random_state

_DEFAULT_CROP_COUNT = 10_000


class NoHeldOutImagesError(UserError):
    """A data set has no test directories. This fails a test, while a training run continues without validation."""


@DATASETS.register_module()
class HeldOutImages(Dataset):
    """Test items: each readable source image, once. `targets` yields the real target images.

    An item holds `source`, a uint8 or uint16 (C, H, W) tensor, its `name` and, if that directory exists, `truth`.

    Args:
        image_size: Passed to the transforms. By default the config's `image_size`.
        pipeline: The transforms, in order.
        data_root: The base of the directories below, unless they are absolute.
        source: The directory of the source images, or None if there are no held-out images.
        target: The directory of the real target images, or None.
        truth: A directory that, if it exists, holds the true translation of each source image under the same name.
        channels: The channel count, or a pair for the source and the target. By default the model's.
        white_level: The 16-bit value that is white, or a pair. By default that of training.
        max_images: Use a fixed sample of this size from each larger directory. Validation's default is 2,000.
        require_target: If False, as in `test`, `target` may be None and `testB` may be absent.
        paired: `target` is also the truth, and both directories are found as in PairedImages.
        value_range: The file values that map to [-1, 1], or a pair. By default those of training.
        crop: The items are the cells of a grid of `image_size` over each image, except blank ones. Without
            `max_images`, there are at most 10,000.

    Attributes:
        is_thread_safe: Whether threads may read items concurrently. Random transforms would draw in arbitrary order.
    """

    def __init__(
        self,
        image_size: Size,
        pipeline: Sequence[Cfg] = (),
        data_root: str = ".",
        source: str | None = "testA",
        target: str | None = "testB",
        truth: str | None = "truth",
        channels: PerDomain = 3,
        white_level: PerDomain = WHITE_16,
        max_images: int | None = None,
        require_target: bool = True,
        paired: bool = False,
        value_range: ValueRanges = None,
        crop: bool = False,
    ) -> None:
        if source is None or (target is None and require_target):
            raise NoHeldOutImagesError("No held-out images are named; --test-source and --test-target name them.")
        open_fn = open_paired_domain if paired else Domain
        if target == "testB" and not (require_target or paired) and not resolve_directory(data_root, target).exists():
            target = None
        # Without a target, the source directory is listed twice, so that `truth` still gets the target's spec.
        directories = source, target or source
        try:
            self.source, target_domain = build_domains(
                data_root, directories, channels, white_level, value_range, open_fn
            )
        except UserError as error:
            # Only the default directories are optional.
            is_absent = not all(resolve_directory(data_root, directory).exists() for directory in directories)
            is_optional = {source, target} == {"testA", "testB"}
            raise (NoHeldOutImagesError if is_optional and is_absent else UserError)(str(error)) from None
        self.target = None if target is None else target_domain
        self.names = dict(
            zip(self.source.paths, get_output_names(self.source.paths, self.source.directory), strict=True)
        )
        self.truth = None
        if paired and target:
            # A copy, since `subsample_paths` may drop the truth of a source image that is kept.
            self.truth = PairedImageIndex(copy.copy(target_domain))
        elif truth is not None and (truth_directory := resolve_directory(data_root, truth)).exists():
            self.truth = PairedImageIndex(Domain(truth_directory, target_domain.spec))
        self._select_items(pipeline, image_size, max_images, crop)

    def _select_items(self, pipeline: Sequence[Cfg], image_size: Size, max_images: int | None, crop: bool) -> None:
        """Build the pipeline, and reduce the paths to at most `max_images`, and then to the readable sources."""
        if max_images is not None:
            check_count("max_images", max_images)
        self.crop_size = image_size if crop else None
        self.omitted_count = sum(self.select_images(each, max_images) for each in (self.source, self.target) if each)
        self.pipeline = Pipeline(pipeline, image_size)
        self.is_thread_safe = self.pipeline.prefix_length == len(self.pipeline.transforms)
        # Read every item now, so that the length is correct and an error is raised before training starts.
        self.source.read_first_valid(0, self._read_item)
        sources = self._read_all(self.source, lambda index: self._read_item(index)["source"])
        self.source.paths = [path for path, image in zip(self.source.paths, sources, strict=True) if image is not None]

    def select_images(self, domain: Domain, max_count: int | None) -> int:
        """Reduce `domain` to at most `max_count` images or crops, and return the number that were dropped."""
        if self.crop_size is not None:
            return split_into_crops(domain, self.crop_size, max_count or _DEFAULT_CROP_COUNT)
        return domain.subsample_paths(max_count or len(domain))

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.source.read_first_valid(range(len(self))[index], self._read_item)

    def _read_item(self, index: int) -> dict[str, Any]:
        path, region = self.source.paths[index], self.source.get_part(index).region
        name = self.names[path if region is None else path.parent]
        item: dict[str, Any] = dict(name=(name if region is None else name.with_suffix("") / path.name).as_posix())
        if self.truth is not None:
            # Not `transform_entries`: the two files may differ in size, provided that the pipeline resizes them alike.
            with nullcontext() if self.is_thread_safe else restore_random_state():
                item["truth"] = self.pipeline(self._read_truth(index, name))
        item["source"] = self.pipeline(self.source.read_pixels(index))
        if self.truth is not None and item["truth"].shape[1:] != item["source"].shape[1:]:
            raise UserError(f"'{path}' differs in size from its translation in '{self.truth.domain.directory}'.")
        return item

    def _read_truth(self, index: int, name: Path) -> np.ndarray:
        assert self.truth is not None
        domain, truth_index, region = self.truth.domain, self.truth.find_index(name), self.source.get_part(index).region
        if region is not None and domain.get_size(truth_index) != self.source.get_size(index):
            raise UserError(f"'{name}' differs in size between '{self.source.directory}' and '{domain.directory}'.")
        return domain.read_pixels(truth_index, region)

    def targets(self) -> Iterator[Tensor]:
        """Yield each readable target image as a uint8 or uint16 (C, H, W) tensor."""
        if (target := self.target) is None:
            return iter(())
        target.read_first_valid(0, target.read_pixels)
        images = self._read_all(target, lambda index: self.pipeline(target.read_pixels(index)))
        return (image for image in images if image is not None)

    def _read_all(self, domain: Domain, read_fn: Callable[[int], Tensor]) -> Iterator[Tensor | None]:
        """Yield `read_fn` of every index in order, with None for an unreadable file."""
        try_read, indices = partial(domain.try_read, read_fn=read_fn), range(len(domain))
        if not self.is_thread_safe:
            return map(try_read, indices)
        return map_in_threads(try_read, indices, lambda image: 0 if image is None else image.nbytes)
