"""Reads the sizes of a program that was traced for a clip of symbolic length."""

import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params

SYMBOL = "T"
VERY_LONG = 10**30  # a clip for which every comparison of sizes has settled


class Unstreamable(Exception):
    """A rule raises it with the reason. The reader adds the equation's source line."""


def time_axis(shape: tuple[Any, ...]) -> int:
    """The one whose size depends on the clip's."""
    axes = [axis for axis, size in enumerate(shape) if jax.export.is_symbolic_dim(size)]
    if not axes:
        raise Unstreamable("its result has no time axis, so it joins the steps of the whole clip")
    if len(axes) > 1:
        raise Unstreamable(
            "it joins every step to every other. For attention, use sliding_window_attention"
        )
    return axes[0]


class Timeline:
    """What each size is for every clip length.

    Past some length, one more period of frames adds the same steps to a size each time. So a table
    of the lengths up to there, and for two more periods, says everything.

    Args:
        unit: The frames that the symbol counts. Other lengths are rounded up.

    Attributes:
        period: The fewest frames that give every signal a whole number of steps.
    """

    def __init__(self, jaxpr: Any, unit: int) -> None:
        self.unit = unit
        trends = {size: _trend(size, unit) for size in _symbolic_sizes(jaxpr)}
        self.period = math.lcm(unit, *(period for _, period in trends.values()))
        growing = [size for size, (rate, _) in trends.items() if rate and rate > 0]
        self._frames = np.arange(2 * self.period)
        while any(self.settled(self.table(size)).min() < 1 for size in growing):
            self._frames = np.arange(2 * len(self._frames))

    def rate(self, size: Any) -> Fraction:
        """Its steps for each frame."""
        rate, _ = _trend(str(size), self.unit)
        if not rate or rate < 0:
            raise Unstreamable(f"its {size} steps do not grow in proportion to the clip's")
        return rate

    def table(self, size: Any) -> np.ndarray:
        """By the clip's frames. For a short clip it may be negative, where JAX would give 0."""
        units = -(-self._frames // self.unit)
        return np.broadcast_to(_evaluate(str(size), units, np.floor_divide, np.mod), units.shape)

    def settled(self, table: np.ndarray) -> np.ndarray:
        """Its last period, which starts on a multiple of one."""
        return table[-self.period :]

    def constant(self, size: Any) -> int | None:
        """Its value, if that is the same for all long clips."""
        if not jax.export.is_symbolic_dim(size):
            return int(size)
        values = self.settled(self.table(size))
        is_flat = _trend(str(size), self.unit)[0] == 0 and values.min() == values.max()
        return int(values[0]) if is_flat else None


def find_period(jaxpr: Any, unit: int) -> int:
    """As `Timeline.period` would be with a unit of 1."""
    return math.lcm(*(_trend(size, unit)[1] for size in _symbolic_sizes(jaxpr)))


def _symbolic_sizes(jaxpr: Any) -> Iterable[str]:
    def within(jaxpr: Any) -> Iterator[Any]:
        for var in (*jaxpr.invars, *(var for eqn in jaxpr.eqns for var in eqn.outvars)):
            yield from filter(jax.export.is_symbolic_dim, getattr(var.aval, "shape", ()))
        for eqn in jaxpr.eqns:
            for inner in jaxprs_in_params(eqn.params):
                yield from within(inner)

    return set(map(str, set(within(jaxpr.jaxpr))))


@cache
def _trend(size: str, unit: int) -> tuple[Fraction | None, int]:
    """Its growth for each frame, if that is steady, and the period of its rounding."""
    periods = [1]

    def divide(values: Any, divisor: Any) -> Any:
        quotients = values / divisor
        periods.append(Fraction(np.ravel(np.diff(np.broadcast_to(quotients, 3)))[0]).denominator)
        return quotients

    units = np.array([Fraction(VERY_LONG + frames, unit) for frames in range(3)])
    first, second = np.diff(_evaluate(size, units, divide, lambda *pair: 0 * divide(*pair)))
    if first != second:
        return None, 1
    return Fraction(first), math.lcm(Fraction(first).denominator, *periods)


def _evaluate(size: str, symbol: Any, floordiv: Any, mod: Any) -> Any:
    """A size's text is the one public form of its formula: `symbolic_shape` parses it."""
    names = {"floordiv": floordiv, "mod": mod, "max": np.maximum, "min": np.minimum}
    return eval(size.replace("^", "**"), {"__builtins__": {}, SYMBOL: symbol, **names})
