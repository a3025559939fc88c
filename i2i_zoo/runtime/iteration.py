"""Substitutes for a step's `iteration` argument, which reveal the branches that the step takes on it."""

import operator
from collections.abc import Callable, Iterable
from functools import partialmethod, reduce
from typing import Any, NamedTuple, Self


class Condition(NamedTuple):
    """The `result` of `compare(iteration % moduli[0] % ..., operand)`."""

    moduli: tuple[int, ...]
    compare: Callable[[int, Any], bool]
    operand: Any
    result: bool

    def holds_for(self, iteration: int) -> bool:
        """Return whether `iteration` gives the same result."""
        return self.compare(reduce(operator.mod, self.moduli, iteration), self.operand) == self.result


def can_recur(conditions: Iterable[Condition], iteration: int) -> bool:
    """Return False if `iteration` has passed a threshold in `conditions`, so that no later step can meet them."""
    return all(
        condition.moduli or condition.compare in (operator.eq, operator.ne) or condition.holds_for(iteration)
        for condition in conditions
    )


class SymbolicIteration:
    """Supports comparisons and `%`, and collects them. Any other use raises an error, since a graph would fix it.

    Args:
        value: The iteration, or its remainder.
        conditions: Receives each comparison.
        moduli: Those that were applied to the iteration to give `value`.
    """

    def __init__(self, value: int, conditions: list[Condition], moduli: tuple[int, ...] = ()) -> None:
        self._value, self._conditions, self._moduli = value, conditions, moduli

    def _compare(self, compare: Callable[[int, Any], bool], operand: Any) -> bool:
        result = compare(self._value, operand)
        self._conditions.append(Condition(self._moduli, compare, operand, result))
        return result

    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(  # type: ignore[assignment]
        partialmethod, [_compare] * 6, [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
    )

    def __bool__(self) -> bool:
        return self._compare(operator.ne, 0)

    def __mod__(self, modulus: int) -> Self:
        return type(self)(self._value % modulus, self._conditions, (*self._moduli, modulus))


class ObservedIteration(SymbolicIteration, int):  # type: ignore[misc]
    """A `SymbolicIteration` that is also an integer in every other use, for eager steps."""

    def __new__(cls, value: int, *arguments: Any) -> Self:
        return int.__new__(cls, value)

    __hash__ = int.__hash__
