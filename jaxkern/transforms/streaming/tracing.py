"""Traces a network for one clip of any length."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax
from jax.core import ShapedArray

from jaxkern._core.primitive import KEEPS_OPS
from jaxkern.transforms.streaming.timeline import SYMBOL, Timeline, find_period

LONG = 10**7  # frames. The network's own comparisons of sizes are settled as for a clip this long.
ROUND = 2**12 * 3**4 * 5**3 * 7**2 * 11 * 13  # frames that any usual strides divide

Network = Callable[[Any], Any]


def trace_network(network: Network, frame: ShapedArray) -> tuple[Any, Timeline]:
    """The jaxpr for `[1, T, *frame.shape]`. If the network takes only multiples of some length, T
    is one of those."""

    def trace(frames: Any) -> Any:
        spec = frame.sharding.spec
        sharding = frame.sharding.update(spec=spec.update(partitions=(None, None, *spec)))
        with KEEPS_OPS(True):
            return jax.make_jaxpr(lambda x: _one_array(network(x)))(
                frame.update(shape=(1, frames, *frame.shape), sharding=sharding)
            )

    def trace_symbol(unit: int, *identities: str) -> Any:
        return trace(unit * _symbol(*identities, f"{SYMBOL} >= {-(-LONG // unit)}"))

    try:
        jaxpr, unit = trace_symbol(1), 1
    except Exception as error:
        error.add_note("streaming traces f on a clip whose length is a symbol, as jax.export does.")
        if not (rounded := _unless_refused(trace_symbol, ROUND)):
            raise
        period = find_period(rounded, ROUND)
        ragged = {period * 100 + spare for spare in (1, period // 2, period - 1) if spare % period}
        if any(_unless_refused(trace, frames) for frames in ragged):
            unit, identities = 1, _rounding_identities(period)
        else:
            unit, identities = period, []
        if not (jaxpr := _unless_refused(trace_symbol, unit, *identities)):
            raise
    return jaxpr, Timeline(jaxpr, unit)


@cache
def _symbol(*constraints: str) -> Any:
    """With the same symbol, a network's jitted parts are not traced again for each step's shape."""
    return jax.export.symbolic_shape(SYMBOL, constraints=constraints)[0]


def _one_array(result: Any) -> Any:
    if not hasattr(result, "shape"):
        raise TypeError(f"f must return one array, got {type(result).__name__}")
    return result


def _unless_refused(trace: Callable[..., Any], *arguments: Any) -> Any:
    """A network may refuse a length with an error of any type."""
    try:
        return trace(*arguments)
    except Exception:
        return None


def _rounding_identities(period: int) -> list[str]:
    """Without these, JAX cannot tell that `T + -T % n` and `T - T % n` are multiples of n."""
    return [
        identity
        for n in range(2, period + 1)
        if period % n == 0
        for identity in (
            f"mod(-{SYMBOL}, {n}) == {n} * floordiv({SYMBOL} + {n - 1}, {n}) - {SYMBOL}",
            f"mod({SYMBOL}, {n}) == {SYMBOL} - {n} * floordiv({SYMBOL}, {n})",
        )
    ]
