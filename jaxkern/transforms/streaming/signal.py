"""A network as stages that pass chunks of signals to each other.

When a row has had `position` frames and gets `n` more, a signal of some rate advances by `n * rate`
steps. A `Span` says which of its steps an array then holds. Those outside the signal, before its
start or past its end, hold anything.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkern.ops.conv.window import Window
from jaxkern.transforms.streaming.timeline import Timeline, Unstreamable, time_axis

if TYPE_CHECKING:
    from jaxkern.transforms.streaming.clock import Positions
    from jaxkern.transforms.streaming.run import Chunk


class Span(NamedTuple):
    """From step `position * rate - lag`, up to step `(position + n) * rate - delay`."""

    lag: int
    delay: int

    def before(self, w: Window) -> "Span":
        """The steps of a window's input that these steps of its result join."""
        last = (w.reach - w.before - (self.delay + 1) * w.stride) // w.upsampling
        return Span((self.lag * w.stride + w.before) // w.upsampling, -1 - last)


@dataclass(frozen=True, eq=False)
class Timing:
    """When a signal's steps are known.

    Attributes:
        size: Its steps, as JAX traced them for a long clip.
        delay: The least that a span can have. It is negative after padding on the left.
        warm_up: The frames for which even its first step is unknown, as if it reflects later ones.
        lengths: Its steps for each clip in the timeline's table.
    """

    timeline: Timeline
    size: Any
    delay: int
    warm_up: int
    lengths: np.ndarray

    @classmethod
    def of_size(cls, timeline: Timeline, size: Any) -> "Timing":
        """That of a signal which waits for nothing but to learn that a step exists."""
        lengths, rate = timeline.table(size), timeline.rate(size)
        frames = len(lengths) - timeline.period
        return cls(timeline, size, int(frames * rate) - int(lengths[frames]), 0, lengths.clip(0))

    @property
    def rate(self) -> Fraction:
        return self.timeline.rate(self.size)

    @property
    def lag(self) -> int:
        """That of its chunks. It is the least with which every step is right in one of them. Where
        it exceeds the delay, the steps between are computed again in the next."""
        return max(self.delay, self.steps(self.warm_up))

    def steps(self, frames: int) -> int:
        return int(frames * self.rate)

    def frames_for(self, steps: int) -> int:
        """The fewest whole periods of frames that have so many steps."""
        return math.ceil(steps / self.rate / self.timeline.period) * self.timeline.period

    def after(self, w: Window, size: Any) -> "Timing":
        """That of a window's result, which has that size."""
        own = Timing.of_size(self.timeline, size)
        if own.rate * w.stride != self.rate * w.upsampling:
            raise Unstreamable("which steps it takes depends on the clip's length")
        # Where a short clip has left this signal empty, its size is below zero, and misleads.
        sizes = self.timeline.table(self.size)
        growth = self.timeline.settled(own.lengths * w.stride - sizes * w.upsampling).max()
        grown = (self.lengths * w.upsampling + growth) // w.stride
        lengths = np.where(self.lengths == sizes, own.lengths, grown.clip(0))
        delay = (self.delay * w.upsampling + w.reach - w.before) // w.stride
        return replace(own, delay=max(delay, own.delay), warm_up=self.warm_up, lengths=lengths)

    def unless_empty(self, source: "Timing", steps: int | None) -> "Timing":
        """With so many steps where the source has none, if that is given."""
        if steps is None:
            return self
        return replace(self, lengths=np.where(source.lengths, self.lengths, max(steps, 0)))


class Memory(NamedTuple):
    """The steps of its first input that a stage keeps for itself, in a slot of the state."""

    kept: int
    width: int
    dtype: Any


@dataclass(eq=False)
class Signal:
    """An array of the network that has a time axis.

    Attributes:
        aval: Its type for one clip.
        stage: The one that computes it. The network's input has none.
        generate: In place of a stage, if it depends only on the steps' positions: its value at any.
        degree: Of such a signal, as a polynomial of the position.
    """

    aval: Any
    timing: Timing
    stage: "Stage | None" = None
    generate: "Callable[[Positions], Array] | None" = None
    degree: float = math.inf

    @property
    def axis(self) -> int:
        return time_axis(self.aval.shape)

    @property
    def step_shape(self) -> tuple[int, ...]:
        return self.aval.shape[: self.axis] + self.aval.shape[self.axis + 1 :]

    @property
    def width(self) -> int:
        return math.prod(self.step_shape)

    def shape(self, steps: Any) -> tuple[Any, ...]:
        return (*self.aval.shape[: self.axis], steps, *self.aval.shape[self.axis + 1 :])

    def as_steps(self, array: Array) -> Array:
        """`[steps, width]`, as the state keeps them."""
        return jnp.moveaxis(array, self.axis, 0).reshape(array.shape[self.axis], self.width)

    def from_steps(self, steps: Array) -> Array:
        return jnp.moveaxis(steps.reshape(len(steps), *self.step_shape), 0, self.axis)


@dataclass(eq=False)
class Stage:
    """One step of the work on a chunk. Its results have one timing, and so do its inputs' arrays.

    Attributes:
        run: Takes the `Chunk` and an array for each input, and returns one for each result.
        needs: The inputs' span, from that of the results.
        needs_zeros: Whether the inputs' steps outside their signals must be zeros.
        takes_more: Whether its one input may come with more steps than it needs.
        carries: The types of what it hands to its own next run, apart from any `memory`.
        is_finite: Whether its results are finite outside the signal too, if they are within it.
    """

    inputs: Sequence[Signal]
    run: Callable[..., Sequence[Array]]
    needs: Callable[[Span], Span] = lambda span: span
    needs_zeros: bool = False
    takes_more: bool = False
    memory: Memory | None = None
    carries: Sequence[Any] = ()
    is_finite: bool = False
    outputs: list[Signal] = field(default_factory=list)
    index: int = field(default_factory=itertools.count().__next__)  # after those of its inputs

    def results(self, timing: Timing, *avals: Any) -> list[Signal]:
        self.outputs = [Signal(aval, timing, self) for aval in avals]
        return self.outputs


def along(vector: Array, axis: int, rank: int) -> Array:
    """With the axes of size 1 that put it on that axis."""
    return jnp.expand_dims(vector, [n for n in range(rank) if n != axis])


def aligned(signals: Sequence[Signal]) -> Timing:
    """The timing at which all are known. They have one size."""
    timings = [each.timing for each in sorted(signals, key=lambda each: bool(each.generate))]
    if any(each.size != timings[0].size for each in timings):
        raise Unstreamable("its operands have different lengths")
    return replace(
        timings[0],
        delay=max(each.delay for each in timings),
        warm_up=max(each.warm_up for each in timings),
    )


def windowed(
    x: Signal,
    window: Window,
    aval: Any,
    f: "Callable[[Chunk, Array, Window], Array]",
    *,
    if_empty: int | None = None,
    **options: Any,
) -> Signal:
    """A stage whose steps each join a window of x's.

    Args:
        f: Its last argument is the window between the array that it is given, and its result.
        if_empty: The result's steps where x has none, if its size does not tell.
        options: For the `Stage`.
    """

    def run(chunk: "Chunk", array: Array) -> list[Array]:
        before = (
            chunk.span.lag * window.stride + window.before - chunk.source.lag * window.upsampling
        )
        return [f(chunk, array, replace(window, before=before))]

    timing = x.timing.after(window, aval.shape[time_axis(aval.shape)])
    timing = timing.unless_empty(x.timing, if_empty)
    options.setdefault("needs", lambda span: span.before(window))
    return Stage([x], run, **options).results(timing, aval)[0]
