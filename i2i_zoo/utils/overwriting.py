"""The overwrite policy: without --overwrite, a command replaces only an earlier result of the same input.

A result stores a digest of its input in its own metadata, so it needs no record elsewhere and reveals no path.
"""

import hashlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from i2i_zoo.errors import UserError


def compute_digest(files: Iterable[Path] = (), names: Iterable[object] = ()) -> str:
    """Return a hex digest of the contents of `files` and of `names`, which identify mutable inputs like directories."""
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb", buffering=0) as file:
            while chunk := file.read(2**18):
                digest.update(chunk)
    for name in names:
        digest.update(os.fsencode(f"{name}\0"))
    return digest.hexdigest()[:32]


def check_not_input(output: Path, inputs: Iterable[Path]) -> None:
    """Raise `UserError` if `output` is the same file as one of `inputs`."""
    if output.exists() and any(path.exists() and output.samefile(path) for path in inputs):
        raise UserError(f"Writing '{output}' would overwrite an input. Choose another output.")


def check_replaceable(output: Path, digest: str, read_digest: Callable[[Path], str | None], overwrite: bool) -> None:
    """Raise `UserError` unless `output` is absent, stores `digest`, or is a file and `overwrite` is set."""
    if not output.exists():
        return
    if not output.is_file():
        raise UserError(f"The output '{output}' exists and is not a file. Choose another output.")
    if not overwrite and (stored := read_digest(output)) != digest:
        cause = "the result of another input" if stored else "not marked as an earlier result of this input"
        raise UserError(f"'{output}' exists and is {cause}. Choose another output, or add --overwrite.")
