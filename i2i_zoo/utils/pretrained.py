"""Loading pretrained weights: timm's networks, and plain weight files."""

import pickle
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import torch

from i2i_zoo.errors import UserError, create_missing_path_error, format_suggestion, is_out_of_memory
from i2i_zoo.utils.downloads import DownloadError, download_file
from i2i_zoo.utils.legacy_serialization import is_legacy_format, read_legacy_format

# The errors that a corrupt pickle, or an inconsistent tensor in it, can raise.
_CORRUPT_FILE_ERRORS = (
    *(pickle.UnpicklingError, EOFError, OSError, RuntimeError, MemoryError, OverflowError),
    *(AttributeError, LookupError, TypeError, ValueError, struct.error, tarfile.TarError),
)
skip_pretrained_download = ContextVar("skip_pretrained_download", default=False)


@contextmanager
def skip_pretrained_weights(active: bool) -> Iterator[None]:
    """If `active`, components built in this context skip their pretrained weights, which a checkpoint will supply."""
    token = skip_pretrained_download.set(active)
    try:
        yield
    finally:
        skip_pretrained_download.reset(token)


def resolve_timm_name(backbone: str) -> str:
    """Return `backbone` as timm lists it. Other names are rejected: timm would read them as a repository or path."""
    import timm

    name = backbone.removeprefix("timm/")
    if name not in (known := [*timm.list_models(), *timm.list_pretrained()]):
        raise UserError(f"timm has no backbone '{backbone}'. {format_suggestion(name, known)}")
    return name


def resolve_weights_path(weights: str, advice: str) -> Path:
    """Return the path of the file `weights`. If it does not exist, raise a `UserError` that ends with `advice`."""
    if not (path := Path(weights).expanduser()).is_file():
        raise UserError(f"{create_missing_path_error('weights file', path)}\n{advice}")
    return path


def read_weights(path: Path) -> Any:
    """Return the contents of a PyTorch weights file of any version, on the CPU, without running code from it."""
    try:
        return (
            read_legacy_format(path)
            if is_legacy_format(path)
            else torch.load(path, map_location="cpu", weights_only=True)
        )
    except _CORRUPT_FILE_ERRORS as error:
        # A corrupt length field can also exhaust memory. `read_legacy_format` checks lengths before it allocates.
        if is_out_of_memory(error) and (is_legacy_format(path) or _is_intact_zip(path)):
            raise
        raise UserError(f"'{path}' is corrupt, or is not a file of PyTorch weights.") from None


def _is_intact_zip(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, zlib.error, EOFError):
        return False


def fetch_weights(source: str, advice: str) -> Any:
    """Read weights from the path or URL `source`, through torch's hub cache. `advice` is appended to errors."""
    return read_weights(_locate_weights(source, advice))


def _locate_weights(source: str, advice: str) -> Path:
    if "://" not in source:
        return resolve_weights_path(source, advice)
    path = Path(torch.hub.get_dir(), "checkpoints", Path(urlparse(source).path).name)
    # By the hub's convention, a name ends with the start of the file's hash.
    digest = torch.hub.HASH_REGEX.search(path.name)
    try:
        download_file(source, path, digest[1] if digest else "")
    except (DownloadError, OSError) as error:
        raise UserError(f"The weights could not be downloaded. {error}\n{advice}") from None
    return path


def load_timm_model(name: str, weights: str | None, advice: str, **kwargs: Any) -> Any:
    """Return a pretrained timm network.

    Args:
        name: The network's name in timm.
        weights: The path or URL of a weights file. None uses timm's default weights.
        advice: Appended to the message if loading fails.
        kwargs: Passed to `timm.create_model`.
    """
    import timm

    cfg: Any = timm.get_pretrained_cfg(name)
    # A few of timm's weights are not on the Hugging Face hub, whose client has its own retries.
    source = cfg.url if weights is None and cfg and cfg.url and not cfg.hf_hub_id else weights
    overlay: dict[str, Any] | None = None
    if source is not None:
        path = _locate_weights(source, advice)
        overlay = (
            dict(state_dict=_extract_state_dict(read_weights(path))) if is_legacy_format(path) else dict(file=str(path))
        )
    try:
        return timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, **kwargs)
    except Exception as error:  # The hub's client raises its HTTP library's errors, which have no common base class.
        if is_out_of_memory(error):
            raise
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"timm's {name} could not be loaded ({cause}).\n{advice}") from None


def _extract_state_dict(contents: Any) -> dict[str, Any]:
    """Find the state dict in a training checkpoint as timm does. An empty one would make timm download weights."""
    from timm.models import clean_state_dict

    if not isinstance(contents, dict) or not contents:
        raise UserError("The weights file holds no state dict.")
    nested = (contents.get(key) for key in ("state_dict_ema", "model_ema", "state_dict", "model"))
    return clean_state_dict(next((value for value in nested if isinstance(value, dict) and value), contents))
