"""Decides which steps each stage computes and what the state keeps, and runs one row's chunk."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkern.ops.history import join_history
from jaxkern.ops.history.slot import Slot
from jaxkern.transforms.streaming.clock import MAX_STEPS, Clock, ClockLayout
from jaxkern.transforms.streaming.signal import Memory, Signal, Span, Stage, Timing

SLOT_ALIGNMENT = 64  # elements, so that a slot starts on a line of the cache
READINGS = 3  # of the clock, for each slot

State = dict[str, Array]


class Plan:
    """Works back from the result: each stage says what it needs, and each signal keeps the most
    that any reader needs from before its chunk.

    Attributes:
        spans: That of each signal's chunk.
        memories: What each signal keeps for its readers, and each stage for itself.
        offsets: Where each memory and each carry lies in its array of the state.
        state: The types of one row's.
    """

    def __init__(self, x: Signal, y: Signal, rates: Sequence[Any]) -> None:
        self.x, self.y, self.delay = x, y, y.timing.lag
        self.stages = sorted(_find_stages(y), key=lambda stage: stage.index)
        self.spans: dict[Signal, Span] = {}
        self.memories: dict[Signal | Stage, Memory] = {}
        self._choose_spans()

        sizes: Counter[tuple[str, Any]] = Counter()
        self.offsets: dict[Any, int] = {}
        for owner, (kept, width, dtype) in self.memories.items():
            self.offsets[owner] = sizes[key := (history_name(dtype), dtype)]
            sizes[key] += -(-max(kept * width, 1) // SLOT_ALIGNMENT) * SLOT_ALIGNMENT
        for stage in self.stages:
            for carry in stage.carries:
                sizes[carry_name(carry.dtype), carry.dtype] += math.prod(carry.shape)
        self.clock = self._lay_out_clock(rates)
        sizes["clock", np.dtype(np.int32)] = self.clock.size
        self.state = {name: jax.ShapeDtypeStruct((n,), dtype) for (name, dtype), n in sizes.items()}

    def check_frames(self, frames: int) -> None:
        rate = max(signal.timing.rate for signal in (self.x, self.y, *self.spans))
        if (steps := (self.clock.drained + frames) * rate) > MAX_STEPS:
            raise ValueError(
                f"a chunk of {frames} frames and its context have {steps} steps at the network's "
                f"highest rate. The most is {MAX_STEPS}."
            )

    def run(self, state: State, x: Array, reset: Array, length: Array) -> tuple[State, Array]:
        """x is `[frames, ...]`."""
        return _Run(self, state, Clock(self.clock, state["clock"], len(x), reset, length))(x)

    def _choose_spans(self) -> None:
        wanted = {self.y: Span(self.delay, self.delay)}

        def settle(signals: Sequence[Signal]) -> Span:
            """The signals are one stage's results."""
            lag, asked = signals[0].timing.lag, [each for each in signals if each in wanted]
            span = Span(lag, min(lag, *(wanted[each].delay for each in asked)))
            for signal in signals:
                self.spans[signal] = span
                if signal in wanted and wanted[signal].lag > lag:
                    width = math.prod(signal.step_shape)
                    self.memories[signal] = Memory(
                        wanted[signal].lag - lag, width, signal.aval.dtype
                    )
            return span

        for stage in reversed(self.stages):
            lag, delay = stage.needs(settle(stage.outputs))
            for signal in stage.inputs:
                other = wanted.get(signal, Span(lag, delay))
                wanted[signal] = Span(max(lag, other.lag), min(delay, other.delay))
            if stage.memory:
                self.memories[stage] = stage.memory
        if self.x in wanted:
            settle([self.x])

    def _lay_out_clock(self, rates: Sequence[Any]) -> ClockLayout:
        slots, reads = [], [(self.y.timing, self.delay)]
        for stage in self.stages:
            source = stage.needs(self.spans[stage.outputs[0]])
            reads += [(signal.timing, source.lag) for signal in stage.inputs]
        for owner, (kept, _, _) in self.memories.items():
            if isinstance(owner, Signal):
                timing, lag = owner.timing, owner.timing.lag
            else:
                timing, lag = owner.inputs[0].timing, owner.needs(self.spans[owner.outputs[0]]).lag
            slots.append((timing, lag + kept, kept))
        reads += [(timing, lag) for timing, lag, _ in slots]

        # Padding reads as far into a signal as it reads back, which the factor of 2 allows for.
        y, period = self.y.timing, self.y.timing.timeline.period
        horizon = max(len(y.lengths), *(2 * timing.frames_for(lag) for timing, lag in reads))
        longest = int(y.lengths.max()) + y.steps(horizon + period)
        return ClockLayout(period, horizon, y.frames_for(longest + self.delay), slots, rates)


def history_name(dtype: Any) -> str:
    return f"history_{dtype}"


def carry_name(dtype: Any) -> str:
    return f"carry_{dtype}"


def _find_stages(y: Signal) -> set[Stage]:
    found, pending = set(), [y]
    while pending:
        if (stage := pending.pop().stage) and stage not in found:
            found.add(stage)
            pending += stage.inputs
    return found


def as_steps(array: Array, axis: int) -> Array:
    """`[steps, width]`. Where that moves no element, it is only a reshape."""
    steps, width = array.shape[axis], math.prod(array.shape[:axis] + array.shape[axis + 1 :])
    is_outermost = math.prod(array.shape[:axis]) == 1
    return (array if is_outermost else jnp.moveaxis(array, axis, 0)).reshape(steps, width)


def from_steps(steps: Array, signal: Signal) -> Array:
    if math.prod(signal.step_shape[: signal.axis]) == 1:
        return steps.reshape(signal.shape(len(steps)))
    return jnp.moveaxis(steps.reshape(len(steps), *signal.step_shape), 0, signal.axis)


def along(vector: Array, axis: int, rank: int) -> Array:
    """With the axes of size 1 that put it on that axis."""
    return jnp.expand_dims(vector, [n for n in range(rank) if n != axis])


@dataclass
class Chunk:
    """What a stage is told when it runs.

    Attributes:
        span, source: Those of its results, and of its inputs' arrays.
        carries: As its last run left them. It replaces them for the next.
        slot: That of its memory.
    """

    run: "_Run"
    stage: Stage
    span: Span
    source: Span
    carries: Sequence[Array]
    slot: Any

    @property
    def advance(self) -> int:
        """The steps of its results that no later chunk computes again. They come first."""
        return self.stage.outputs[0].timing.steps(self.run.clock.frames)

    @property
    def steps(self) -> int:
        return self.advance + self.span.lag - self.span.delay

    def bounds(self) -> tuple[Array, Array]:
        """Where its first input begins and ends, in that one's array."""
        return self.run.clock.bounds(self.stage.inputs[0].timing, self.source)

    def filled(self, array: Array, value: Any) -> Array:
        """Its first input's array, with that value outside the signal."""
        return self.run.filled(array, self.stage.inputs[0], self.source, value)

    def in_slot(self, op: Callable[..., Any], x: Array, *operands: Any, **options: Any) -> Array:
        """Calls one of the ops that update a slot, with its memory's."""
        return self.run.in_slot(self.slot, op, x, *operands, **options)


class _Run:
    def __init__(self, plan: Plan, state: State, clock: Clock) -> None:
        self.plan, self.clock, self.state = plan, clock, dict(state)
        self.readings = clock.readings() if plan.memories else None
        self.slots = {owner: index for index, owner in enumerate(plan.memories)}
        self.chunks: dict[Signal, Array] = {}
        self.windows: dict[Signal, Array] = {}  # as steps, with the history in front
        self.carries: dict[str, list[Array]] = {}

    def __call__(self, x: Array) -> tuple[State, Array]:
        plan = self.plan
        if plan.x.timing.timeline.unit > 1:
            is_real = jnp.arange(len(x), dtype=jnp.int32) < self.clock.real_frames
            x = jnp.where(along(is_real, 0, x.ndim), x, jnp.zeros((), x.dtype))
        self._hold(plan.x, x[None])
        for stage in plan.stages:
            self._run_stage(stage)
        y = self._read(plan.y, Span(plan.delay, plan.delay), needs_zeros=True)
        carries = {name: jnp.concatenate(parts) for name, parts in self.carries.items()}
        return self.state | carries | {"clock": self.clock.next_state()}, y[0]

    def filled(self, array: Array, signal: Signal, span: Span, value: Any) -> Array:
        begin, end = self.clock.bounds(signal.timing, span)
        step = jnp.arange(array.shape[signal.axis], dtype=jnp.int32)
        is_inside = along((begin <= step) & (step < end), signal.axis, array.ndim)
        return jnp.where(is_inside, array, jnp.asarray(value, array.dtype))

    def in_slot(
        self, slot: Slot, op: Callable[..., Any], x: Array, *operands: Any, **options: Any
    ) -> Array:
        name = history_name(x.dtype)
        y, self.state[name] = op(
            x, self.state[name], self.readings, *operands, slot=slot, **options
        )
        return y

    def _run_stage(self, stage: Stage) -> None:
        span = self.plan.spans[stage.outputs[0]]
        source, first = stage.needs(span), stage.inputs[0]
        if stage.takes_more and not first.generate:
            source = self._held(first)
        arrays = [self._read(signal, source, stage.needs_zeros) for signal in stage.inputs]
        slot = self._slot(stage, first.timing) if stage.memory else None
        chunk = Chunk(self, stage, span, source, list(self._read_carries(stage)), slot)
        for signal, array in zip(stage.outputs, stage.run(chunk, *arrays), strict=True):
            self._hold(signal, array)
        for carry in chunk.carries:
            self.carries.setdefault(carry_name(carry.dtype), []).append(carry.ravel())

    def _read_carries(self, stage: Stage) -> Iterator[Array]:
        """They lie in the order in which the stages run."""
        offsets = {name: sum(map(len, parts)) for name, parts in self.carries.items()}
        for carry in stage.carries:
            name = carry_name(carry.dtype)
            start = offsets.get(name, 0)
            offsets[name] = start + math.prod(carry.shape)
            yield self.state[name][start : offsets[name]].reshape(carry.shape)

    def _slot(self, owner: Signal | Stage, timing: Timing) -> Slot:
        kept, advance = self.plan.memories[owner].kept, timing.steps(self.clock.frames)
        return Slot(self.plan.offsets[owner], kept, advance, READINGS * self.slots[owner])

    def _hold(self, signal: Signal, array: Array) -> None:
        if signal not in self.plan.memories:
            self.chunks[signal] = array
            return
        slot, steps = self._slot(signal, signal.timing), as_steps(array, signal.axis)
        self.windows[signal] = self.in_slot(slot, join_history, steps, is_sole_reader=True)

    def _held(self, signal: Signal) -> Span:
        lag, delay = self.plan.spans[signal]
        return Span(lag + self.plan.memories[signal].kept if signal in self.windows else lag, delay)

    def _read(self, signal: Signal, span: Span, needs_zeros: bool) -> Array:
        if signal.generate:
            array = signal.generate(self.clock.positions(signal.timing.rate, span))
        else:
            start = self._held(signal).lag - span.lag
            stop = start + signal.timing.steps(self.clock.frames) + span.lag - span.delay
            if signal in self.windows:
                return from_steps(_slice(self.windows[signal], start, stop, 0), signal)
            array = _slice(self.chunks[signal], start, stop, signal.axis)
        return self.filled(array, signal, span, 0) if needs_zeros else array


def _slice(array: Array, start: int, stop: int, axis: int) -> Array:
    is_whole = (start, stop) == (0, array.shape[axis])
    return array if is_whole else lax.slice_in_dim(array, start, stop, axis=axis)
