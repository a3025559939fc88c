"""Reading a checkpoint's `meta` without its tensors, in a time that does not depend on their size."""

import io
import pickle
import zipfile
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from typing import Any

from i2i_zoo.checkpoint.format import FORMAT_VERSION, list_numbered_checkpoints, open_checkpoint


class _MetaUnpickler(pickle.Unpickler):
    """Replaces each tensor with None. It resolves no name but `OrderedDict`, so a file can run no code."""

    def find_class(self, module: str, name: str) -> Any:
        return OrderedDict if (module, name) == ("collections", "OrderedDict") else lambda *args: None

    def persistent_load(self, storage_id: Any) -> None:
        return None


def read_meta(path: Path) -> dict[str, Any]:
    """Return `open_checkpoint(path)[1]["meta"]` for a file or a work directory, without verifying the tensors."""
    file_path = ((list_numbered_checkpoints(path) if path.is_dir() else []) or [path])[-1]
    # `open_checkpoint` migrates other formats, skips corrupt files, and reports what it cannot read.
    with suppress(Exception), zipfile.ZipFile(file_path) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        meta = _MetaUnpickler(io.BytesIO(archive.read(name))).load()["meta"]
        if meta["format_version"] == FORMAT_VERSION:
            return meta
    return open_checkpoint(path)[1]["meta"]
