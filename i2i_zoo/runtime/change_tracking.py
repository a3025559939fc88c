"""Detecting, on every step, whether any Python value that a captured step could have read has changed."""

import operator
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

_CONTAINERS = (dict, list, tuple, deque)


class Snapshot:
    """The entries of some dicts and of the containers inside them, in flat lists that compare at C speed.

    Args:
        roots: Each dict, with the keys to ignore in it.
    """

    def __init__(self, roots: Iterable[tuple[Mapping[str, Any], Collection[str]]]) -> None:
        self.containers: list[Any] = []
        self.parents: list[Any] = []
        self.keys: list[Any] = []
        for root, ignored_keys in roots:
            self._add_container(root, ignored_keys)
        self.lengths = list(map(len, self.containers))
        self.values = list(self._iterate_values())

    def _add_container(self, container: Any, ignored_keys: Collection[str] = ()) -> None:
        self.containers.append(container)
        for key, value in container.items() if isinstance(container, Mapping) else enumerate(container):
            if key not in ignored_keys:
                self.parents.append(container)
                self.keys.append(key)
                if isinstance(value, _CONTAINERS) and not _is_constant(value):
                    self._add_container(value)

    def _iterate_values(self) -> Iterator[Any]:
        return map(operator.getitem, self.parents, self.keys)

    def has_changed(self) -> bool:
        """Compares numbers, strings and tuples of those by value, and all else, tensors too, by identity."""
        if list(map(len, self.containers)) != self.lengths:
            return True
        try:
            if all(map(operator.is_, self._iterate_values(), self.values)):
                return False
            values = list(self._iterate_values())
        except KeyError:
            return True
        pairs = zip(values, self.values, strict=True)
        return not all(new is old or (_is_constant(new) and _is_constant(old) and new == old) for new, old in pairs)


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if isinstance(value, tuple) else isinstance(value, int | float | str)
