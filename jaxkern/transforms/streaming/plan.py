"""Decides which steps each stage computes, and what the state keeps."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxkern.transforms.streaming.clock import MAX_STEPS, ClockLayout
from jaxkern.transforms.streaming.signal import Memory, Signal, Span, Stage

SLOT_ALIGNMENT = 64  # elements, so that a slot starts on a line of the cache


class Plan:
    """Works back from the result: each stage says what it needs, and each signal keeps the most
    that any reader needs from before its chunk.

    Attributes:
        spans: That of each signal's chunk.
        memories: What each signal keeps for its readers, and each stage for itself.
        offsets: Where each memory lies in its array of the state.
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

    def _choose_spans(self) -> None:
        wanted = {self.y: Span(self.delay, self.delay)}

        def settle(signals: Sequence[Signal]) -> Span:
            """The signals are one stage's results."""
            lag, asked = signals[0].timing.lag, [each for each in signals if each in wanted]
            span = Span(lag, min(lag, *(wanted[each].delay for each in asked)))
            for signal in signals:
                self.spans[signal] = span
                if signal in wanted and wanted[signal].lag > lag:
                    kept = wanted[signal].lag - lag
                    self.memories[signal] = Memory(kept, signal.width, signal.aval.dtype)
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
