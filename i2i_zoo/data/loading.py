"""Loaders whose batches depend only on the seed and the step, not on the number of workers."""

import math
import os
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from mmengine.dataset import DefaultSampler
from mmengine.dist import get_dist_info
from torch.utils.data import DataLoader, Dataset, Sampler, default_collate

from i2i_zoo.data.cache import CachedDomain, allocate_budget, fill_caches
from i2i_zoo.data.crops import POOL_ITEM_COUNT, CropSampler
from i2i_zoo.data.datasets import DirectoryDataset
from i2i_zoo.errors import UserError, check_count
from i2i_zoo.structures.batch import is_mask_key
from i2i_zoo.structures.pixels import denormalize_pixels, normalize_pixels
from i2i_zoo.utils.devices import get_default_device, get_memory_limit
from i2i_zoo.utils.limits import MAX_BATCH_SIZE, MAX_WORKER_COUNT
from i2i_zoo.utils.parallel import count_threads
from i2i_zoo.utils.seeding import Stream, derive_seed, seed_global_generators

_DEFAULT_CACHE_GB, _MAX_DEFAULT_WORKERS = 4, 12


class SampleIndex(NamedTuple):
    """One draw from a data set.

    Attributes:
        item: The index into the data set.
        serial: The number of items that the run draws before this one, over all ranks.
        progress: The completed fraction of the run.
    """

    item: int
    serial: int
    progress: float


class StepSampler(Sampler[list[SampleIndex]]):
    """Yields this rank's batches for the steps from `start` to `stop`, over consecutive shuffled epochs.

    Args:
        size: The length of the data set.
        batch_size: The number of items per step on each rank.
        seed: The run's seed, which determines the order of each epoch.
        replicate_across_ranks: Give every rank the batches of a single-process run.
    """

    def __init__(self, size: int, batch_size: int, seed: int, replicate_across_ranks: bool = False) -> None:
        self.size, self.batch_size, self.seed = size, batch_size, seed
        dist_info: tuple[int, int] = (0, 1) if replicate_across_ranks else get_dist_info()
        self.rank, self.world_size = dist_info
        self.start = self.stop = 0

    def __len__(self) -> int:
        """Return the number of steps in an epoch."""
        return -(-self.size // (self.batch_size * self.world_size))

    def __iter__(self) -> Iterator[list[SampleIndex]]:
        epoch, order = -1, np.arange(0)
        for step in range(self.start, self.stop):
            first, batch = (step * self.world_size + self.rank) * self.batch_size, []
            for serial in range(first, first + self.batch_size):
                if serial // self.size != epoch:
                    epoch = serial // self.size
                    order = np.random.default_rng(derive_seed(self.seed, Stream.ORDER, epoch)).permutation(self.size)
                batch.append(SampleIndex(int(order[serial % self.size]), serial, step / self.stop))
            yield batch


class SeededItems(Dataset):
    """Wraps `dataset` and seeds the global generators from `seed` for each item, so augmentation is reproducible."""

    def __init__(self, dataset: Any, seed: int) -> None:
        self.dataset, self.seed = dataset, seed

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: SampleIndex) -> Any:
        seed_global_generators(self.seed, Stream.ITEM, index.serial)
        self.dataset.progress = index.progress
        for sampler in _get_caches(self.dataset, CropSampler):
            sampler.serial = index.serial
        return self.dataset[index.item]


def collate_items(items: Sequence[Mapping[str, Any]]) -> Any:
    """Stack every entry of `items` into a batch. An entry that mixes uint8 and uint16 images becomes uint16."""
    images = [item[key] for item in items for key in ("source", "target") if key in item]
    if len(shapes := {tuple(image.shape[1:]) for image in images}) > 1:
        raise UserError(
            f"Images of sizes {sorted(shapes)} cannot share a batch. Add Resize or RandomCrop to the pipeline."
        )
    if dtypes := {str(image.dtype).removeprefix("torch.") for image in images} - {"uint8", "uint16"}:
        raise UserError(f"A data set must give uint8 or uint16 images, not {min(dtypes)}: i2i_zoo scales them itself.")
    for item in items:
        _check_entries(item, items[0])
    uint16_keys = {key for item in items for key in item if getattr(item[key], "dtype", None) == torch.uint16}
    return default_collate(
        [
            {**item, **{key: denormalize_pixels(normalize_pixels(item[key]), torch.uint16) for key in uint16_keys}}
            for item in items
        ]
    )


def _check_entries(item: Mapping[str, Any], first_item: Mapping[str, Any]) -> None:
    if item.keys() != first_item.keys():
        raise UserError(f"All items must have the same keys, but one has {[*first_item]} and another {[*item]}.")
    for key in filter(is_mask_key, item):
        mask, expected_shape = torch.as_tensor(item[key]), (1, *item["source"].shape[1:])
        if mask.dtype != torch.uint8 or mask.shape != expected_shape:
            raise UserError(
                f"{key} must be a uint8 tensor of shape {expected_shape}, not {mask.dtype} of {tuple(mask.shape)}."
            )


def _ignore_stop_signals(worker_id: int) -> None:
    """Terminals and schedulers signal every process of a job. A killed worker would abort the final step."""
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)


@contextmanager
def iterate_batches(loader: DataLoader) -> Iterator[Iterator[Any]]:
    """Yield an iterator over `loader`, and shut its workers down on exit: they ignore the SIGTERM that Python sends."""
    batches: Any = iter(loader)
    try:
        yield batches
    finally:
        if loader.num_workers:
            batches._shutdown_workers()


def build_loader(
    dataset: Any,
    batch_size: int = 1,
    num_workers: int | None = None,
    cache_gb: float | None = None,
    *,
    seed: int | None = None,
    replicate_across_ranks: bool = False,
) -> DataLoader:
    """Return a training loader or, without a `seed`, a loader that yields every item once, in order.

    Args:
        dataset: A map-style data set whose items are dicts.
        batch_size: The number of items per batch on each rank.
        num_workers: None sizes a training loader's worker pool by the core count, or uses none if images are cached.
        cache_gb: The memory for decoded training images. None is 4 GB, or at most a quarter of the memory per process.
        seed: The run's seed.
        replicate_across_ranks: Give every rank the same batches.
    """
    check_count("batch_size", batch_size, maximum=MAX_BATCH_SIZE)
    options: dict[str, Any] = dict(collate_fn=collate_items, pin_memory=get_default_device().type == "cuda")
    options["worker_init_fn"] = _ignore_stop_signals
    if num_workers is not None:
        check_count("num_workers", num_workers, minimum=0, maximum=MAX_WORKER_COUNT)
    if seed is None:
        sampler = DefaultSampler(dataset, shuffle=False, seed=0)
        return DataLoader(dataset, batch_size, sampler=sampler, num_workers=num_workers or 0, **options)
    process_count = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if cache_gb is None:
        cache_gb = min(_DEFAULT_CACHE_GB, (get_memory_limit() or math.inf) / 4e9 / process_count)
    elif type(cache_gb) not in (int, float) or not 0 <= cache_gb < math.inf:
        raise UserError(f"cache_gb must be a number of at least 0, not {cache_gb!r}.")
    caches, samplers = _get_caches(dataset, CachedDomain), _get_caches(dataset, CropSampler)
    is_cached = bool(caches) and allocate_budget(caches, round(cache_gb * 1e9))
    if num_workers is None:
        # Receiving a batch from a worker takes longer than cropping and flipping cached images.
        is_cheap = is_cached and all(cache.pipeline.suffix_only_slices for cache in caches)
        if samplers:
            is_cheap = all(each.pipeline.suffix_only_slices and not each.reads_regions for each in samplers)
            # Each worker would decode every pool again.
            is_cheap |= any(each.is_rotating for each in samplers)
        num_workers = 0 if is_cheap else min(max(count_threads() // process_count - 1, 2), _MAX_DEFAULT_WORKERS)
    batch_sampler = StepSampler(len(dataset), batch_size, seed, replicate_across_ranks)
    return DataLoader(SeededItems(dataset, seed), batch_sampler=batch_sampler, num_workers=num_workers, **options)


def preload_images(loader: Any, is_cancelled: Callable[[], Any]) -> None:
    """Fill the cache of a training `loader` in parallel, unless the run will read under a quarter of the images."""
    sampler = loader.batch_sampler
    dataset, item_count = loader.dataset.dataset, (sampler.stop - sampler.start) * sampler.batch_size
    if 4 * item_count >= sampler.size:
        fill_caches(_get_caches(dataset, CachedDomain), is_cancelled)
    for each in _get_caches(dataset, CropSampler) if 4 * item_count >= min(sampler.size, POOL_ITEM_COUNT) else ():
        each.serial = sampler.start * sampler.batch_size * sampler.world_size
        each.preload_pool(is_cancelled)


def _get_caches[Cache](dataset: Any, cls: type[Cache]) -> list[Cache]:
    return [each for each in dataset.caches if isinstance(each, cls)] if isinstance(dataset, DirectoryDataset) else []
