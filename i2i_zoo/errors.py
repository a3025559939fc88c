"""The exception for invalid input, and the functions that validate values and format its messages."""

import difflib
import importlib
import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

_MAX_LISTED_NAMES = 20


class UserError(ValueError):
    """An invalid config, path or file. Commands print its message without a traceback."""


def find_nearest_name(name: object, valid_names: Iterable[str]) -> str | None:
    """Return the one of `valid_names` that `name` may be a misspelling or a substring of, or None. Ignores case."""
    by_lowercase = {valid_name.lower(): valid_name for valid_name in sorted(valid_names)}
    query = str(name).lower()
    matches = difflib.get_close_matches(query, by_lowercase, n=1) or [key for key in by_lowercase if query in key]
    return by_lowercase[matches[0]] if matches else None


def format_suggestion(name: object, valid_names: Iterable[str]) -> str:
    """Return a sentence that suggests the one of `valid_names` nearest to `name`, or lists them if none is near."""
    names = sorted(set(valid_names))
    if nearest_name := find_nearest_name(name, names):
        return f"Did you mean '{nearest_name}'?"
    ellipsis = ", ..." * (len(names) > _MAX_LISTED_NAMES)
    return f"Choose from: {', '.join(names[:_MAX_LISTED_NAMES])}{ellipsis}." if names else ""


def create_missing_path_error(kind: str, path: Path) -> UserError:
    """Return the error for a `path` that does not exist, which suggests a similar one. `kind` is a noun for it."""
    message = f"The {kind} '{path}' does not exist."
    while not path.parent.exists() and path.parent != path:
        path = path.parent
    siblings = os.listdir(path.parent) if path.parent.is_dir() and os.access(path.parent, os.R_OK) else []
    by_lowercase = {name.lower(): name for name in siblings}
    # trainB differs from trainA by one letter, but is not a valid substitute.
    if path.name[-1:] in ("A", "B"):
        by_lowercase = {key: name for key, name in by_lowercase.items() if key[-1] == path.name[-1].lower()}
    matches = difflib.get_close_matches(path.name.lower(), by_lowercase, n=1, cutoff=0.75)
    return UserError(f"{message} Did you mean '{path.parent / by_lowercase[matches[0]]}'?" if matches else message)


def check_choice(label: str, value: object, choices: Collection[str]) -> None:
    """Raise `UserError` unless `value` is one of `choices`. `label` names the parameter in the message."""
    if not isinstance(value, str) or value not in choices:
        raise UserError(f"Unknown {label} '{value}'. {format_suggestion(value, choices)}")


def check_count(label: str, value: object, minimum: int = 1, maximum: int | None = None) -> None:
    """Raise `UserError` unless `value` is an integer from `minimum` to `maximum`. `label` names the parameter."""
    if isinstance(value, bool) or not isinstance(value, int) or value < minimum:
        raise UserError(f"{label} must be an integer of at least {minimum}, not {value!r}.")
    if maximum is not None and value > maximum:
        raise UserError(f"{label} is {value:,}, above the limit of {maximum:,}.")


def check_positive(label: str, value: float) -> None:
    """Raise `UserError` unless `value` is above 0. `label` names the parameter in the message."""
    if not value > 0:
        raise UserError(f"{label} must be above 0, not {value}.")


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports a failed allocation. On a CPU, torch raises a plain `RuntimeError` for one."""
    messages = "can't allocate memory", "not enough memory", "std::bad_alloc", "out of memory"
    return isinstance(error, MemoryError) or any(message in str(error) for message in messages)


def import_extra(module: str, extra: str) -> Any:
    """Import and return `module`, or raise a `UserError` that names `extra`, the optional dependency that has it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(f"This needs the extra '{extra}' ({error}). In a checkout: pip install '.[{extra}]'") from None


def get_first_line(error: Exception) -> str:
    """Return the first line of the message of `error`, truncated to 120 characters."""
    return str(error).strip().partition("\n")[0][:120]
