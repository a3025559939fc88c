"""Reading training runs from the files in their work directories."""

import json
import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from i2i_zoo.analysis.results import NATIVE_SIZE, Protocol, Result, describe_data, read_result
from i2i_zoo.analysis.settings import extract_settings
from i2i_zoo.analysis.sweep import RECORD_NAME
from i2i_zoo.checkpoint.format import BEST, list_numbered_checkpoints
from i2i_zoo.checkpoint.metadata import read_meta
from i2i_zoo.data.domains import resolve_directory
from i2i_zoo.errors import UserError, create_missing_path_error
from i2i_zoo.structures.sizes import format_size
from i2i_zoo.utils.paths import describe_path

# Searching a log is many times faster than parsing each of its lines, most of which are losses.
_VALIDATION_ENTRY, _TRAINING_SECONDS = re.compile(rb'\{"val/.*\}'), re.compile(rb'"time/training": ([-+.e\d]+),')


class Run:
    """The config and the scores of one training run.

    Args:
        directory: The run's work directory.
        label: The run's name in tables and figures.

    Attributes:
        meta: The `meta` of the latest checkpoint.
        settings: Its config, from `extract_settings`.
        validations: The scores of each validation, by step.
        counts: The numbers of outputs and of real images that validation scored.
        seconds: The training time, without validation.
    """

    def __init__(self, directory: Path, label: str) -> None:
        self.directory, self.label = directory, label
        self.meta = read_meta(directory)
        if "config" not in self.meta:
            raise UserError(f"'{directory}' contains no training run.")
        self.settings = extract_settings(self.meta["config"])
        self.validations: dict[int, dict[str, float]] = defaultdict(dict)
        self.counts: dict[str, int] = {}
        self.seconds = 0.0
        # In chronological order, so that the steps that a resumed run repeated replace the first attempt's.
        for log in sorted(directory.glob("*/vis_data/scalars.json")):
            content = log.read_bytes()
            self.seconds += sum(map(float, _TRAINING_SECONDS.findall(content)))
            for entry in _VALIDATION_ENTRY.findall(content):
                with suppress(ValueError):  # A killed run may leave an incomplete line.
                    self._add_validation(json.loads(entry))

    def _add_validation(self, scalars: dict[str, Any]) -> None:
        for key, value in scalars.items():
            group, _, name = key.partition("/")
            if group == "val":
                self.validations[scalars["step"]][name] = value
            elif group == "count":
                self.counts[name] = value

    def list_results(self) -> list[Result]:
        """Return the last and the best validation, and the latest test of each checkpoint and protocol."""
        results, protocol = [], self._get_validation_protocol()
        # The log also has the steps that a run lost when it was killed, or when it returned to an earlier checkpoint.
        if step := max((step for step in self.validations if step <= self.meta["iter"]), default=None):
            results.append(Result("last", "last validation", self.validations[step], protocol, step))
        if (self.directory / BEST).exists() and (best := read_meta(self.directory / BEST)).get("scores"):
            results.append(Result("best", "best validation", best["scores"], protocol, best["iter"]))
        tests = {}
        for path in sorted(self.directory.glob("test/*/metrics.json"), key=lambda path: path.parent.name):
            result = read_result(path)
            tests[result.label, result.protocol] = result
        return [*results, *tests.values()]

    def _get_validation_protocol(self) -> Protocol:
        config, direction = self.meta["config"], "AtoB"
        if len(domains := self.meta.get("blueprint", {}).get("domains", ())) > 2:
            direction = f"to {self.settings.get('val_dataloader.dataset.to') or domains[1]}"
        source = self._get_source_directory("val_dataloader", "testA")
        counts = self.counts.get("outputs"), self.counts.get("real")
        data = describe_data(source) if source else None
        pipeline = (config.get("val_dataloader") or {}).get("dataset", {}).get("pipeline")
        is_native = "images" in self.meta and self.meta["images"].get("size") is None and not pipeline
        return Protocol(data, NATIVE_SIZE if is_native else format_size(config.get("image_size")), direction, *counts)

    def get_input_directory(self) -> Path | None:
        """Return the directory of the source images: validation's if the run has scores, and otherwise training's."""
        held_out = self._get_source_directory("val_dataloader", "testA") if self.validations else None
        return held_out or self._get_source_directory("train_dataloader", "trainA")

    def _get_source_directory(self, loader_key: str, default_name: str) -> Path | None:
        config = self.meta["config"]
        dataset = (config.get(loader_key) or {}).get("dataset", {})
        source = dataset["directories"][0] if dataset.get("directories") else dataset.get("source", default_name)
        return source and resolve_directory(Path(config.get("data_root", ".")).expanduser(), source)


def open_runs(directories: Sequence[Path]) -> list[Run]:
    """Return the runs of `directories`, each once. A directory of work directories, such as a sweep's, gives those."""
    paths = {path.resolve(): path for directory in directories for path in _list_work_directories(directory)}
    names = [path.name for path in paths]
    labels = names if len(set(names)) == len(names) else map(describe_path, paths.values())
    return [Run(path, label) for path, label in zip(paths.values(), labels, strict=True)]


def _list_work_directories(directory: Path) -> list[Path]:
    if directory.is_file():
        raise UserError(f"'{directory}' is a file; `compare` takes work directories, and .json files of scores.")
    if not directory.is_dir():
        raise create_missing_path_error("work directory", directory)
    if _has_checkpoint(directory):
        return [directory]
    children = sorted((path for path in directory.iterdir() if path.is_dir()), key=_get_natural_order)
    for path in children:
        if (path / RECORD_NAME).exists() and not _has_checkpoint(path):
            warnings.warn(f"'{path}' is left out, because it has no checkpoint yet.", stacklevel=1)
    # `Run` reports a directory that holds nothing.
    return list(filter(_has_checkpoint, children)) or [directory]


def _has_checkpoint(directory: Path) -> bool:
    return (directory / BEST).exists() or bool(list_numbered_checkpoints(directory))


def _get_natural_order(path: Path) -> list[Any]:
    """Return a sort key by which `width=8` precedes `width=16`, and `lr=5e-05` precedes `lr=0.001`."""
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?(?:e-[0-9]+)?)", path.name)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


def group_by_seed(runs: Sequence[Run]) -> list[list[Run]]:
    """Return the groups of `runs` that differ only in their seeds. A repeated seed starts another group."""
    groups: dict[tuple[str, int], list[Run]] = defaultdict(list)
    repetitions: dict[tuple[str, int], int] = defaultdict(int)
    for run in runs:
        settings = repr(sorted(run.settings.items()))
        groups[settings, repetitions[settings, run.meta["seed"]]].append(run)
        repetitions[settings, run.meta["seed"]] += 1
    return list(groups.values())
