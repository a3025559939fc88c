"""Locking a work directory, and selecting the checkpoint that its run starts from."""

import itertools
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from mmengine.dist import barrier, is_main_process

from i2i_zoo.checkpoint.format import (
    BEST,
    POINTER,
    Checkpoint,
    CorruptCheckpointError,
    list_numbered_checkpoints,
    open_checkpoint,
    read_checkpoint,
    rename_corrupt_checkpoint,
)
from i2i_zoo.errors import UserError
from i2i_zoo.utils.files import open_atomic, remove_partial_files


class WorkDirectory:
    """Inspects a work directory, and changes nothing in it before `acquire_lock`.

    Args:
        directory: The path of the work directory, which need not exist.
        resume, load_from: The config's values.
        is_partial_load: Whether the config has `load_only`, so that a `load_from` outside `directory` is not resumed.
        messages: Receives the messages to log.

    Attributes:
        existing_checkpoints: The checkpoint files that `directory` had when it was inspected.
        checkpoint: The checkpoint that the run starts from, if any.
        is_resuming: Whether training continues at that checkpoint's step. Otherwise only its weights are used.
    """

    def __init__(
        self, directory: Path, resume: bool, load_from: str | None, is_partial_load: bool, messages: list[str]
    ) -> None:
        self.directory, self.existing_checkpoints = directory, _list_checkpoints(directory)
        self.checkpoint: Checkpoint | None = None
        self.is_resuming = False
        self.corrupt_paths: list[Path] = []
        # The earlier checkpoint that the run returns to, its step, and the directory that receives the later ones.
        self.rollback: tuple[Path, int, Path] | None = None
        numbered_paths = list_numbered_checkpoints(directory)
        if numbered_paths and resume:
            path, self.checkpoint = self._open_resumed_checkpoint(numbered_paths, load_from, messages)
            self.is_resuming = True
        elif self.existing_checkpoints:
            advice = "Add --resume to continue it, or choose" if numbered_paths else "Choose"
            raise UserError(f"'{directory}' already holds a run. {advice} another --work-dir.")
        elif load_from:
            path, self.checkpoint = open_checkpoint(load_from, messages.append)
            self.is_resuming = resume and not is_partial_load and "optimizer" in self.checkpoint
            if not self.is_resuming:
                messages.append(f"Starting at step 0 with the weights of {path}")
        elif resume:
            messages.append("There is no checkpoint to resume from, so training starts at the beginning.")
        if self.is_resuming:
            messages.append(f"Resuming from {path}")

    def _open_resumed_checkpoint(
        self, numbered_paths: list[Path], load_from: str | None, messages: list[str]
    ) -> tuple[Path, Checkpoint]:
        """Open the latest complete checkpoint, or the earlier one in this directory that `load_from` names."""
        latest_path, latest = open_checkpoint(self.directory, messages.append)
        self.corrupt_paths = numbered_paths[numbered_paths.index(latest_path) + 1 :]
        path = Path(load_from or latest_path).expanduser()
        if path.resolve() in (latest_path.resolve(), self.directory.resolve()):
            return latest_path, latest
        is_inside = path.parent.resolve() == self.directory.resolve()
        origin = Path(latest["meta"]["config"].get("load_from") or latest_path).expanduser()
        # A job scheduler repeats the whole command, which must not discard the steps taken since.
        if origin.resolve() == path.resolve() or (not is_inside and origin != latest_path and origin.name == path.name):
            messages.append(f"This run has already started from load_from={origin}, so its latest checkpoint is used.")
            return latest_path, latest
        advice = f"Remove load_from to resume from '{latest_path}', or choose another --work-dir."
        if not is_inside:
            raise UserError(f"'{self.directory}' holds a run that did not start from load_from={load_from}. {advice}")
        del latest
        path, checkpoint = open_checkpoint(path)
        if "optimizer" not in checkpoint:
            raise UserError(f"Cannot resume from '{path}', which has no optimizer state. {advice}")
        candidates = (self.directory / f"superseded_{number}" for number in itertools.count(1))
        archive = next(candidate for candidate in candidates if not os.path.lexists(candidate))
        self.rollback = path, checkpoint["meta"]["iter"], archive
        messages.append(f"The checkpoints and samples after step {checkpoint['meta']['iter']} are kept in {archive}")
        return path, checkpoint

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Create and lock the directory, and rename its corrupt and superseded files. Every rank must call this."""
        self.directory.mkdir(parents=True, exist_ok=True)
        # Every rank must have read its checkpoint before rank 0 renames any.
        barrier()
        if not is_main_process():
            yield
            return
        in_use_error = UserError(f"Another process is training in '{self.directory}'. Choose another --work-dir.")
        try:
            lock = FileLock(self.directory / ".lock", timeout=0).acquire()
        except Timeout:
            raise in_use_error from None
        with lock:
            # Another run may have started and finished while this one was being built.
            if _list_checkpoints(self.directory) != self.existing_checkpoints:
                raise in_use_error
            remove_partial_files(self.directory)
            for path in self.corrupt_paths:
                rename_corrupt_checkpoint(path)
            if self.rollback:
                self._archive_later_files(*self.rollback)
            yield

    def _archive_later_files(self, resumed_path: Path, step: int, archive: Path) -> None:
        """Move the files written after `step` to `archive`, where the resumed run neither replaces nor deletes them."""
        (archive / "samples").mkdir(parents=True)
        if (best := self.directory / BEST).exists():
            best.rename(archive / BEST)
            with suppress(CorruptCheckpointError):
                if read_checkpoint(archive / BEST)["meta"]["iter"] <= step:
                    with (archive / BEST).open("rb") as source, open_atomic(best, durable=True) as copy:
                        shutil.copyfileobj(source, copy)
        for path in [*self.directory.glob("samples/iter_*.png"), *list_numbered_checkpoints(self.directory)]:
            number = path.stem.removeprefix("iter_")
            if number.isdecimal() and int(number) > step and not path.samefile(resumed_path):
                path.rename(archive / path.relative_to(self.directory))
        write_pointer(self.directory, resumed_path)


def _list_checkpoints(directory: Path) -> list[Path]:
    return [*list_numbered_checkpoints(directory), *directory.glob(BEST)]


def write_pointer(work_directory: Path, checkpoint_path: Path) -> None:
    """Record `checkpoint_path` as the latest checkpoint, in the file that mmengine's tools read."""
    with open_atomic(work_directory / POINTER) as file:
        file.write(bytes(checkpoint_path.resolve()))
