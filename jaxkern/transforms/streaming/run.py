"""Runs a plan's stages on one row's chunk."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxkern.ops.history import join_history
from jaxkern.ops.history.slot import Slot
from jaxkern.transforms.streaming.clock import Clock, Turn
from jaxkern.transforms.streaming.plan import Plan, carry_name, history_name
from jaxkern.transforms.streaming.signal import Signal, Span, Stage, Timing, along

State = dict[str, Array]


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
    def advance(self) -> Any:
        """The steps of its results that no later chunk computes again. They come first."""
        return self.run.clock.advances([self.stage.outputs[0].timing.rate])[0]

    @property
    def steps(self) -> int:
        timing = self.stage.outputs[0].timing
        return timing.steps(self.run.clock.frames) + self.span.lag - self.span.delay

    def bounds(self) -> tuple[Array, Array]:
        """Where its first input begins and ends, in that one's array."""
        return self.run.clock.bounds(self.stage.inputs[0].timing, self.source)

    def readings(self) -> tuple[Array, int]:
        """An array that has its `bounds`, and where. A slot's spares XLA a kernel."""
        run, x = self.run, self.stage.inputs[0]
        if x in run.windows and self.source == run.held(x):
            return run.readings, run.slot(x, x.timing).reading
        return jnp.stack(self.bounds()), 0

    def filled(self, array: Array, value: Any) -> Array:
        """Its first input's array, with that value outside the signal."""
        return self.run.filled(array, self.stage.inputs[0], self.source, value)

    def in_slot(self, op: Callable[..., Any], x: Array, *operands: Any, **options: Any) -> Array:
        """Calls one of the ops that update a slot, with its memory's."""
        return self.run.in_slot(self.slot, op, x, *operands, **options)


def run_chunk(plan: Plan, state: State, x: Array, turn: Turn) -> tuple[State, Array]:
    """The new state and the result. x is `[frames, ...]`."""
    return _Run(plan, state, Clock(plan.clock, state["clock"], len(x), turn))(x)


def run_in_pool(plan: Plan, pool: State, x: Array, turns: Turn) -> tuple[State, Array]:
    """For all rows of x. The slots are updated where they lie, and the small arrays are moved."""
    slots = {history_name(memory.dtype) for memory in plan.memories.values()}
    places = {name: array.at[turns.row] for name, array in pool.items() if name not in slots}
    axes = {name: 0 if name in places else None for name in pool}
    state = pool | {name: place.get(mode="clip") for name, place in places.items()}
    state, y = jax.vmap(partial(run_chunk, plan), (axes, 0, 0), (axes, 0))(state, x, turns)
    return state | {name: at.set(state[name], mode="drop") for name, at in places.items()}, y


class _Run:
    def __init__(self, plan: Plan, state: State, clock: Clock) -> None:
        self.plan, self.clock, self.state = plan, clock, dict(state)
        self.readings: Any = clock.readings().ravel() if plan.memories else None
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
        if self.clock.is_pooled:
            is_given = jnp.arange(y.shape[1], dtype=jnp.int32) < self.clock.advances(
                [plan.y.timing.rate]
            )
            y = jnp.where(along(is_given, 1, y.ndim), y, jnp.zeros((), y.dtype))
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
            source = self.held(first)
        arrays = [self._read(signal, source, stage.needs_zeros) for signal in stage.inputs]
        slot = self.slot(stage, first.timing) if stage.memory else None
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

    def slot(self, owner: Signal | Stage, timing: Timing) -> Slot:
        kept, advance = self.plan.memories[owner].kept, timing.steps(self.clock.frames)
        reading = len(self.readings) // len(self.slots) * self.slots[owner]
        return Slot(self.plan.offsets[owner], kept, advance, reading, self.clock.is_pooled)

    def _hold(self, signal: Signal, array: Array) -> None:
        if signal not in self.plan.memories:
            self.chunks[signal] = array
            return
        slot, steps = self.slot(signal, signal.timing), signal.as_steps(array)
        self.windows[signal] = self.in_slot(slot, join_history, steps, is_sole_reader=True)

    def held(self, signal: Signal) -> Span:
        lag, delay = self.plan.spans[signal]
        return Span(lag + self.plan.memories[signal].kept if signal in self.windows else lag, delay)

    def _read(self, signal: Signal, span: Span, needs_zeros: bool) -> Array:
        if signal.generate:
            array = signal.generate(self.clock.positions(signal.timing.rate, span))
        else:
            start = self.held(signal).lag - span.lag
            stop = start + signal.timing.steps(self.clock.frames) + span.lag - span.delay
            if signal in self.windows:
                return signal.from_steps(_slice(self.windows[signal], start, stop, 0))
            array = _slice(self.chunks[signal], start, stop, signal.axis)
        return self.filled(array, signal, span, 0) if needs_zeros else array


def _slice(array: Array, start: int, stop: int, axis: int) -> Array:
    is_whole = (start, stop) == (0, array.shape[axis])
    return array if is_whole else lax.slice_in_dim(array, start, stop, axis=axis)
