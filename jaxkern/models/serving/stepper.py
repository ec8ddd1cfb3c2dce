"""A model's stream as served programs, and their steps on a pool of rows."""

import sys
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxkern import streaming
from jaxkern._core.primitive import Implementation
from jaxkern.models.model import Model
from jaxkern.models.serving.cuda_graphs import RUNS_TO_CAPTURE
from jaxkern.models.serving.frames import Clips, Frames
from jaxkern.models.serving.programs import Programs, Recipe, Reply, host_dtype
from jaxkern.models.serving.results import Results
from jaxkern.models.serving.steps import StepPlanner

# A request's counts: the row of the pool, which is 0 for padding and otherwise counts from 1;
# whether its stream is new; the frames by which it advances; and how many of those are real.
COUNTS = 4

Shape = tuple[int, int]  # rows, and periods


class Stepper:
    """All the pools of one `Vocoder` share it."""

    def __init__(self, programs: Programs, frames: Frames, implementation: Implementation) -> None:
        def network(model: Model, x: Array) -> Array:
            return model(x, implementation=implementation)

        self.programs, self.frames = programs, frames
        start = time.perf_counter()
        with jax.set_mesh(None):
            self.stream = stream = streaming(network, programs.model, frames.type)
        programs.seconds += time.perf_counter() - start
        self.empty = np.zeros((0, *stream.result.shape), host_dtype(stream.result.dtype))
        self.rate = int(stream.period * stream.rate)  # samples in a period
        self.drain_frames = -(-stream.delay // self.rate) * stream.period  # that outlast the delay
        self._elements = max(self.rate * stream.result.size, stream.period * frames.width)

    def recipe(self, capacity: int, rows: int, periods: int) -> Recipe:
        request = self.frames.request_type(rows, COUNTS, periods * self.stream.period)
        return Recipe((capacity, rows, periods), self._step, self._state(capacity), request)

    def planner(self, capacity: int) -> StepPlanner:
        return StepPlanner.of(capacity, self._elements, self.programs.on_gpu)

    def new_state(self, capacity: int) -> Any:
        zeros = jax.tree.map(lambda each: np.zeros(each.shape, each.dtype), self._state(capacity))
        return jax.device_put(zeros, self.programs.device, may_alias=False)

    def _state(self, capacity: int) -> Any:
        return jax.eval_shape(partial(self.stream.init, capacity))

    def _step(self, model: Model, state: Any, request: Array) -> tuple[Any, Array]:
        (rows, is_new, counts, lengths), x = self.frames.unpack(request, COUNTS)
        return self.stream.step(model, state, x, is_new != 0, lengths, rows=rows - 1, counts=counts)


class Pool:
    """The state of so many streams. One thread may use it at a time.

    Attributes:
        longest: The most periods in a step. Longer chunks take several.
    """

    def __init__(self, stepper: Stepper, capacity: int) -> None:
        self._stepper, self._capacity = stepper, capacity
        self._planner = stepper.planner(capacity)
        self._state = stepper.new_state(capacity)
        self.longest = self._planner.most
        self._positions = np.zeros(capacity, np.int64)  # in periods
        self._held: dict[int, np.ndarray] = {}  # a row's frames that do not fill a period yet

    def restart(self, row: int) -> None:
        self._positions[row] = 0
        self._held.pop(row, None)

    def advance(self, rows: Sequence[int], clips: Clips, *, ends: bool = False) -> Results:
        """Launches the steps that give each row its frames. If the streams end there, it drains
        them too."""
        stepper, stream = self._stepper, self._stepper.stream
        period, rate, delay = stream.period, stepper.rate, stream.delay
        if period > 1 and rows:
            held = (self._held.get(row, stepper.frames.empty) for row in rows)
            clips = Clips.of(list(map(np.concatenate, zip(held, clips.split(), strict=True))))
        indices = np.array(rows, np.int64)
        positions, counts = self._positions[indices], clips.lengths // period
        totals = np.full(len(rows), sys.maxsize // 2)
        if ends:
            totals[:] = [stream.length(n) for n in (positions * period + clips.lengths).tolist()]
            counts = np.where(totals, -(-(totals + delay) // rate) - positions, 0).clip(0)
        steps = list(self._planner.plan(counts, self.longest))
        self._compile([step.shape for step in steps])  # which can fail, so it comes first

        given, ready = ((n * rate - delay).clip(0, totals) for n in (positions, positions + counts))
        results = Results((ready - given).tolist(), stepper.empty)
        starts, left = clips.starts, clips.lengths.copy()
        for shape, members, count in steps:
            own, frames = indices[members], count * period
            real = np.minimum(left[members], frames)
            position = self._positions[own]
            columns = own + 1, position == 0, frames, real
            reply = self._launch(shape, columns, clips.frames, starts[members])
            self._positions[own] += count
            starts[members] += real
            left[members] -= real
            first = position * rate - delay
            stop = np.minimum(count * rate, totals[members] - first)
            results.add(reply, members, np.maximum(-first, 0), np.maximum(stop, 0))
        for row, start, count in zip(rows, starts, left, strict=True) if period > 1 else ():
            self._held[row] = clips.frames[start : start + count].copy()
        return results

    def compile_all(self, max_frames: int) -> None:
        """From now on, a step has at most so many frames, rounded up."""
        self.longest = -(-max_frames // self._stepper.stream.period)
        self._compile(self._planner.shapes(self.longest))

    def allow_any_length(self) -> None:
        self.longest = self._planner.most

    def capture(self) -> None:
        """Runs each program on padding alone, until it is a CUDA graph."""
        programs = self._stepper.programs
        for shape in self._planner.shapes(self.longest):
            for _ in range(RUNS_TO_CAPTURE if programs.on_gpu else 1):
                self._launch(shape, [0] * COUNTS, self._stepper.frames.empty, np.zeros(0)).read()

    def _compile(self, shapes: Sequence[Shape]) -> None:
        programs, capacity = self._stepper.programs, self._capacity
        missing = (shape for shape in shapes if (capacity, *shape) not in programs.compiled)
        programs.compile(self._stepper.recipe(capacity, *shape) for shape in missing)

    def _launch(self, shape: Shape, counts: Any, frames: np.ndarray, starts: np.ndarray) -> Reply:
        stepper, (rows, periods) = self._stepper, shape
        request = stepper.frames.request(
            (rows, periods * stepper.stream.period), counts, frames, starts
        )
        program = stepper.programs.compiled[self._capacity, rows, periods]
        self._state, reply = program(self._state, request)
        return reply
