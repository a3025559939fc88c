"""The checkpoint format. Opening a checkpoint runs no code from it and imports no module that it names."""

import json
import pickle
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch
import torch

from i2i_zoo import __version__
from i2i_zoo.checkpoint import hub
from i2i_zoo.checkpoint.pretrained import list_pretrained_checkpoints
from i2i_zoo.errors import UserError, create_missing_path_error, is_out_of_memory
from i2i_zoo.utils.files import open_atomic

FORMAT_VERSION = 2
BEST = "best.pth"
SAFETENSORS = ".safetensors"
# Holds `meta` as JSON, in safetensors and ONNX files.
METADATA_KEY = "i2i_zoo"
POINTER = "last_checkpoint"
Checkpoint = dict[str, Any]
# The minimum element count at which equal tensors are stored once.
_MIN_SHARED_SIZE = 2**14
_CORRUPT_FILE_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    safetensors.SafetensorError,
    pickle.UnpicklingError,
    RuntimeError,
    EOFError,
    OSError,
    LookupError,
    TypeError,
    ValueError,
)


class CorruptCheckpointError(UserError):
    """A file is not a complete checkpoint."""


def list_numbered_checkpoints(work_dir: Path) -> list[Path]:
    """Return the `iter_N.pth` files in `work_dir`, in ascending order of N."""
    matches = [re.fullmatch(r"iter_(\d+)\.pth", path.name) for path in work_dir.glob("iter_*.pth")]
    return [work_dir / match[0] for match in sorted(filter(None, matches), key=lambda match: int(match[1]))]


def is_published_name(name: str | Path) -> bool:
    """Return whether `name` is an `hf://` URL, or the name of a pretrained model and of no local path."""
    if not isinstance(name, str):
        return False
    return name.startswith(hub.URL_PREFIX) or (name in list_pretrained_checkpoints() and not Path(name).exists())


def open_checkpoint(path: str | Path, log_fn: Callable[[str], None] = warnings.warn) -> tuple[Path, Checkpoint]:
    """Return the path and the contents of a checkpoint.

    Args:
        path: A file, a pretrained model's name, an `hf://` URL, or a work directory, from which the latest complete
            checkpoint is read.
        log_fn: Receives a message for each corrupt checkpoint that is skipped.
    """
    if is_published_name(path):
        path = list_pretrained_checkpoints().get(str(path)) or hub.download_checkpoint(str(path))
    path = Path(path).expanduser()
    if not path.exists():
        raise create_missing_path_error("checkpoint", path)
    if not path.is_dir():
        return path, read_checkpoint(path)
    candidates = list_numbered_checkpoints(path) or list(path.glob(BEST))
    if not candidates:
        raise UserError(f"The directory '{path}' holds no checkpoint (iter_N.pth or {BEST}).")
    for latest in reversed(candidates[1:]):
        try:
            return latest, read_checkpoint(latest)
        except CorruptCheckpointError:
            log_fn(f"'{latest}' is corrupt, so the checkpoint before it is used.")
    return candidates[0], read_checkpoint(candidates[0])


def rename_corrupt_checkpoint(path: Path) -> None:
    """Rename the corrupt file `path` to `NAME.pth.damaged`, which is not listed as a checkpoint."""
    path.replace(path.with_suffix(".pth.damaged"))


def write_checkpoint(
    path: Path, state_dict: Mapping[str, torch.Tensor], meta: Mapping[str, Any], **training_state: Any
) -> None:
    """Write a checkpoint atomically. Raises `UserError` if a weight is not finite or the write fails.

    Args:
        path: A `.pth` or `.safetensors` file.
        state_dict: The tensors to store, by name.
        meta: Plain data, to which the versions are added.
        training_state: The entries that resuming needs besides the weights. Only a `.pth` file stores them.
    """
    state = {name: value.cpu().contiguous() for name, value in state_dict.items()}
    for name, value in state.items():
        if not value.isfinite().all():
            raise UserError(f"Training diverged: {name} is not finite. Earlier checkpoints are untouched.")
    meta = dict(meta, format_version=FORMAT_VERSION, i2i_zoo_version=__version__)
    try:
        with open_atomic(path, durable=True) as file:
            if path.suffix == SAFETENSORS:
                file.write(safetensors.torch.save(state, {METADATA_KEY: json.dumps(meta)}))
            else:
                torch.save(dict(meta=meta, state_dict=_share_equal_tensors(state), **training_state), file)
    # torch reports a failed write, as on a full disk, as a RuntimeError on top of the OSError.
    except (OSError, RuntimeError) as error:
        cause = getattr(error if isinstance(error, OSError) else error.__context__, "strerror", None) or error
        raise UserError(f"Cannot write '{path}' ({cause}). Earlier checkpoints are untouched.") from None


def _share_equal_tensors(state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return `state` with one tensor for all copies of a large weight, which `torch.save` then stores once.

    A frozen network has a copy in each average, council member and discriminator that uses it.
    """
    originals: dict[Any, torch.Tensor] = {}
    shared = dict(state)
    for name, value in state.items():
        if value.numel() >= _MIN_SHARED_SIZE:
            data = value.flatten().view(torch.uint8)
            original = originals.setdefault((value.shape, value.dtype, zlib.crc32(data.numpy())), value)
            if original is not value and torch.equal(original, value):
                shared[name] = original
    return shared


def read_checkpoint(path: Path) -> Checkpoint:
    """Return the file `path` in the current format. Raises `CorruptCheckpointError` if it cannot be parsed."""
    with path.open("rb") as file:
        try:
            checkpoint = _read_safetensors(path) if path.suffix == SAFETENSORS else _read_pth(file)
            version = int(checkpoint["meta"]["format_version"])
            if version == 1:
                _migrate_format_1(checkpoint["meta"])
        except _CORRUPT_FILE_ERRORS as error:
            if is_out_of_memory(error):
                raise
            raise CorruptCheckpointError(
                f"'{path}' is corrupt, or is not an i2i_zoo checkpoint. For official CUT, CycleGAN or Council-GAN "
                "weights, run `i2i-zoo convert` first."
            ) from None
    if version > FORMAT_VERSION:
        raise UserError(f"'{path}' has format {version}, but this i2i_zoo reads up to {FORMAT_VERSION}. Upgrade it.")
    return checkpoint


def read_input_digest(path: Path) -> str | None:
    """Return the digest of the files from which `export` or `convert` wrote `path`, or None for any other file."""
    try:
        return read_checkpoint(path)["meta"].get("input_digest")
    except UserError:
        return None


def _migrate_format_1(meta: dict[str, Any]) -> None:
    """Format 1 had a size without `short_side` exactly where training resized images to a square."""
    images = meta["images"]
    is_short_side = images.pop("short_side")
    images["resize"] = None if images["size"] is None else "short_side" if is_short_side else "square"
    images["image_size"] = meta.get("config", {}).get("image_size", images["size"])
    # The crop was not recorded. It matters only without a resize, where every shipped config has one.
    images["crop_size"] = images["image_size"] if images["size"] is None else None
    meta["format_version"] = 2


def _read_pth(file: BinaryIO) -> Checkpoint:
    # torch writes a checksum for each tensor, but never verifies it.
    if zipfile.ZipFile(file).testzip():
        raise zipfile.BadZipFile
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=True)


def _read_safetensors(path: Path) -> Checkpoint:
    with safetensors.safe_open(path, "pt") as file:
        return dict(meta=json.loads(file.metadata()[METADATA_KEY]), state_dict=safetensors.torch.load_file(path))
