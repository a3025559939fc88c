"""Scores with the protocol under which they were measured, and the JSON files of `test` and `score`."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from i2i_zoo.checkpoint.format import BEST
from i2i_zoo.errors import UserError
from i2i_zoo.utils.paths import describe_path

# The size of images that were scored with no resize or crop. A config's `image_size` is then only its training crop.
NATIVE_SIZE = "native"


@dataclass(frozen=True)
class Protocol:
    """The values that must be equal for two scores to be comparable. None is unknown."""

    data: str | None = None
    size: int | str | None = None
    direction: str | None = None
    outputs: int | None = None
    real: int | None = None


@dataclass(frozen=True)
class Result:
    """One evaluation of a checkpoint or of a directory of outputs.

    Attributes:
        kind: "last" or "best" for a validation, and otherwise "test" or "score".
        label: Names the evaluation in a table.
        scores: The scores by name.
        protocol: The data and the sample counts.
        step: The checkpoint's step, if there is a checkpoint.
        references: The scores of each reference row, such as the untranslated inputs.
    """

    kind: str
    label: str
    scores: dict[str, float]
    protocol: Protocol
    step: int | None = None
    references: dict[str, dict[str, float]] = field(default_factory=dict)


def describe_data(directory: Path) -> str:
    """Return the label of the held-out images in `directory`. That of testA or testB is their data set's."""
    return describe_path(directory.parent if directory.name in ("testA", "testB") else directory)


def read_result(path: Path) -> Result:
    """Return the result in the JSON file `path`. Raises `UserError` unless `test` or `score` wrote it."""
    try:
        report = json.loads(path.read_bytes())
        fields = report.pop("protocol")
        kind = "score" if fields.get("command") == "score" else "test"
        # `data_root` is "." if flags named the directories.
        paths = map(fields.get, ("source", "data_root", "real", "truth"))
        data = next((path for path in paths if path not in (None, ".")), None)
        direction = f"to {fields['to']}" if fields.get("to") else str(fields.get("direction") or "AtoB")
        output_count, real_count, step = (
            None if fields.get(key) is None else int(fields[key]) for key in ("num_outputs", "num_real", "step")
        )
        size = fields.get("image_size")
        size = size if size is None or re.fullmatch(r"\d+x\d+", str(size)) else int(size)
        data_label = describe_data(Path(data)) if data else None
        is_native = fields.get("pipeline" if kind == "test" else "image_size", "unknown") is None
        scored_size = NATIVE_SIZE if is_native else size
        protocol = Protocol(data_label, scored_size, direction if kind == "test" else None, output_count, real_count)
        label = f"test of {BEST}" if Path(fields.get("checkpoint") or "").name == BEST else kind
        references = {name: _convert_scores(scores) for name, scores in (fields.get("references") or {}).items()}
        return Result(kind, label, _convert_scores(report), protocol, step, references)
    except (ValueError, LookupError, TypeError, AttributeError):
        raise UserError(f"'{path}' does not hold the scores of `test` or `score`.") from None


def _convert_scores(scores: Any) -> dict[str, float]:
    return {name: float(score) for name, score in scores.items()}
