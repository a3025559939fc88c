"""Temporary changes to an object's attributes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def override_attribute(target: Any, name: str, value: Any) -> Iterator[None]:
    """Set the existing attribute `name` of `target` to `value` inside this context, and then restore it."""
    previous_value = getattr(target, name)
    setattr(target, name, value)
    try:
        yield
    finally:
        setattr(target, name, previous_value)
