"""Naming files in results that are meant to be shared."""

import os
from pathlib import Path
from typing import Any


def describe_path(path: str | Path) -> str:
    """Return a label for `path` that is never absolute, and does not reveal the home directory.

    It is relative to the current directory if `path` is inside it, and otherwise has the last two components of `path`.
    """
    absolute, home = Path(os.path.abspath(os.path.expanduser(path))), Path(os.path.expanduser("~"))
    # From the home directory's parents, a relative path would contain the user's name.
    if absolute.is_relative_to(Path.cwd()) and Path.cwd() not in home.parents:
        return absolute.relative_to(Path.cwd()).as_posix()
    relative = absolute.relative_to(home if absolute.is_relative_to(home) else absolute.anchor)
    return Path(*relative.parts[-2:]).as_posix()


def shorten_absolute_path(value: Any) -> Any:
    """Return `describe_path(value)` if `value` is an absolute path, and otherwise `value` itself."""
    return describe_path(value) if os.path.isabs(str(value)) else value
