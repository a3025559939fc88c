"""Checking that a run continues the checkpoint that it resumes from."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mmengine.dist import get_world_size

from i2i_zoo.checkpoint.format import Checkpoint
from i2i_zoo.data.domains import resolve_directory
from i2i_zoo.data.file_discovery import find_files, find_images
from i2i_zoo.data.images import is_supported
from i2i_zoo.engine.config import flatten_config
from i2i_zoo.engine.fingerprint import Fingerprint, compute_fingerprint, describe_mismatch, get_domains
from i2i_zoo.errors import UserError
from i2i_zoo.registry import Cfg

# Overrides that may be changed on resuming, but not omitted. Data paths are checked by content instead.
_REQUIRED_OVERRIDES = re.compile(
    r"optim_wrapper|param_scheduler|train_cfg\.max|train_dataloader\.dataset(?!\.(source|target|directories|data_root)$)"
)
# Keys that may not change. `freeze` and `paramwise_cfg` determine which parameter each optimizer state belongs to.
_FIXED_KEYS = re.compile(
    r"(model|ema|image_size|white_level|value_range|crop|randomness\.seed|freeze|optim_wrapper\.\w+\.paramwise_cfg)(\.|$)"
    r"|val_dataloader\.dataset\.to$"
)
_DEFAULT_DIRECTORIES = dict(train=dict(source="trainA", target="trainB"), val=dict(source="testA", target="testB"))


def check_same_run(checkpoint: Checkpoint, meta: Cfg) -> None:
    """Refuse to resume `checkpoint` with another model, seed or batch size, or without an override that it had."""
    previous = checkpoint["meta"]
    omitted_keys = [
        key for key in previous["overrides"] if key not in meta["overrides"] and _REQUIRED_OVERRIDES.match(key)
    ]
    omitted_prefixes = tuple(f"{key}." for key in omitted_keys)
    old, new = (dict(flatten_config({"ema": False, "crop": False, **each["config"]})) for each in (previous, meta))
    changes = [
        f"{key} was {old.get(key, 'unset')} and is now {new.get(key, 'unset')}"
        for key in {**old, **new}
        if (_FIXED_KEYS.match(key) or f"{key}.".startswith(omitted_prefixes)) and old.get(key) != new.get(key)
    ]
    old_size, new_size = (each.get("train_dataloader.batch_size", 1) for each in (old, new))
    old_total = old_size * (1 if old.get("spread_members") else len(checkpoint["ranks"]))
    new_total = new_size * (1 if new.get("spread_members") else get_world_size())
    # On another number of processes, either the batch per process or the total batch has to change.
    if old_size != new_size and old_total != new_total:
        changes.append(f"train_dataloader.batch_size was {old_size} and is now {new_size}")
    _refuse_changes(changes)


def compute_data_fingerprints(split: str, dataset: Any) -> dict[str, Fingerprint]:
    """Fingerprint the directories of `dataset`, under keys such as `train.source`. `split` is "train" or "val"."""
    return {
        # A validation set's `paths` are a sample, which changes entirely when one file is added.
        f"{split}.{role}": compute_fingerprint(
            domain.list_files() if split == "train" else _list_images(domain.directory)
        )
        for role, domain in get_domains(dataset).items()
    }


def check_same_data(previous: Cfg, meta: Cfg, split: str) -> None:
    """Given two runs' `meta`, refuse to resume the first on other data in `split`."""
    _refuse_changes(list(_find_data_changes(previous, meta, split)))


def _find_data_changes(previous: Cfg, meta: Cfg, split: str) -> Iterator[str]:
    current = {key: value for key, value in meta["data_fingerprints"].items() if key.startswith(f"{split}.")}
    for key, fingerprint in current.items():
        role = key.partition(".")[2]
        if "data_fingerprints" in previous:
            expected = previous["data_fingerprints"].get(key)
        else:
            expected = _fingerprint_stored_directory(previous["config"], split, role)
        if expected and (mismatch := describe_mismatch(expected, fingerprint)):
            label = f"{'training' if split == 'train' else 'validation'} {role}"
            directory = _get_directory(meta["config"], split, role)
            yield f"the {label} images {f"in '{directory}' " if directory else ''}differ ({mismatch})"
    if split == "train" and not current:
        # A custom data set does not list its files, so only a changed data_root can be compared with the previous one.
        old_root, new_root = (_get_data_root(each["config"], split) for each in (previous, meta))
        if old_root.resolve() != new_root.resolve() and all(map(_has_files, (old_root, new_root))):
            fingerprints = (compute_fingerprint(list(find_files(root))) for root in (old_root, new_root))
            if mismatch := describe_mismatch(*fingerprints):
                yield f"data_root was '{old_root}' and is now '{new_root}' ({mismatch})"


def _fingerprint_stored_directory(config: Cfg, split: str, role: str) -> Fingerprint | None:
    """Format 1 stores no fingerprint. The directory in its `config` supplies one, unless the images have been moved."""
    with suppress(UserError, OSError):
        if directory := _get_directory(config, split, role):
            return compute_fingerprint(_list_images(directory))
    return None


def _list_images(directory: Path) -> list[Path]:
    return [path for path in find_images(directory) if is_supported(path)]


def _has_files(directory: Path) -> bool:
    return directory.is_dir() and any(find_files(directory))


def _get_dataset_config(config: Cfg, split: str) -> Cfg:
    return (config.get(f"{split}_dataloader") or {}).get("dataset", {})


def _get_data_root(config: Cfg, split: str) -> Path:
    return Path(_get_dataset_config(config, split).get("data_root", config.get("data_root", "."))).expanduser()


def _get_directory(config: Cfg, split: str, role: str) -> Path | None:
    """Return the path of the `role` directory in `config`, or None if it names none."""
    dataset = _get_dataset_config(config, split)
    name = dataset.get(role, _DEFAULT_DIRECTORIES[split].get(role)) if dataset else None
    return resolve_directory(_get_data_root(config, split), name) if name else None


def _refuse_changes(changes: Sequence[str]) -> None:
    if changes:
        raise UserError(
            f"Cannot resume: {'; '.join(changes)}. Repeat the run's original flags, or start from its weights in a new "
            "work directory, without --resume and with --cfg-options load_from=CHECKPOINT."
        )
