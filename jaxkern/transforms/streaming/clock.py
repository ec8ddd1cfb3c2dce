"""Where one row is in its stream. Every count in it is bounded, however long the stream runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxkern.transforms.streaming.signal import Span, Timing

EPOCH = 2**20  # steps. Past that, float32 is too coarse for the angle of a position.
MAX_STEPS = 2**29  # of any signal, in a chunk or in the horizon


@dataclass(frozen=True, eq=False)
class Positions:
    """Some steps of a signal, each number `epoch * EPOCH + offset`."""

    epoch: Array
    offset: Array

    def astype(self, dtype: DTypeLike) -> Array:
        """32-bit integers that would overflow go back by 2³⁰."""
        if jnp.issubdtype(dtype, jnp.integer) and np.dtype(dtype).itemsize < 8:
            half = 2**30 // EPOCH
            epoch = jnp.where(self.epoch < half, self.epoch, half + self.epoch % half)
            return (epoch * EPOCH + self.offset).astype(dtype)
        wide = dtype if np.dtype(dtype).itemsize >= 4 else jnp.float32
        return (self.epoch.astype(wide) * EPOCH + self.offset.astype(wide)).astype(dtype)


@dataclass(frozen=True)
class ClockLayout:
    """What a row's clock holds, as int32. All zeros is a new stream.

    First are its position, and one more than its total frames once it has ended. Those two move
    back together, so that they stay near the `horizon`. Then come the oldest step of each slot's
    ring, and the epoch and offset of each rate.

    Attributes:
        horizon: The frames after which no signal sees the stream's start.
        drained: The position from which every result is past the end.
        slots: For each, its signal's timing, its window's lag, and the steps that it keeps.
        rates: Of the signals that count their steps.
    """

    period: int
    horizon: int
    drained: int
    slots: Sequence[tuple[Timing, int, int]]
    rates: Sequence[Fraction]

    @property
    def size(self) -> int:
        return 2 + len(self.slots) + 2 * len(self.rates)


class Turn(NamedTuple):
    """What a step is told of one row. The last two are for a state that is a pool.

    Attributes:
        length: The real frames.
        advance: The frames by which the row advances, where that need not be the whole chunk.
        row: Its place in the state.
    """

    reset: Array
    length: Array
    advance: Array | None = None
    row: Array | None = None


class Clock:
    """For one chunk of so many `frames`."""

    def __init__(self, layout: ClockLayout, state: Array, frames: int, turn: Turn) -> None:
        self._layout, self.frames, self._row = layout, frames, turn.row
        self._count: Any = frames if turn.advance is None else turn.advance
        state = jnp.where(turn.reset, 0, state)
        self._position, total = state[0], state[1] - 1
        self._has_ended = (total >= 0) | (turn.length < self._count)
        # An open stream emits only steps that would exist if it ended with this chunk.
        length = turn.length.clip(0, self._count)
        self._total = jnp.where(total >= 0, total, self._position + length)
        self._oldest, counts = jnp.split(state[2:], [len(layout.slots)])
        self._counts = counts.reshape(-1, 2)
        self.positions = cache(self._positions)

    @property
    def is_pooled(self) -> bool:
        return self._row is not None

    @property
    def real_frames(self) -> Array:
        """Of this chunk. It is negative after the end."""
        return self._total - self._position

    def bounds(self, timing: Timing, span: Span) -> tuple[Array, Array]:
        """Where the signal begins and ends, in an array of that span."""
        begin, end = self._bounds([timing], [span.lag])
        return begin[0], end[0]

    def advances(self, rates: Sequence[Fraction]) -> Any:
        """The steps by which this row's signals of those rates move on."""
        period = self._layout.period
        return self._count // period * _integers([period * rate for rate in rates])

    def readings(self) -> Array:
        """`[slots, readings]`, in the order that a `Slot` reads them."""
        timings, lags, _ = zip(*self._layout.slots, strict=True)
        columns = [*self._bounds(timings, lags), self._oldest]
        if self._row is not None:
            advances = self.advances([timing.rate for timing in timings])
            columns += [advances, jnp.broadcast_to(self._row, advances.shape)]
        return jnp.stack(columns, 1)

    def next_state(self) -> Array:
        layout = self._layout
        excess = jnp.maximum(self._total - layout.horizon, 0) // layout.period * layout.period
        position = jnp.minimum(self._position + self._count - excess, layout.drained)
        total = jnp.where(self._has_ended, self._total - excess + 1, 0)
        parts = [position[None], total[None]]
        # Under `shard_map`, an empty constant crashes the compiler of JAX 0.11.
        if layout.slots:
            advances = self.advances([timing.rate for timing, _, _ in layout.slots])
            sizes = _integers([max(kept, 1) for _, _, kept in layout.slots])
            parts.append((self._oldest + advances) % sizes)
        if layout.rates:
            epochs, offsets = self._counts.T
            offsets += self.advances(layout.rates)
            parts.append(jnp.stack([epochs + offsets // EPOCH, offsets % EPOCH], 1).ravel())
        return jnp.concatenate(parts)

    def _positions(self, rate: Fraction, span: Span) -> Positions:
        epoch, offset = self._counts[self._layout.rates.index(rate)]
        steps = offset + jnp.arange(
            -span.lag, int(self.frames * rate) - span.delay, dtype=jnp.int32
        )
        return Positions(epoch + steps // EPOCH, steps % EPOCH)

    def _bounds(self, timings: Sequence[Timing], lags: Sequence[int]) -> tuple[Array, Array]:
        """A length is its steps for the whole periods, and a rest that repeats in a long clip."""
        period = self._layout.period
        growth = _integers([timing.steps(period) for timing in timings])
        lengths = np.stack([timing.lengths for timing in timings], 1)
        rests = lengths - np.arange(len(lengths))[:, None] // period * growth
        changes = np.flatnonzero((rests[period:] != rests[:-period]).any(1))
        settled = (changes[-1] // period + 1) * period if changes.size else 0
        table = jnp.asarray(rests[: settled + period], jnp.int32)
        if len(table) > 1:
            row = jnp.minimum(self._total, int(settled) + self._total % period)
            rest = table.at[row].get(mode="promise_in_bounds")
        else:
            rest = table[0]
        begin = _integers(lags) - self._position // period * growth
        return begin, begin + self._total // period * growth + rest


def _integers(values: Sequence[int | Fraction]) -> np.ndarray:
    return np.array(list(map(int, values)), np.int32)
