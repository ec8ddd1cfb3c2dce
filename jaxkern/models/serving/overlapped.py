"""Whole clips of a model that has a finite context, in padded batches of overlapping pieces."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array

from jaxkern._core.primitive import Implementation
from jaxkern.models.serving.cuda_graphs import RUNS_TO_CAPTURE
from jaxkern.models.serving.frames import Clips, Frames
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
        (one, *channels), (two, *_) = map(programs.model.wave_shape, (1, 2))
        self._hop = two - one
        self._tail = one - self._hop  # what a clip has after its last frame's samples
        self._empty = np.zeros((0, *channels), host_dtype(programs.model.dtype))
        self._shapes: set[Shape] = set()

    def run(self, clips: Clips) -> tuple[list[np.ndarray], list[int]]:
        """Their samples, and the indices of any that overflow."""
        pieces = [
            (clip, first + read.start, len(read), *self._kept_samples(read, kept, frames))
            for clip, (first, frames) in enumerate(
                zip(clips.starts, clips.lengths.tolist(), strict=True)
            )
            for read, kept in self._planner.split(range(frames), frames)
        ]
        owners, firsts, lengths, starts, stops = np.array(pieces, np.int64).reshape(-1, 5).T
        batches = list(self._planner.batches(lengths.tolist()))
        self._compile([shape for shape, _ in batches])

        # A clip's last piece is its shortest, so this keeps each clip's pieces in order.
        sizes = np.where(clips.lengths, clips.lengths * self._hop + self._tail, 0)
        results = Results(sizes.tolist(), self._empty)
        for shape, members in sorted(batches, key=lambda batch: -batch.shape[1]):
            request = self._frames.request(shape, [lengths[members]], clips.frames, firsts[members])
            results.add(
                self._launch(shape, request), owners[members], starts[members], stops[members]
            )
        return results.wait(), sorted(results.overflowed)

    def compile_all(self, max_frames: int) -> None:
        self._compile(list(self._planner.shapes(max_frames)))

    def capture(self) -> None:
        for shape in sorted(self._shapes):
            request = self._frames.request(shape, [0], self._frames.empty, np.zeros(0))
            for _ in range(RUNS_TO_CAPTURE if self._programs.on_gpu else 1):
                self._launch(shape, request).read()

    def _kept_samples(self, read: range, kept: range, frames: int) -> tuple[int, int]:
        start, stop = ((frame - read.start) * self._hop for frame in (kept.start, kept.stop))
        return start, stop + self._tail * (kept.stop == frames)

    def _compile(self, shapes: Sequence[Shape]) -> None:
        if not self._shapes.issuperset(shapes):
            request = self._frames.request_type
            self._programs.compile(
                Recipe((rows, n), self._run, None, request(rows, 1, n), has_branches=True)
                for rows, n in shapes
            )
            self._shapes = self._shapes.union(shapes)

    def _launch(self, shape: Shape, request: np.ndarray) -> Reply:
        return self._programs.compiled[shape](None, request)[1]

    def _run(self, model: Any, state: None, request: Array) -> tuple[None, Array]:
        (lengths,), x = self._frames.unpack(request, 1)
        return state, model(x, lengths=lengths, implementation=self._implementation)
