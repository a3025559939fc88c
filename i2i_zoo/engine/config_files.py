"""Finding config files, and reading them with mmengine's inheritance and templates.

`Config.fromfile` has no extension points, and differs from this reader in four ways. It resolves `package::` only for
OpenMMLab's packages, rejects a dict that replaces a base's None or False, fails on a UTF-8 byte order mark, and reads
`2e-4` in YAML as a string.
"""

import ast
import copy
import json
import os
import re
import traceback
from collections.abc import Mapping
from functools import reduce
from operator import getitem
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import yaml
from mmengine.config import Config, ConfigDict

from i2i_zoo.errors import UserError, create_missing_path_error, format_suggestion

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# A wheel has the configs inside the package, and a checkout has them beside it.
SHIPPED_CONFIG_DIRECTORY = (
    _PACKAGE_DIRECTORY if (_PACKAGE_DIRECTORY / "configs").is_dir() else _PACKAGE_DIRECTORY.parent
) / "configs"
_SHIPPED_PREFIX = "i2i_zoo::"
# Marks a string that stands for the bases' value at the dotted key that follows.
_BASE_REFERENCE = "<reference to _base_>"


class _YamlLoader(yaml.FullLoader):
    """Also reads `None`, and YAML 1.2's floats such as `2e-4`. Both are strings in PyYAML's YAML 1.1."""


_YamlLoader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile("None$"), ["N"])
_YamlLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\.\d+|\d+(\.\d*)?)[eE][-+]?\d+$"), list("-+.0123456789")
)


def list_shipped_configs() -> list[str]:
    """Return the names of the shipped configs, such as `cut/cut_horse2zebra`, in alphabetical order."""
    names = (
        path.relative_to(SHIPPED_CONFIG_DIRECTORY).with_suffix("") for path in SHIPPED_CONFIG_DIRECTORY.rglob("*.py")
    )
    return sorted(name.as_posix() for name in names if not name.parts[0].startswith("_"))


def find_config(name: str | Path) -> Path:
    """Return the file of the config `name`, which is a path or the name of a shipped config."""
    path = Path(name).expanduser()
    shipped_name = str(name).removeprefix("configs/").removesuffix(".py")
    for candidate in (path, SHIPPED_CONFIG_DIRECTORY / f"{shipped_name}.py"):
        if candidate.is_file():
            return candidate
    message = str(create_missing_path_error("config", path))
    if "Did you mean" not in message:
        message += f" {format_suggestion(shipped_name, list_shipped_configs())}"
    raise UserError(message)


def read_config(path: Path) -> Config:
    """Return the config in the file `path`, merged over its bases. Its `text` has the source of all those files."""
    sources: list[str] = []
    try:
        values = _read_with_bases(Path(os.path.abspath(path)), sources)
        return Config(values, cfg_text="\n".join(sources), filename=path)
    except UserError:
        raise
    except Exception as error:  # A Python config can raise any exception.
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        location = f"'{frames[0].filename}', line {frames[0].lineno}" if frames else f"'{path}'"
        raise UserError(f"Cannot read the config {location}: {type(error).__name__}: {error}") from None


def _read_with_bases(path: Path, sources: list[str], descendants: tuple[Path, ...] = ()) -> dict[str, Any]:
    """Return the merged values of `path`, and append the text of each file to `sources`."""
    if path in descendants:
        raise UserError(f"The config '{path}' inherits from itself.")
    text = path.read_text(encoding="utf-8-sig")
    source = _expand_templates(text, path)
    if path.suffix == ".py":
        module = ast.parse(source, path)
        base_names = _pop_base_assignment(module, path)
    elif path.suffix in (".json", ".yaml", ".yml"):
        values = json.loads(source) if path.suffix == ".json" else yaml.load(source, _YamlLoader)
        base_names = values.pop("_base_", [])
    else:
        raise UserError(f"The config '{path}' must end in .py, .json, .yaml or .yml.")

    base = ConfigDict()
    for name in [base_names] if isinstance(base_names, str) else base_names:
        inherited = _read_with_bases(_find_base(name, path), sources, (*descendants, path))
        if duplicates := sorted(base.keys() & inherited.keys()):
            raise UserError(f"Two bases of the config '{path}' both set {', '.join(duplicates)}.")
        base.update(ConfigDict(inherited))
    sources.append(text)

    if path.suffix == ".py":
        namespace: dict[str, Any] = dict(_base_=base)
        exec(compile(module, path, "exec"), namespace)
        values = {key: value for key, value in namespace.items() if not isinstance(value, FunctionType | ModuleType)}
    values = {key: value for key, value in values.items() if key != "_base_" and not key.startswith("__")}
    values = _resolve_base_references(values, base)
    if isinstance(values.get("train_cfg"), dict) and values["train_cfg"].get("max_epochs") is not None:
        # `max_iters` takes precedence over `max_epochs`, so an inherited one is removed.
        (base.get("train_cfg") or {}).pop("max_iters", None)
    return _merge_dicts(values, base)


def _pop_base_assignment(module: ast.Module, path: Path) -> Any:
    """Remove the statement `_base_ = ...` from `module`, and return its value."""
    for statement in module.body:
        match statement:
            case ast.Assign([ast.Name("_base_")], value):
                module.body.remove(statement)
                return eval(compile(ast.Expression(value), path, "eval"), {})
            case ast.With([ast.withitem(ast.Call(ast.Name("read_base")))]):
                raise UserError(f"The config '{path}' uses read_base(). Name its bases with _base_ = [...] instead.")
    return []


def _find_base(name: str, child_path: Path) -> Path:
    if name.startswith(_SHIPPED_PREFIX):
        return Path(os.path.abspath(find_config(name.removeprefix(_SHIPPED_PREFIX))))
    if "::" in name:
        raise UserError(f"The base '{name}' is in another package. Use a path, or '{_SHIPPED_PREFIX}' and a name.")
    if not (path := Path(os.path.abspath(child_path.parent / name))).is_file():
        raise create_missing_path_error("base config", path)
    return path


def _expand_templates(text: str, path: Path) -> str:
    """Replace mmengine's `{{fileDirname}}` and the like, `{{$VARIABLE:default}}` and `{{_base_.key}}` in `text`."""
    path_parts = dict(
        fileDirname=path.parent.as_posix(),
        fileBasename=path.name,
        fileBasenameNoExtension=path.stem,
        fileExtname=path.suffix,
    )

    def read_variable(match: re.Match[str]) -> str:
        if not (value := os.environ.get(match["name"], match["default"])):
            raise UserError(f"The config '{path}' requires the environment variable {match['name']}.")
        return value

    text = re.sub(r"{{\s*(\w+)\s*}}", lambda match: path_parts.get(match[1], match[0]), text)
    text = re.sub(r"""{{["']?\s*\$(?P<name>\w+)\s*:\s*(?P<default>\S*?)\s*["']?}}""", read_variable, text)
    return re.sub(r"{{\s*_base_\.([\w.]+)\s*}}", rf'"{_BASE_REFERENCE}\1"', text)


def _resolve_base_references(node: Any, base: Mapping[str, Any]) -> Any:
    """Return a copy of `node` in which each `{{_base_.key}}` has its value."""
    if isinstance(node, str) and node.startswith(_BASE_REFERENCE):
        return copy.deepcopy(reduce(getitem, node.removeprefix(_BASE_REFERENCE).split("."), base))
    if isinstance(node, dict):
        return {key: _resolve_base_references(value, base) for key, value in node.items()}
    if type(node) in (list, tuple):
        return type(node)(_resolve_base_references(item, base) for item in node)
    return node


def _merge_dicts(child: dict[str, Any], base: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` updated recursively by `child`. A dict with `_delete_=True` replaces the base's dict."""
    merged = dict(base)
    for key, value in child.items():
        if isinstance(value, dict) and not isinstance(base.get(key), dict):
            # A metric that a base disabled goes last, so that it does not become the score that selects best.pth.
            merged.pop(key, None)
        is_merged = isinstance(value, dict) and isinstance(base.get(key), dict) and not value.pop("_delete_", False)
        merged[key] = _merge_dicts(value, base[key]) if is_merged else value
    return merged
