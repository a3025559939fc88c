"""An in-memory cache of decoded and resized training images, within a byte budget."""

import threading
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

from torch import Tensor
from torch.utils.data import get_worker_info
from tqdm import tqdm

from i2i_zoo.data.pairing import EntryReader
from i2i_zoo.data.pipeline import Entries, Pipeline
from i2i_zoo.utils.parallel import map_in_threads

_SAMPLE_COUNT = 8
_budget_lock = threading.Lock()


class CachedDomain:
    """Passes the entries of `reader` through `pipeline`, and caches the result of its deterministic prefix.

    Attributes:
        entries: The cached (H, W, C) arrays, by image index and item key.
        budget: The number of bytes that may still be stored.
    """

    def __init__(self, reader: EntryReader, pipeline: Pipeline) -> None:
        self.reader, self.domain, self.pipeline = reader, reader.domain, pipeline
        self.entries: dict[int, Entries] = {}
        self.budget = 0

    def __len__(self) -> int:
        return len(self.domain)

    def load_item(self, index: int) -> dict[str, Tensor]:
        """Return the (C, H, W) tensors of image `index`, or of the next readable one, by item key."""
        return self.pipeline.apply_suffix(self.domain.read_first_valid(index, self.read_entries))

    def read_entries(self, index: int) -> Entries:
        """Return the entries of image `index` after the pipeline's prefix, and cache them if the budget allows."""
        if (entries := self.entries.get(index)) is not None:
            return entries
        entries = self.pipeline.apply_prefix(self.reader.read_entries(index))
        byte_count = _count_bytes(entries)
        with _budget_lock:
            # A worker process shares what was stored before it forked, and would duplicate anything more.
            if byte_count > self.budget or get_worker_info() is not None:
                return entries
            self.budget -= byte_count
        # Planar memory layout, so that a crop becomes a (C, H, W) tensor without a transposing copy.
        self.entries[index] = {key: each.transpose(2, 0, 1).copy().transpose(1, 2, 0) for key, each in entries.items()}
        return self.entries[index]

    def estimate_bytes(self) -> int:
        """Estimate the bytes needed to cache the whole domain, from a sample."""
        indices = range(0, len(self.domain), -(-len(self.domain) // _SAMPLE_COUNT))
        sizes = [_count_bytes(self.domain.read_first_valid(index, self.read_entries)) for index in indices]
        return len(self.domain) * sum(sizes) // len(sizes)


def _count_bytes(entries: Entries) -> int:
    return sum(array.nbytes for array in entries.values())


def allocate_budget(caches: Sequence[CachedDomain], budget: int) -> bool:
    """Divide `budget` bytes among `caches` if all their images fit in it, and return whether they do."""
    if not budget or sum(sizes := [cache.estimate_bytes() for cache in caches]) > budget:
        return False
    for cache, size in zip(caches, sizes, strict=True):
        cache.budget = budget * size // sum(sizes)
    return True


def fill_caches(caches: Sequence[CachedDomain], is_cancelled: Callable[[], Any]) -> None:
    """Decode the images of each cache that has a budget, on all cores, until `is_cancelled` returns a true value."""
    tasks = [(cache, index) for cache in caches if cache.budget for index in range(len(cache.domain))]

    def store_entries(task: tuple[CachedDomain, int]) -> None:
        cache, index = task
        cache.domain.try_read(index, cache.read_entries)

    with closing(map_in_threads(store_entries, tasks, lambda _: 0)) as results:
        for _ in tqdm(results, "decode", len(tasks), leave=False, unit="image", disable=None, delay=1):
            if is_cancelled():
                return
