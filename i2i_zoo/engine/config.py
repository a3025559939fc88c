"""Loading a config, applying overrides to it, and validating its keys."""

import importlib
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config

from i2i_zoo.engine.config_files import find_config, read_config
from i2i_zoo.engine.config_selectors import resolve_selectors
from i2i_zoo.engine.mmengine_keys import MMENGINE_TOP_LEVEL_KEYS, normalize_mmengine_keys
from i2i_zoo.errors import UserError, check_choice, format_suggestion

Overrides = Mapping[str, Any]

_NONE = type(None)
# The accepted types of each top-level key.
TOP_LEVEL_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(["model", "optim_wrapper", "train_cfg", "train_dataloader", "default_hooks"], (dict,)),
    **dict.fromkeys(["randomness", "env_cfg", "visualizer", "custom_imports"], (dict,)),
    **dict.fromkeys(["val_dataloader", "test_dataloader"], (dict, _NONE)),
    **dict.fromkeys(["val_evaluator", "test_evaluator", "param_scheduler"], (dict, list, _NONE)),
    **dict.fromkeys(["data_root", "work_dir", "launcher", "default_scope", "log_level"], (str,)),
    **dict.fromkeys(["amp", "tensorboard", "spread_members", "crop"], (bool,)),
    **dict.fromkeys(["freeze", "load_only"], (str, list, _NONE)),
    "resume": (bool, _NONE),
    "image_size": (int, list),
    "value_range": (list, dict, _NONE),
    "rgb_bands": (list, _NONE),
    "invert_source": (bool, str, _NONE),
    "white_level": (int, list, tuple, _NONE),
    "load_from": (str, _NONE),
    "custom_hooks": (list,),
    "fast_path": (dict, bool),
    "ema": (dict, bool, _NONE),
}


def import_modules(names: str | Sequence[str], *directories: Path) -> None:
    """Import the user's modules `names`, after adding `directories` and the current directory to `sys.path`."""
    for name in [names] if isinstance(names, str) else names:
        sys.path.extend(entry for path in (*directories, Path()) if (entry := str(path.resolve())) not in sys.path)
        try:
            importlib.import_module(name.removesuffix(".py"))
        except ModuleNotFoundError as error:
            raise UserError(f"Cannot import '{name}': {error}. Give a module's name, as in `import NAME`.") from None


def load_config(name: str | Path, overrides: Overrides | None = None, device_type: str | None = None) -> Config:
    """Return a config with its top level validated, after importing its `custom_imports`.

    Args:
        name: A path, or the name of a shipped config.
        overrides: Values to set, by dotted key.
        device_type: Selects the values that depend on the device. None is that of the default device.
    """
    path = find_config(name)
    cfg = read_config(path)
    for key in [key for key in cfg if key not in TOP_LEVEL_TYPES]:
        # A config may define variables for its own use. An unused one is probably a misspelt key.
        if key.startswith("_") or _is_referenced(key, cfg.text):
            cfg.pop(key)
        elif key not in MMENGINE_TOP_LEVEL_KEYS:
            raise _create_unknown_key_error(key, cfg)
    apply_overrides(cfg, overrides or {}, device_type)
    for key, value in cfg.items():
        if isinstance(value, tuple) and list in TOP_LEVEL_TYPES[key]:
            cfg[key] = list(value)
        elif not isinstance(value, TOP_LEVEL_TYPES[key]):
            type_names = " or ".join("None" if cls is _NONE else cls.__name__ for cls in TOP_LEVEL_TYPES[key])
            raise UserError(f"The config key '{key}' takes {type_names}, not {value!r}.")
    check_choice("log_level", cfg.get("log_level", "INFO"), ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"))
    get_config_section(cfg, "env_cfg", ["cudnn_benchmark", "mp_cfg", "dist_cfg", "resource_limit"])
    imports = get_config_section(cfg, "custom_imports", ["imports", "allow_failed_imports"])
    import_modules(imports.get("imports", []), path.parent)
    return cfg


def _is_referenced(name: str, text: str) -> bool:
    """Return whether `name` occurs in the config source `text` outside comments and definitions, or has an anchor."""
    name = re.escape(name)
    if re.search(rf"^{name} *:(.*\n[ -])*.*[ \[]&\w", text, re.M):
        return True
    without_data_keys = re.sub(rf"""(^ *{name}|["']{name}["']) *:""", "", text, flags=re.M)
    return bool(re.search(rf"^[^#\n]*\b{name}\b(?!\s*=[^=])", without_data_keys, re.M))


def apply_overrides(cfg: Config, overrides: Overrides, device_type: str | None = None) -> None:
    """Set `overrides` in `cfg` by dotted key, and then resolve its selectors for `device_type`.

    Unlike in mmengine, a key may lie below a value of None or a bool.
    """
    if overrides.get("train_cfg.max_epochs") is not None:
        # `max_iters` takes precedence over `max_epochs`, so the config's is cleared.
        overrides = {"train_cfg.max_iters": None, **overrides}
    for key, value in overrides.items():
        if key.partition(".")[0] not in {*TOP_LEVEL_TYPES, *MMENGINE_TOP_LEVEL_KEYS}:
            raise _create_unknown_key_error(key, cfg)
        try:
            _set_nested(cfg, key.split("."), value)
        except (AttributeError, IndexError, TypeError, ValueError):
            raise _create_unknown_key_error(key, cfg) from None
    resolve_selectors(cfg, device_type)
    normalize_mmengine_keys(cfg)


def _set_nested(node: Any, parts: Sequence[str], value: Any) -> Any:
    """Return `node` with `value` at the path `parts`. A tuple is rebuilt; a dict or a list is changed in place."""
    if not parts:
        return value
    if isinstance(node, tuple):
        return tuple(_set_nested(list(node), parts, value))
    if isinstance(node, list):
        node[int(parts[0])] = _set_nested(node[int(parts[0])], parts[1:], value)
        return node
    node = {} if node is None or isinstance(node, bool) else node
    node[parts[0]] = _set_nested(node.get(parts[0]), parts[1:], value)
    return node


def _create_unknown_key_error(key: str, cfg: Config) -> UserError:
    dotted_keys = [name for name, _ in flatten_config(cfg.to_dict()) if name.partition(".")[0] in TOP_LEVEL_TYPES]
    candidates = [*reversed(dotted_keys), "train_cfg.max_iters", *TOP_LEVEL_TYPES]
    by_last_part = {name.rpartition(".")[2]: name for name in candidates}
    suggestion = format_suggestion(key, [*TOP_LEVEL_TYPES, *dotted_keys, *by_last_part])
    suggestion = re.sub(r"'(\w+)'", lambda match: f"'{by_last_part[match[1]]}'", suggestion)
    return UserError(f"Unknown config key '{key}'. {suggestion}")


def flatten_config(node: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key, after `prefix`, and the value of each leaf of the nested dicts and lists `node`."""
    if isinstance(node, Mapping | list | tuple):
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from flatten_config(child, f"{prefix}.{key}" if prefix else str(key))
    else:
        yield prefix, node


def get_config_section(cfg: Any, name: str, valid_keys: Sequence[str]) -> dict[str, Any]:
    """Return a shallow copy of the dict `cfg[name]`, or {} if it is unset. A key outside `valid_keys` is an error."""
    section = cfg.get(name) or {}
    if not isinstance(section, Mapping):
        raise UserError(f"The config key '{name}' takes a dict, not {section!r}.")
    for key in section:
        if key not in valid_keys and key != "_delete_":
            raise UserError(f"{name} has no key '{key}'. {format_suggestion(key, valid_keys)}")
    return {key: value for key, value in section.items() if key != "_delete_"}


def convert_to_plain_data(cfg: Config) -> dict[str, Any]:
    """Return `cfg` as built-in containers and scalars, which a checkpoint can store. Any other value is an error."""
    data = cfg.to_dict()
    for key, value in flatten_config(data):
        if type(value) not in (str, int, float, bool, _NONE):
            raise UserError(f"A checkpoint cannot store {key}={value!r}. Use strings, numbers, lists and dicts.")
    return data
