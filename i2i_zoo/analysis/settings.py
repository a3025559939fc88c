"""A config as flat settings, and short unambiguous names for their keys."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from i2i_zoo.utils.paths import shorten_absolute_path

# The seed, and the keys that do not affect the trained weights or their scores.
_IGNORED_KEYS = re.compile(
    r"(work_dir|resume|launcher|log_level|tensorboard|visualizer|custom_imports|default_scope|env_cfg|randomness\.seed"
    r"|default_hooks\.(progress|samples|checkpoint\.(interval|minutes|max_keep_ckpts))"
    r"|\w+_dataloader\.(num_workers|pin_memory|prefetch_factor|cache_gb))(\.|$)"
)


def extract_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values of `config` that can affect a run's result, by dotted key, without the seed.

    A list that contains no dict, such as Adam's betas, is one value.
    """
    return {key: value for key, value in _flatten(config) if not _IGNORED_KEYS.match(key)}


def _flatten(node: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    is_sequence = isinstance(node, list | tuple)
    if isinstance(node, dict) or (is_sequence and any(isinstance(item, dict) for item in node)):
        for key, child in enumerate(node) if is_sequence else node.items():
            if key != "_delete_":
                yield from _flatten(child, f"{prefix}.{key}" if prefix else str(key))
    else:
        yield prefix, _convert_tuples(node)


def _convert_tuples(value: Any) -> Any:
    return [_convert_tuples(item) for item in value] if isinstance(value, list | tuple) else value


def abbreviate_keys(keys: Iterable[str], reserved_names: Collection[str] = ()) -> dict[str, str]:
    """Return a short, distinct name for each dotted key: `lr` for `a.optimizer.lr`, and `a` for `model.a.type`.

    Args:
        keys: The keys to distinguish.
        reserved_names: Names to avoid, such as those of a table's other columns.
    """
    candidates = {key: _list_abbreviations(key) for key in keys}
    counts = Counter(name for names in candidates.values() for name in set(names))
    unique_names = {name for name, count in counts.items() if count == 1 and name not in reserved_names}
    return {
        key: next((name for name in names if name in unique_names), f"config.{key}" if key in reserved_names else key)
        for key, names in candidates.items()
    }


def _list_abbreviations(key: str) -> list[str]:
    parts = key.removesuffix(".type").split(".")
    suffixes = [".".join(parts[start:]) for start in reversed(range(len(parts))) if not parts[start].isdecimal()]
    return [*suffixes, key]


def format_setting(value: Any) -> str:
    """Return `value` in the syntax of `--cfg-options`, without quotes."""
    if isinstance(value, Mapping):
        return f"dict({', '.join(f'{key}={format_setting(item)}' for key, item in value.items())})"
    return f"[{', '.join(map(format_setting, value))}]" if isinstance(value, list | tuple) else str(value)


def describe_setting(value: Any) -> Any:
    """Return `value` for a table that is shared: a number as it is, and otherwise as text with no absolute path."""
    if isinstance(value, list):
        return format_setting([describe_setting(item) for item in value])
    if isinstance(value, str):
        return shorten_absolute_path(value)
    return value if type(value) in (int, float) else str(value)


def find_differing_keys(all_settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the keys whose values differ among `all_settings`.

    A key that is only absent where an enclosing component has another `type` is left out: that `type` differs.
    """
    differing_keys = []
    for key in dict.fromkeys(key for settings in all_settings for key in settings):
        type_keys = [f"{key[: match.start()]}.type" for match in re.finditer(r"\.", key.removesuffix(".type"))]
        values_by_types = defaultdict(set)
        for settings in all_settings:
            values_by_types[tuple(str(settings.get(each)) for each in type_keys)].add(repr(settings.get(key, ...)))
        set_values = set().union(*values_by_types.values()) - {repr(...)}
        if len(set_values) > 1 or any(len(values) > 1 for values in values_by_types.values()):
            differing_keys.append(key)
    return differing_keys
