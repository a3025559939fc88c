"""Selecting a model's tensors by name, for the config keys `freeze` and `load_only`."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from itertools import accumulate

from i2i_zoo.errors import UserError, format_suggestion

_MAX_LISTED_NAMES = 6


def select_tensor_names(label: str, patterns: str | Sequence[str], names: Collection[str]) -> list[str]:
    """Return those of `names` that match any of `patterns`, in their original order.

    Args:
        label: The config key of `patterns`, for error messages.
        patterns: Names of tensors or of modules that contain them, in which `*` matches any text. A pattern that
            matches nothing is an error.
        names: The keys of a state dict.
    """
    selected: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not isinstance(pattern, str):
            raise UserError(f"{label} takes the names of modules or tensors, not {pattern!r}.")
        if not (matches := {name for name in names if fnmatchcase(f"{name}.", f"{pattern}.*")}):
            prefixes = {prefix for name in names for prefix in _list_prefixes(name)}
            raise UserError(f"'{pattern}' in {label} matches no tensor. {format_suggestion(pattern, prefixes)}")
        selected |= matches
    return [name for name in names if name in selected]


def format_tensor_names(selected: Collection[str], names: Collection[str]) -> str:
    """Return the count of `selected`, a subset of `names`, and the outermost modules that it covers entirely."""
    partial_prefixes = {prefix for name in {*names} - {*selected} for prefix in _list_prefixes(name)}
    outermost = [
        next((each for each in _list_prefixes(name) if each not in partial_prefixes), name) for name in selected
    ]
    labels = list(dict.fromkeys(outermost))
    remainder = f" and {len(labels) - _MAX_LISTED_NAMES} more" * (len(labels) > _MAX_LISTED_NAMES)
    return f"{len(selected)} of {len(names)} tensors ({', '.join(labels[:_MAX_LISTED_NAMES])}{remainder})"


def _list_prefixes(name: str) -> list[str]:
    """Return `a`, `a.b` and `a.b.c` for `a.b.c`."""
    return list(accumulate(name.split("."), "{}.{}".format))
