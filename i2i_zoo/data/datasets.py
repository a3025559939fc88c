"""Training data sets that read image directories."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from i2i_zoo.data.cache import CachedDomain
from i2i_zoo.data.calibration import build_domains
from i2i_zoo.data.crops import CropSampler
from i2i_zoo.data.domains import Domain, MaskDomain, resolve_directory
from i2i_zoo.data.pairing import EntryReader, build_source_readers
from i2i_zoo.data.pipeline import Pipeline
from i2i_zoo.data.side_by_side import open_paired_domain
from i2i_zoo.registry import DATASETS, Cfg
from i2i_zoo.structures.domains import DomainSpec, ValueRanges
from i2i_zoo.structures.pixels import PerDomain
from i2i_zoo.structures.sizes import Size


class DirectoryDataset(Dataset):
    """The base of the training data sets that read a source and a target directory.

    Attributes:
        caches: The caches through which all items are read. The loader gives them their budget.
    """

    source: Domain
    target: Domain
    caches: list[CachedDomain | CropSampler]

    @property
    def domain_specs(self) -> list[DomainSpec]:
        """The specs of the source and the target, whose value ranges checkpoints store."""
        return [self.source.spec, self.target.spec]


def _open_masks(data_root: str, directory: str | None, key: str = "source_mask") -> dict[str, Domain]:
    return {} if directory is None else {key: MaskDomain(resolve_directory(data_root, directory))}


def create_cache(reader: EntryReader, pipeline: Pipeline, crop_size: Size | None) -> CachedDomain | CropSampler:
    """Return the source of items for `reader`: of crops of `crop_size`, or of whole images if that is None."""
    return CachedDomain(reader, pipeline) if crop_size is None else CropSampler(reader, pipeline, crop_size)


def build_pipelines(
    pipeline: Sequence[Cfg], late_pipeline: Sequence[Cfg] | Literal["no_jitter"] | None, image_size: Size, crop: bool
) -> tuple[Pipeline, Pipeline]:
    """Return the pipelines for `UnpairedImages`' parameters of these names. They are one object if they are equal."""
    early = Pipeline(pipeline, image_size, crop)
    if late_pipeline == "no_jitter":
        return early, early.remove_jitter()
    return early, early if late_pipeline is None else Pipeline(late_pipeline, image_size, crop)


@DATASETS.register_module()
class UnpairedImages(DirectoryDataset):
    """Training items of a source image and a random target image. An epoch has the length of the larger domain.

    An item holds `source` and `target`, uint8 or uint16 (C, H, W) tensors, and optionally `truth` and `source_mask`,
    which get the same random transforms as `source`.

    Args:
        image_size: Passed to the transforms. By default the config's `image_size`.
        pipeline: The transforms, in order.
        late_pipeline: Replaces `pipeline` from `late_from` on. "no_jitter" is `pipeline` with its Resize reduced to
            the size of its RandomCrop, if it is at most 1.25 times that size. None keeps `pipeline`.
        late_from: The fraction of the run after which `late_pipeline` applies.
        data_root: The base of the directories below, unless they are absolute.
        source: The directory of the source images.
        target: The directory of the target images.
        channels: The channel count, or a pair for the source and the target. By default the model's.
        white_level: The 16-bit value that is white, or a pair. None detects each domain's from its images.
        truth: A directory with the true translation of each source image under the same name, read like the target.
            If only some have one, each item instead holds a random pair, as `paired_source` and `paired_truth`.
        source_mask: A directory with a label mask for each source image under the same name. The item's entry is a
            uint8 (1, H, W) tensor of the stored labels.
        target_mask: Likewise for each target image.
        value_range: The file values that map to [-1, 1], or a pair. None detects each domain's, unless it has pictures.
        crop: Draw crops of `image_size` at the images' own scale, instead of the pipeline's resizes and crops. An epoch
            then has as many items as there is room for crops.
    """

    # The completed fraction of the run. The loader sets it before it reads each item.
    progress: float = 0.0

    def __init__(
        self,
        image_size: Size,
        pipeline: Sequence[Cfg],
        late_pipeline: Sequence[Cfg] | Literal["no_jitter"] | None = None,
        late_from: float = 0.5,
        data_root: str = ".",
        source: str = "trainA",
        target: str = "trainB",
        channels: PerDomain = 3,
        white_level: PerDomain | None = None,
        truth: str | None = None,
        source_mask: str | None = None,
        target_mask: str | None = None,
        value_range: ValueRanges = None,
        crop: bool = False,
    ) -> None:
        self.source, self.target = build_domains(data_root, (source, target), channels, white_level, value_range)
        self.pipeline, self.late_pipeline = build_pipelines(pipeline, late_pipeline, image_size, crop)
        self.late_from = late_from
        truth_domain = None if truth is None else Domain(resolve_directory(data_root, truth), self.target.spec)
        readers = build_source_readers(self.source, truth_domain, _open_masks(data_root, source_mask))
        readers.insert(1, EntryReader("target", self.target, _open_masks(data_root, target_mask, "target_mask")))
        self._reader_count = len(readers)
        # The source, the target and any pairs for `pipeline`, followed by those for `late_pipeline` if it differs.
        pipelines = dict.fromkeys([self.pipeline, self.late_pipeline])
        self.caches = [
            create_cache(reader, each, image_size if crop else None) for each in pipelines for reader in readers
        ]

    def __len__(self) -> int:
        return max(map(len, self.caches[:2]))

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        count = self._reader_count
        source, target, *pairs = self.caches[-count:] if self.progress >= self.late_from else self.caches[:count]
        target_index = np.random.randint(len(target))
        item = source.load_item(index) | target.load_item(target_index)
        for cache in pairs:
            item |= cache.load_item(np.random.randint(len(cache)))
        return item


@DATASETS.register_module()
class PairedImages(DirectoryDataset):
    """Training items of a source image and the target image of the same name, with the same random transforms.

    An item holds `source` and `target`, uint8 or uint16 (C, H, W) tensors, and optionally `source_mask`. If `trainA`
    and `trainB` do not exist, they are the left and right halves of the files in `train`, and likewise for any name.

    Args:
        image_size: Passed to the transforms. By default the config's `image_size`.
        pipeline: The transforms, in order.
        data_root: The base of the directories below, unless they are absolute.
        source: The directory of the source images.
        target: The directory of the target images, each of the size of its source image.
        channels: The channel count, or a pair for the source and the target. By default the model's.
        white_level: The 16-bit value that is white, or a pair. None detects each domain's from its images.
        source_mask: A directory with a label mask for each source image under the same name. The item's entry is a
            uint8 (1, H, W) tensor of the stored labels.
        value_range: The file values that map to [-1, 1], or a pair. None detects each domain's, unless it has pictures.
        crop: Draw crops of `image_size` at the images' own scale, instead of the pipeline's resizes and crops. An epoch
            then has as many items as there is room for crops.
    """

    def __init__(
        self,
        image_size: Size,
        pipeline: Sequence[Cfg],
        data_root: str = ".",
        source: str = "trainA",
        target: str = "trainB",
        channels: PerDomain = 3,
        white_level: PerDomain | None = None,
        source_mask: str | None = None,
        value_range: ValueRanges = None,
        crop: bool = False,
    ) -> None:
        self.source, self.target = build_domains(
            data_root, (source, target), channels, white_level, value_range, open_paired_domain
        )
        self.pipeline = Pipeline(pipeline, image_size, crop)
        reader = EntryReader("source", self.source, dict(target=self.target) | _open_masks(data_root, source_mask))
        self.caches = [create_cache(reader, self.pipeline, image_size if crop else None)]

    def __len__(self) -> int:
        return len(self.caches[0])

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return self.caches[0].load_item(index)
