"""Atomic file writes.

The content goes to a hidden partial file, which is renamed once complete. Its writer holds a lock on it, so the partial
files of killed processes can be distinguished from live ones. The directory's next writer deletes them.
"""

import os
import re
import secrets
import signal
import socket
import sys
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

_HOST_PREFIX = f".{zlib.crc32(socket.gethostname().encode()):08x}-"
_PARTIAL_NAME = re.compile(r"\.(\d+|[0-9a-f]{8}-[0-9a-f]{16})\.partial")
# Some network file systems keep locks per host, so another host's partial file must also be unmodified for this long.
_OTHER_HOST_TIMEOUT_SECONDS = 3600
# The partial files that are being written, with the ID of the process that opened each. A forked child inherits them.
_open_partials: dict[Path, int] = {}


@contextmanager
def open_atomic(path: Path, durable: bool = False) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` on successful exit. `durable` also syncs it to the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_partial_files_once(path.parent.absolute())
    partial = path.with_name(f"{_HOST_PREFIX}{secrets.token_hex(8)}.partial")
    _open_partials[partial] = os.getpid()
    try:
        with clean_up_on_sigterm(), _hold_lock(partial):
            with partial.open("wb") as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(path)
        # The new name must be on the disk too, before the caller deletes an older file.
        if durable and os.name == "posix":
            directory = os.open(path.parent, os.O_RDONLY)
            with suppress(OSError):  # Some network file systems cannot sync a directory.
                os.fsync(directory)
            os.close(directory)
    except OSError as error:
        # Report `path`: the error has either no file name or that of the partial file.
        raise OSError(error.errno, error.strerror, str(path)) if error.errno else error from None
    finally:
        partial.unlink(missing_ok=True)
        del _open_partials[partial]


@contextmanager
def clean_up_on_sigterm() -> Iterator[None]:
    """Make SIGTERM delete every thread's partial files before it ends the process, unless it already has a handler.

    Only the main thread can set a handler, so it must enter this context while other threads call `open_atomic`.
    """
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, _handle_sigterm)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _handle_sigterm(signal_number: int, frame: object) -> None:
    for partial, process_id in _open_partials.copy().items():
        if process_id == os.getpid():
            with suppress(OSError):
                partial.unlink()
    signal.signal(signal_number, signal.SIG_DFL)
    signal.raise_signal(signal_number)
    # A container's first process ignores the default action.
    os._exit(128 + signal_number)


@contextmanager
def _hold_lock(partial: Path) -> Iterator[None]:
    """Create `partial` and lock it. Windows needs no lock, as it cannot delete an open file."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    while True:
        with partial.open("wb") as file:
            with suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(file, fcntl.LOCK_EX)
            # Another process may have deleted it between its creation and the lock.
            if partial.exists():
                yield
                return


def remove_partial_files(directory: Path, other_host_timeout: float = 0) -> None:
    """Delete the partial files of killed processes. Other hosts' must be `other_host_timeout` seconds old."""
    for path in directory.glob(".*.partial"):
        with suppress(OSError):
            is_recent = other_host_timeout and time.time() - path.stat().st_mtime < other_host_timeout
            if _PARTIAL_NAME.fullmatch(path.name) and (path.name.startswith(_HOST_PREFIX) or not is_recent):
                _remove_unless_locked(path, is_recent=bool(is_recent))


def _remove_unless_locked(path: Path, is_recent: bool) -> None:
    if sys.platform == "win32":
        path.unlink()
        return
    import fcntl

    with path.open("r+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # Where the file system has no locks, only the age decides.
            if isinstance(error, BlockingIOError) or is_recent:
                return
        path.unlink()


@lru_cache(maxsize=4096)
def _remove_partial_files_once(directory: Path) -> None:
    """Clean up `directory` once per process. Listing it for each written file would take quadratic time."""
    remove_partial_files(directory, _OTHER_HOST_TIMEOUT_SECONDS)
