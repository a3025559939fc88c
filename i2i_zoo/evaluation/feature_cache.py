"""A disk cache of the features of real images, which cannot be stale.

An entry's key is a hash of the image's decoded pixels and of the network. No path or modification time is involved.
"""

import hashlib
import sqlite3
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from contextvars import ContextVar
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

# The oldest entries beyond this number are deleted. With Inception's 2,048 features, the file stays under 1 GB.
MAX_ENTRY_COUNT = 100_000
_SCHEMA = "CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, checksum INTEGER, data BLOB)"
active_cache: ContextVar["FeatureCache | None"] = ContextVar("active_cache", default=None)


def get_cache_path() -> Path:
    """Return the cache's file, which is beside torch's downloaded weights, under `TORCH_HOME`."""
    return Path(torch.hub.get_dir(), "i2i_zoo_features.sqlite")


@contextmanager
def use_feature_cache(enabled: bool = True) -> Iterator[None]:
    """If `enabled`, feature networks read and write the cache inside this context."""
    token = active_cache.set(FeatureCache(get_cache_path()) if enabled else None)
    try:
        yield
    finally:
        active_cache.reset(token)


def hash_tensors(tensors: Iterable[Tensor], prefix: bytes = b"") -> bytes:
    """Return the SHA-256 of `prefix` and of the shapes, dtypes and values of `tensors`."""
    digest = hashlib.sha256(prefix)
    for tensor in tensors:
        digest.update(f"{tuple(tensor.shape)}{tensor.dtype}".encode())
        digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.digest()


class FeatureCache:
    """Float32 feature vectors in the SQLite file `path`, which processes may share.

    If the file cannot be used, a warning is issued once, and all features are computed.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.has_failed = path, False

    def get_features(self, images: Tensor, network_digest: bytes, compute_fn: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the features (N, D) of `images` (N, C, H, W) on the CPU, and store those that were not cached.

        Args:
            images: The pixels.
            network_digest: Identifies the function `compute_fn`.
            compute_fn: Returns the features of a batch of images.
        """
        keys = [hash_tensors([image], network_digest) for image in images]
        rows = self._read_rows(keys)
        if missing := [index for index, key in enumerate(keys) if key not in rows]:
            features = compute_fn(images[missing]).float().cpu()
            new_rows = {keys[index]: row.numpy().tobytes() for index, row in zip(missing, features, strict=True)}
            self._write_rows(new_rows)
            rows |= new_rows
        return torch.from_numpy(np.stack([np.frombuffer(rows[key], np.float32) for key in keys]))

    def _read_rows(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        query = f"SELECT key, checksum, data FROM features WHERE key IN ({','.join('?' * len(keys))})"
        found = self._run_transaction(lambda database: database.execute(query, keys))
        return {
            key: data for key, checksum, data in found if type(data) is bytes and zlib.crc32(key + data) == checksum
        }

    def _write_rows(self, rows: Mapping[bytes, bytes]) -> None:
        def insert_rows(database: sqlite3.Connection) -> sqlite3.Cursor:
            values = [(key, zlib.crc32(key + data), data) for key, data in rows.items()]
            database.executemany("INSERT OR REPLACE INTO features VALUES (?, ?, ?)", values)
            query = "DELETE FROM features WHERE rowid <= (SELECT max(rowid) FROM features) - ?"
            return database.execute(query, [MAX_ENTRY_COUNT])

        self._run_transaction(insert_rows)

    def _run_transaction(self, execute_fn: Callable[[sqlite3.Connection], sqlite3.Cursor]) -> list[tuple]:
        if self.has_failed:
            return []
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, timeout=30)) as database, database:
                # An entry that a power failure damages fails its checksum, and is computed again.
                database.execute("PRAGMA synchronous = OFF")
                database.execute(_SCHEMA)
                return execute_fn(database).fetchall()
        except (sqlite3.Error, OSError) as error:
            self.has_failed = True
            warnings.warn(f"The feature cache '{self.path}' is not used ({error}). It is safe to delete.", stacklevel=1)
            return []
