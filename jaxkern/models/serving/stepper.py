"""A model's stream as served programs, and their steps on a pool of rows."""

import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxkern import streaming
from jaxkern._core.primitive import Implementation
from jaxkern.models.model import Model
from jaxkern.models.serving.cuda_graphs import RUNS_TO_CAPTURE
from jaxkern.models.serving.frames import Frames
from jaxkern.models.serving.programs import Programs, Recipe, Reply, host_dtype
from jaxkern.models.serving.results import Results
from jaxkern.models.serving.steps import StepPlanner

# A request's counts: the row of the pool, which is 0 for padding and otherwise counts from 1;
# whether its stream is new; the frames by which it advances; and how many of those are real.
COUNTS = 4


@dataclass(slots=True)
class Cursor:
    """Where a stream is. `held` are its frames that do not fill a period yet."""

    row: int
    held: np.ndarray
    position: int = 0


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

    def advance(
        self, cursors: Sequence[Cursor], chunks: Sequence[np.ndarray], *, ends: bool = False
    ) -> Results:
        """Launches the steps for those frames. If the streams `end` there, it drains them too."""
        stream, rate = self._stepper.stream, self._stepper.rate
        period, delay = stream.period, stream.delay
        if period > 1:
            chunks = [np.concatenate([c.held, x]) for c, x in zip(cursors, chunks, strict=True)]
        counts, totals = [len(chunk) // period for chunk in chunks], [sys.maxsize] * len(chunks)
        for index, cursor in enumerate(cursors) if ends else ():
            totals[index] = total = stream.length(cursor.position * period + len(chunks[index]))
            counts[index] = max(-(-(total + delay) // rate) - cursor.position, 0) if total else 0
        steps = list(self._planner.plan(counts, self.longest))
        self._compile([step[:2] for step in steps])  # which can fail, so it comes first

        results, taken = Results(len(chunks), self._stepper.empty), [0] * len(chunks)
        for rows, periods, members in steps:
            columns, clips, spans = [], [], []
            for index, count in members:
                cursor, start, frames = cursors[index], taken[index], count * period
                clips.append(clip := chunks[index][start : start + frames])
                columns.append((cursor.row + 1, not cursor.position, frames, len(clip)))
                first = cursor.position * rate - delay
                stop = max(min(count * rate, totals[index] - first), 0)
                spans.append((index, max(-first, 0), stop))
                taken[index] += frames
                cursor.position += count
            results.add(self._launch(rows, periods, columns, clips), spans)
        if period > 1:
            for cursor, chunk, start in zip(cursors, chunks, taken, strict=True):
                cursor.held = chunk[start:]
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
                self._launch(*shape, [], []).read()

    def _compile(self, shapes: Sequence[tuple[int, int]]) -> None:
        programs, capacity = self._stepper.programs, self._capacity
        missing = (shape for shape in shapes if (capacity, *shape) not in programs.compiled)
        programs.compile(self._stepper.recipe(capacity, *shape) for shape in missing)

    def _launch(self, rows: int, periods: int, columns: Any, clips: Sequence[np.ndarray]) -> Reply:
        stepper = self._stepper
        counts = np.array(columns, np.int32).reshape(-1, COUNTS)
        request = stepper.frames.request(rows, periods * stepper.stream.period, counts, clips)
        program = stepper.programs.compiled[self._capacity, rows, periods]
        self._state, reply = program(self._state, request)
        return reply
