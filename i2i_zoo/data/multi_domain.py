"""The data sets of three or more domains, each of which is a directory."""

import copy
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal

import numpy as np

from i2i_zoo.data.calibration import calibrate_domains
from i2i_zoo.data.datasets import DirectoryDataset, build_pipelines, create_cache
from i2i_zoo.data.domains import Domain, resolve_directory
from i2i_zoo.data.file_discovery import get_output_names
from i2i_zoo.data.held_out import HeldOutImages
from i2i_zoo.data.pairing import EntryReader
from i2i_zoo.errors import UserError, check_choice
from i2i_zoo.registry import DATASETS, Cfg
from i2i_zoo.structures.domains import ValueRanges, create_domain_specs, derive_domain_names, split_value_ranges
from i2i_zoo.structures.pixels import WHITE_16, PerDomain
from i2i_zoo.structures.sizes import Size


@DATASETS.register_module()
class MultiDomainImages(DirectoryDataset):
    """Training items of two images of any domains, with their domains' indices. An epoch has every image as a source.

    An item holds `source` and `target`, uint8 or uint16 (C, H, W) tensors, and `source_domain` and `target_domain`.
    The target is drawn uniformly from all images.

    Args:
        image_size: Passed to the transforms. By default the config's `image_size`.
        pipeline: The transforms, in order.
        directories: One for each of `domain_names`, in that order unless they have those names.
        domain_names: By default `model.domains`.
        late_pipeline, late_from: As for UnpairedImages.
        data_root: The base of `directories`, unless they are absolute.
        channels: The channel count. By default the model's.
        white_level: The 16-bit value that is white in all domains. None detects it from the images.
        value_range, crop: As for UnpairedImages, with one range for all domains.

    Attributes:
        domains: The images of each domain, by name.
    """

    # The completed fraction of the run. The loader sets it before it reads each item.
    progress: float = 0.0

    def __init__(
        self,
        image_size: Size,
        pipeline: Sequence[Cfg],
        directories: Sequence[str],
        domain_names: Sequence[str],
        late_pipeline: Sequence[Cfg] | Literal["no_jitter"] | None = None,
        late_from: float = 0.5,
        data_root: str = ".",
        channels: PerDomain = 3,
        white_level: PerDomain | None = None,
        value_range: ValueRanges = None,
        crop: bool = False,
    ) -> None:
        self.domains = _build_named_domains(data_root, directories, domain_names, channels, white_level, value_range)
        self.source, self.target, *_ = self.domains.values()
        self.pipeline, self.late_pipeline = build_pipelines(pipeline, late_pipeline, image_size, crop)
        self.late_from = late_from
        # Every domain for `pipeline`, followed by every domain for `late_pipeline` if it differs.
        self.caches = [
            create_cache(EntryReader("image", domain), each, image_size if crop else None)
            for each in dict.fromkeys([self.pipeline, self.late_pipeline])
            for domain in self.domains.values()
        ]
        # The index of each domain's first image, followed by the total.
        self.offsets = [0, *accumulate(map(len, self.caches[: len(self.domains)]))]

    def __len__(self) -> int:
        return self.offsets[-1]

    def __getitem__(self, index: int) -> dict[str, Any]:
        caches = self.caches[-len(self.domains) :] if self.progress >= self.late_from else self.caches
        item: dict[str, Any] = {}
        for key, image_index in dict(source=range(len(self))[index], target=np.random.randint(len(self))).items():
            domain_index = item[f"{key}_domain"] = bisect_right(self.offsets, image_index) - 1
            item[key] = caches[domain_index].load_item(image_index - self.offsets[domain_index])["image"]
        return item


@DATASETS.register_module()
class HeldOutDomains(HeldOutImages):
    """Test items for translation into one of several domains: the images of all the others. `targets` yields its own.

    An item holds `source`, a uint8 or uint16 (C, H, W) tensor, and its `name`, which starts with that of its domain.

    Args:
        image_size: Passed to the transforms. By default the config's `image_size`.
        directories: One for each of `domain_names`, in that order unless they have those names.
        domain_names: By default `model.domains`.
        to: The name of the target domain. None is the second.
        pipeline: The transforms, in order.
        data_root: The base of `directories`, unless they are absolute.
        channels: The channel count. By default the model's.
        white_level: The 16-bit value that is white. By default that of training.
        max_images: Use a fixed sample of this size of the sources, and of the targets. Validation's default is 2,000.
        value_range, crop: As for HeldOutImages.

    Attributes:
        domains: The images of each domain, by name.
        target_name: The name of the domain into which the items are translated.
    """

    def __init__(
        self,
        image_size: Size,
        directories: Sequence[str],
        domain_names: Sequence[str],
        to: str | None = None,
        pipeline: Sequence[Cfg] = (),
        data_root: str = ".",
        channels: PerDomain = 3,
        white_level: PerDomain = WHITE_16,
        max_images: int | None = None,
        value_range: ValueRanges = None,
        crop: bool = False,
    ) -> None:
        self.domains = _build_named_domains(data_root, directories, domain_names, channels, white_level, value_range)
        self.target_name = domain_names[1] if to is None else to
        check_choice("domain", self.target_name, self.domains)
        sources = {name: domain for name, domain in self.domains.items() if name != self.target_name}
        self.names = {
            path: Path(Path(name).name, output_name)
            for name, domain in sources.items()
            for path, output_name in zip(domain.paths, get_output_names(domain.paths, domain.directory), strict=True)
        }
        self.source = copy.copy(next(iter(sources.values())))
        self.source.paths = list(self.names)
        self.source.parts = {path: part for domain in sources.values() for path, part in domain.parts.items()}
        self.target, self.truth = self.domains[self.target_name], None
        self._select_items(pipeline, image_size, max_images, crop)


def _build_named_domains(
    data_root: str,
    directories: Sequence[str],
    names: Sequence[str],
    channels: PerDomain,
    white_level: PerDomain | None,
    value_range: ValueRanges,
) -> dict[str, Domain]:
    """Return the `Domain` of each of `names`, in their order. All have one value range, as one generator reads them."""
    if not isinstance(directories, list | tuple) or not all(isinstance(each, str) for each in directories):
        raise UserError(f"directories must be a list of paths, not {directories!r}.")
    if len(directories) != len(names):
        raise UserError(f"There are {len(directories)} directories for the {len(names)} domains {', '.join(names)}.")
    if len(names) < 3:
        raise UserError("directories is for three or more domains. For two, set the data set's source and target.")
    paths = [resolve_directory(data_root, each) for each in directories]
    paths_by_name = dict(zip(derive_domain_names(paths), paths, strict=True))
    if paths_by_name.keys() == set(names):
        paths = [paths_by_name[name] for name in names]
    for name, path in zip(names, paths, strict=True):
        if path.name != name and path.name in names:
            raise UserError(f"'{path}' is at the index of the domain '{name}'. The order is {', '.join(names)}.")
    spec, other_spec = create_domain_specs(
        channels, WHITE_16 if white_level is None else white_level, ["", ""], value_range
    )
    if spec != other_spec:
        raise UserError("All domains share one channels, one white_level and one value_range, so none may be a pair.")
    domains = {name: Domain(path, replace(spec, name=name)) for name, path in zip(names, paths, strict=True)}
    calibrate_domains([*domains.values()], split_value_ranges(value_range)[0], white_level is not None)
    return domains
