"""Which axes a kernel needs whole, and which arrays belong to all of its rows."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class Core(NamedTuple):
    """As in a generalised ufunc, the core axes are those that a kernel needs whole. The others are
    independent, and each position along them is a row. Arrays may differ in their core's rank.

    Attributes:
        before, after: The number of independent axes on either side of the core.
    """

    before: int
    after: int

    @classmethod
    def of(cls, rank: int, last: int | None, span: int) -> "Core":
        """`span` axes, up to the one that is `last` when counted from the end."""
        return cls(rank, 0) if last is None else cls(rank + last + 1 - span, -1 - last)

    def axes(self, rank: int) -> range:
        return range(self.before, rank - self.after)

    def others(self, values: Sequence[T]) -> list[T]:
        """Of one value for each axis, those of the independent axes."""
        return [*values[: self.before], *values[len(values) - self.after :]]


class Weights(NamedTuple):
    """The arrays of a call that belong to all rows at once. They may have any rank.

    Attributes:
        operands: Those that every row reads, and that the kernel needs whole.
        sums: The results that add up all rows, such as those operands' cotangents.
    """

    operands: Collection[int] = ()
    sums: Collection[int] = ()


def without(arrays: Sequence[Any], positions: Collection[int]) -> list[Any]:
    return [array for index, array in enumerate(arrays) if index not in positions]
