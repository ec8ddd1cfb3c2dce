"""Whole clips of a model that has a finite context, in padded batches of overlapping pieces."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxkern._core.primitive import Implementation
from jaxkern.models.serving.cuda_graphs import RUNS_TO_CAPTURE
from jaxkern.models.serving.frames import Frames
from jaxkern.models.serving.pieces import Planner
from jaxkern.models.serving.programs import Programs, Recipe, Reply, host_dtype
from jaxkern.models.serving.results import Results

Shape = tuple[int, int]


class Overlapped:
    """Such a model is faster on a clip than as a stream, by more than the pieces repeat."""

    def __init__(
        self, programs: Programs, frames: Frames, implementation: Implementation, context: int
    ) -> None:
        self._programs, self._frames, self._implementation = programs, frames, implementation
        self._planner = Planner(context)
        samples = programs.model.samples
        self._hop = samples(2) - samples(1)
        self._tail = samples(1) - self._hop  # what a clip has after its last frame's samples
        self._shapes: set[Shape] = set()

    def run(self, clips: Sequence[np.ndarray]) -> tuple[list[np.ndarray], list[int]]:
        """Their samples, and the indices of any that overflow."""
        inputs: list[np.ndarray] = []
        spans, owners = [], []
        for owner, clip in enumerate(clips):
            for read, kept in self._planner.split(range(len(clip)), len(clip)):
                start, stop = ((n - read.start) * self._hop for n in (kept.start, kept.stop))
                spans.append((len(inputs), start, stop + self._tail * (kept.stop == len(clip))))
                inputs.append(clip[read.start : read.stop])
                owners.append(owner)
        batches = list(self._planner.batches(map(len, inputs)))
        self._compile([shape for shape, _ in batches])

        results = Results(len(inputs), self._frames.empty)
        for shape, members in batches:
            results.add(
                self._launch(shape, [inputs[n] for n in members]), [spans[n] for n in members]
            )
        pieces: list[list[np.ndarray]] = [[] for _ in clips]
        for owner, piece in zip(owners, results.wait(), strict=True):
            pieces[owner].append(piece)
        waves = [
            each[0] if len(each) == 1 else np.concatenate(each or [self._empty]) for each in pieces
        ]
        return waves, sorted(owners[index] for index in results.overflowed)

    def compile_all(self, max_frames: int) -> None:
        self._compile(list(self._planner.shapes(max_frames)))

    def capture(self) -> None:
        for shape in sorted(self._shapes):
            for _ in range(RUNS_TO_CAPTURE if self._programs.on_gpu else 1):
                self._launch(shape, []).read()

    @cached_property
    def _empty(self) -> np.ndarray:
        x = jax.ShapeDtypeStruct((1, 1, *self._frames.type.shape), self._frames.type.dtype)
        y = jax.eval_shape(lambda model, x: model(x), self._programs.model, x)
        return np.zeros((0, *y.shape[2:]), host_dtype(y.dtype))

    def _compile(self, shapes: Sequence[Shape]) -> None:
        if not self._shapes.issuperset(shapes):
            request = self._frames.request_type
            self._programs.compile(
                Recipe((rows, n), self._run, None, request(rows, 1, n)) for rows, n in shapes
            )
            self._shapes = self._shapes.union(shapes)

    def _launch(self, shape: Shape, clips: Sequence[np.ndarray]) -> Reply:
        lengths = np.array(list(map(len, clips)), np.int32)[:, None]
        return self._programs.compiled[shape](None, self._frames.request(*shape, lengths, clips))[1]

    def _run(self, model: Any, state: None, request: Array) -> tuple[None, Array]:
        (lengths,), x = self._frames.unpack(request, 1)
        return state, model(x, lengths=lengths, implementation=self._implementation)
