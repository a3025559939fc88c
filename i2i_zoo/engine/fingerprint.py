"""Fingerprints that identify a set of files by their contents, wherever they are stored.

A fingerprint is a bottom-k sketch: the checksums of the files that come first in a pseudo-random order. Adding or
removing a file changes at most one checksum, so the overlap of two sketches estimates the overlap of the two sets.
"""

import heapq
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

from i2i_zoo.data.domains import Domain
from i2i_zoo.data.multi_domain import HeldOutDomains, MultiDomainImages

_SKETCH_SIZE = 128
_BLOCK_BYTES = 2**16
# Two sets match if this fraction of the larger sketch is shared, or if few checksums differ and half are shared.
_MIN_OVERLAP, _MAX_CHANGED_FILES = 0.75, 3


class Fingerprint(TypedDict):
    """The number of files in a set, and the sorted checksums of a sample of them."""

    file_count: int
    checksums: list[int]


def compute_fingerprint(paths: Sequence[Path]) -> Fingerprint:
    """Fingerprint `paths`, reading one block from each of at most `_SKETCH_SIZE` files. Unreadable ones are skipped."""
    entries = []
    for path in paths:
        with suppress(OSError):
            size = path.stat().st_size
            # The order follows the size, which survives renaming. Names only break ties, as among uncompressed images.
            entries.append((zlib.crc32(size.to_bytes(8)), zlib.crc32(bytes(Path(path.name))), size, path))
    checksums = set()
    for size_checksum, _, size, path in heapq.nsmallest(_SKETCH_SIZE, entries):
        with suppress(OSError), path.open("rb") as file:
            # Headers and image borders are often identical across files.
            file.seek(max(size - _BLOCK_BYTES, 0) // 2)
            checksums.add(zlib.crc32(file.read(_BLOCK_BYTES), size_checksum))
    return Fingerprint(file_count=len(paths), checksums=sorted(checksums))


def describe_mismatch(previous: Fingerprint, current: Fingerprint) -> str | None:
    """Describe how two sets of files differ, or return None if they differ by a few files at most."""
    shared_count = len({*previous["checksums"]} & {*current["checksums"]})
    total = max(len(previous["checksums"]), len(current["checksums"]))
    if shared_count >= _MIN_OVERLAP * total or total - shared_count <= min(_MAX_CHANGED_FILES, shared_count):
        return None
    return (
        f"{previous['file_count']:,} files before, {current['file_count']:,} now, "
        f"about {shared_count / total:.0%} in common"
    )


def get_domains(dataset: Any) -> dict[str, Domain]:
    """Return the domains that `dataset` reads: `source` and `target`, or `domain NAME`. A custom one may have none."""
    if isinstance(dataset, MultiDomainImages | HeldOutDomains):
        return {f"domain {name}": domain for name, domain in dataset.domains.items()}
    candidates = {role: getattr(dataset, role, None) for role in ("source", "target")}
    return {role: domain for role, domain in candidates.items() if isinstance(domain, Domain)}
