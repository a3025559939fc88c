"""The runs of a sweep: their directory names, and the records by which a repeated sweep resumes."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from i2i_zoo.analysis.settings import abbreviate_keys, format_setting
from i2i_zoo.checkpoint.format import list_numbered_checkpoints
from i2i_zoo.errors import UserError
from i2i_zoo.utils.files import open_atomic
from i2i_zoo.utils.overwriting import compute_digest

RECORD_NAME, LOG_NAME = "sweep_run.json", "console.log"
# A run may be extended, or its images moved: resuming compares them by content.
_CHANGEABLE_KEYS = re.compile(r"train_cfg\.|data_root$|\w+_dataloader\.dataset\.(source|target|directories|data_root)$")
_MAX_VALUE_LENGTH, _MAX_NAME_LENGTH = 40, 160


@dataclass(frozen=True)
class SweepRun:
    """One combination of a grid with one seed. It can be pickled, for another process or a cluster.

    Attributes:
        directory: The run's work directory.
        settings: Its resolved config, from `extract_settings`.
        train_fn: Trains or resumes the run on the named device, or on the default one, and returns the exit status.
    """

    directory: Path
    settings: dict[str, Any]
    train_fn: Callable[[str | None], int]

    def is_finished(self) -> bool:
        """Return whether the run has finished. Raises `UserError` if its directory has a run with other settings."""
        if not list_numbered_checkpoints(self.directory):
            return False
        try:
            record = json.loads((self.directory / RECORD_NAME).read_bytes())
            old, is_finished = dict(record["settings"]), record["is_finished"]
        except (FileNotFoundError, ValueError, LookupError, TypeError):
            raise UserError(
                f"'{self.directory}' holds a run without a valid {RECORD_NAME}. Choose another --work-dir."
            ) from None
        new = self.settings
        changed_keys = [key for key in old | new if old.get(key, ...) != new.get(key, ...)]
        if fixed_keys := [key for key in changed_keys if not _CHANGEABLE_KEYS.match(key)]:
            changes = [f"{key} was {old.get(key, 'unset')} and is now {new.get(key, 'unset')}" for key in fixed_keys]
            raise UserError(
                f"'{self.directory}' holds a run with other settings: {'; '.join(changes[:3])}. Repeat the sweep's "
                "original config and flags, or choose another --work-dir."
            )
        return is_finished and not changed_keys

    def train(self, device: str | None) -> int:
        """Train the run in this process, record the outcome, and return the exit status."""
        # If resuming refuses the new settings, the record must still describe the existing checkpoints.
        if not list_numbered_checkpoints(self.directory):
            self._write_record(is_finished=False)
        if (status := self.train_fn(device)) == 0:
            self._write_record(is_finished=True)
        return status

    def _write_record(self, is_finished: bool) -> None:
        with open_atomic(self.directory / RECORD_NAME) as file:
            file.write(json.dumps(dict(is_finished=is_finished, settings=self.settings), indent=2).encode())


def create_run_name(values: Mapping[str, Any], seed: int) -> str:
    """Return a directory name such as `lr=0.001,width=32,seed=0`, for grid `values` by dotted key.

    It does not depend on the order of `values`. If characters must be dropped, a digest keeps it distinct.
    """
    names = abbreviate_keys(values, ["seed"])
    pairs = sorted((names[key], format_setting(value)) for key, value in values.items())
    safe_pairs = [tuple(map(_remove_unsafe_characters, pair)) for pair in pairs]
    name = "".join(f"{key}={text}," for key, text in safe_pairs)
    if safe_pairs != pairs or len(name) > _MAX_NAME_LENGTH:
        name = f"{name[:_MAX_NAME_LENGTH].rstrip(',')}-{compute_digest(names=pairs)[:8]},"
    return f"{name}seed={seed}"


def _remove_unsafe_characters(text: str) -> str:
    return re.sub(r"[^\w.+-]+", "_", text, flags=re.ASCII).strip("_")[-_MAX_VALUE_LENGTH:]
