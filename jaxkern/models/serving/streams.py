"""Many streams of one model, which join, idle and leave at any time."""

import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from jaxkern._core.arguments import as_count
from jaxkern.models.serving.frames import why_not_finite
from jaxkern.models.serving.results import Results
from jaxkern.models.serving.stepper import Pool, Stepper

MAX_CAPACITY = 2**20

_numbers = itertools.count(1)  # for all pools, so that none takes another's stream for its own


class Streams:
    """A fixed number of places for streams. `Vocoder.streams` makes it. Threads may share it.

    An error about one stream has its number as the attribute `stream`.

    Attributes:
        capacity: The most streams that can be open at once.
    """

    def __init__(self, stepper: Stepper, capacity: int) -> None:
        self.capacity = as_count("capacity", capacity)
        if capacity > MAX_CAPACITY:
            raise ValueError(f"capacity must be at most {MAX_CAPACITY}, got {capacity}")
        self._stepper, self._pool = stepper, Pool(stepper, self.capacity)
        self._open: dict[int, int] = {}  # each stream's row
        self._free = list(reversed(range(self.capacity)))
        self._lock = threading.Lock()

    def __len__(self) -> int:
        """The streams that are open."""
        return len(self._open)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<Streams, with {len(self)} of {self.capacity} open>"

    def open(self) -> int:
        """A new stream's number, which is never used again. A full pool is a RuntimeError."""
        with self._lock:
            if not self._free:
                raise RuntimeError(
                    f"the pool is full: all {self.capacity} streams are open. Close one, or make "
                    "a pool of a larger capacity"
                )
            self._open[stream := next(_numbers)] = row = self._free.pop()
            self._pool.restart(row)
        return stream

    def push(self, chunks: Mapping[int, ArrayLike]) -> dict[int, np.ndarray]:
        """Gives each of these streams its next frames, and returns all its samples that are ready.

        If a chunk is bad or a stream is not open, it raises an error, and no stream has moved.

        Args:
            chunks: For each stream `[frames, ...]`, with any count or none. They may be NumPy's,
                JAX's, or any that have DLPack.
        """
        return self.submit(chunks)()

    def submit(self, chunks: Mapping[int, ArrayLike]) -> Callable[[], dict[int, np.ndarray]]:
        """`push`, without waiting for the device. Calling the result waits, and gives the samples.

        The streams have moved when it returns, so the next push can be submitted at once.
        """
        if not isinstance(chunks, Mapping):
            raise TypeError(f"chunks must map streams to frames, got {type(chunks).__name__}")
        streams = list(chunks)
        try:
            clips = self._stepper.frames.checked(
                list(chunks.values()), lambda index: f"stream {streams[index]}'s chunk"
            )
        except (TypeError, ValueError) as error:
            raise _about(streams[error.index], error) from error.__cause__  # type: ignore[union-attr]
        with self._lock:
            results = self._pool.advance(self._rows(streams), clips)
        return lambda: self._samples(streams, results)

    def close(self, stream: int) -> np.ndarray:
        """Ends the stream, frees its place, and returns the samples that were still to come."""
        with self._lock:
            results = self._pool.advance(self._rows([stream]), self._stepper.frames.none, ends=True)
            self._free.append(self._open.pop(stream))
        return self._samples([stream], results)[stream]

    def warm_up(self, max_frames: int) -> None:
        """Compiles every program for chunks of up to that length. After it nothing compiles: a
        longer chunk takes several steps.

        On a GPU it leaves each captured as a CUDA graph. Call it after the process has compiled
        its other programs, since XLA drops all graphs whenever it compiles one.
        """
        self._compile_all(as_count("max_frames", max_frames))
        self._capture()

    def _compile_all(self, max_frames: int) -> None:
        with self._lock:
            self._pool.compile_all(max_frames)

    def _capture(self) -> None:
        with self._lock:
            self._pool.capture()

    def _rows(self, streams: Sequence[int]) -> list[int]:
        try:
            return list(map(self._open.__getitem__, streams))
        except KeyError as error:
            (stream,), problem = error.args, "it has been closed, or is not from this pool's `open`"
            raise _about(stream, ValueError(f"stream {stream!r} is not open: {problem}")) from None

    def _samples(self, streams: Sequence[int], results: Results) -> dict[int, np.ndarray]:
        """If the model overflows, the error has the other streams' samples as `samples`."""
        samples = dict(zip(streams, results.wait(), strict=True))
        if not (lost := [streams[index] for index in results.overflowed]):
            return samples
        problem = why_not_finite(f"stream {lost[0]}", self._stepper.frames.model_dtype)
        error = _about(lost[0], ValueError(problem))
        error.samples = {stream: wave for stream, wave in samples.items() if stream not in lost}
        raise error


def _about(stream: int, error: Any) -> Any:
    error.stream = stream
    return error
