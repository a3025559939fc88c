"""The table that compares runs and scored directories, with the seeds of one config in one row."""

import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, fields, replace
from datetime import timedelta
from typing import Any

import numpy as np

from i2i_zoo.analysis.results import Protocol, Result
from i2i_zoo.analysis.runs import Run
from i2i_zoo.analysis.settings import abbreviate_keys, describe_setting, find_differing_keys
from i2i_zoo.analysis.tables import Row, Statistic, Table
from i2i_zoo.errors import check_choice
from i2i_zoo.evaluation.references import REFERENCE_LABELS

_PROTOCOL_COLUMNS = [each.name for each in fields(Protocol)]
_FIXED_COLUMNS = ["run", "seeds", "scored", "step", "training time", *_PROTOCOL_COLUMNS]


def create_comparison_table(
    groups: Sequence[Sequence[Run]],
    file_results: Sequence[tuple[str, Result]],
    kinds: Collection[str],
    score_names: Sequence[str] | None = None,
) -> Table:
    """Return a table with a row for each group and evaluation. Warns if their scores may not be comparable.

    Args:
        groups: Runs that differ only in their seeds.
        file_results: Results that belong to no run, each after its label.
        kinds: The rows to include for each run, of "last", "best" and "test". "reference" adds the reference rows.
        score_names: The score columns. None is all, except those of a council's single members.
    """
    evaluations = [list(_collect_evaluations(group, kinds)) for group in groups]
    results = [result for each in evaluations for pairs in each for _, result in pairs]
    results += [result for _, result in file_results]
    available_names = list(dict.fromkeys(name for result in results for name in result.scores))
    for name in score_names or []:
        check_choice("score for --metrics", name, available_names)
    score_names = score_names or [name for name in available_names if "/member" not in name]
    keys = find_differing_keys([group[0].settings for group in groups])
    setting_names = abbreviate_keys(keys, [*_FIXED_COLUMNS, *available_names])

    rows: list[Row] = []
    for group, group_evaluations in zip(groups, evaluations, strict=True):
        first = group[0]
        row = {setting_names[key]: describe_setting(first.settings[key]) for key in keys if key in first.settings}
        row["run"] = first.meta.get("config_name", first.label) if len(group) > 1 else first.label
        for pairs in group_evaluations:
            runs, run_results = zip(*pairs, strict=True)
            rows.append(row | _summarize_runs(runs) | _summarize_results(run_results, score_names))
        if not group_evaluations:
            rows.append(row | _summarize_runs(group) | dict(step=_format_range([run.meta["iter"] for run in group])))
    rows += [dict(run=label) | _summarize_results([result], score_names) for label, result in file_results]
    _warn_of_differences(groups, rows)
    if "reference" in kinds:
        rows += _create_reference_rows(results, score_names)

    protocol = {name: {row[name] for row in rows if row.get(name) is not None} for name in _PROTOCOL_COLUMNS}
    columns = ["run", *setting_names.values(), "seeds", "scored", "step", *score_names, "training time"]
    columns += [name for name, values in protocol.items() if len(values) > 1]
    constants = {name: values.pop() for name, values in protocol.items() if len(values) == 1}
    return Table([name for name in columns if any(row.get(name) is not None for row in rows)], rows, constants)


def _collect_evaluations(group: Sequence[Run], kinds: Collection[str]) -> Iterator[list[tuple[Run, Result]]]:
    """Yield the runs of `group` that have each evaluation, with their results."""
    evaluations = defaultdict(list)
    for run in group:
        for result in run.list_results():
            if result.kind in kinds:
                evaluations[result.label, result.protocol].append((run, result))
    last_steps = {run: result.step for pairs in evaluations.values() for run, result in pairs if result.kind == "last"}
    for pairs in evaluations.values():
        # If every run's best validation is its last, the two rows would be equal.
        if not all(result.kind == "best" and result.step == last_steps.get(run) for run, result in pairs):
            yield pairs


def _summarize_runs(runs: Sequence[Run]) -> Row:
    seeds = ", ".join(map(str, sorted(run.meta["seed"] for run in runs)))
    return {"seeds": seeds, "training time": timedelta(seconds=sum(run.seconds for run in runs) / len(runs))}


def _summarize_results(results: Sequence[Result], score_names: Sequence[str]) -> Row:
    """Return the cells of `results`, which share a label and a protocol. A score needs a value in all of them."""
    row: Row = dict(scored=results[0].label, step=_format_range([result.step for result in results]))
    for name in score_names:
        if all(name in result.scores for result in results):
            values = np.array([result.scores[name] for result in results], dtype=float)
            with np.errstate(invalid="ignore"):
                row[name] = Statistic(float(values.mean()), float(values.std(ddof=1)) if len(values) > 1 else None)
    return row | asdict(results[0].protocol)


def _format_range(steps: Sequence[Any]) -> Any:
    return steps[0] if len(set(steps)) == 1 else f"{min(steps)} to {max(steps)}"


def _create_reference_rows(results: Sequence[Result], score_names: Sequence[str]) -> list[Row]:
    """Return one row for each reference and protocol. They do not depend on the model, so the first is used."""
    references: dict[tuple[str, Protocol], Result] = {}
    for result in results:
        for name, scores in result.references.items():
            if scores.keys() & set(score_names):
                reference = replace(result, label="reference", scores=scores, step=None)
                references.setdefault((name, result.protocol), reference)
    return [
        dict(run=REFERENCE_LABELS.get(name, name)) | _summarize_results([result], score_names)
        for (name, _), result in references.items()
    ]


def _warn_of_differences(groups: Sequence[Sequence[Run]], rows: Sequence[Row]) -> None:
    runs = [run for group in groups for run in group]
    if labels := [run.label for run in runs if run.meta["iter"] < run.meta.get("max_iters", 0)]:
        examples = ", ".join(labels[:3]) + ", ..." * (len(labels) > 3)
        warnings.warn(f"{len(labels)} of {len(runs)} runs have not reached their last step: {examples}", stacklevel=1)
    if names := [name for name in _PROTOCOL_COLUMNS if len({row.get(name) for row in rows} - {None}) > 1]:
        warnings.warn(f"The rows differ in {' and '.join(names)}, so their scores may not be comparable.", stacklevel=1)
