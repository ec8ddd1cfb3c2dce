"""Gathers each clip's samples from the launches that it took part in."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from jaxkern.models.serving.programs import Reply

IN_FLIGHT = 2  # launches: the device runs one while the host copies another

Span = tuple[int, int, int]  # the index of a row's clip, and the samples of the row that count


class Results:
    """For so many clips. Each one's launches must be added in order.

    Attributes:
        overflowed: The clips that have had a sample which is not finite.
    """

    def __init__(self, clips: int, empty: np.ndarray) -> None:
        self._pieces: list[list[np.ndarray]] = [[] for _ in range(clips)]
        self._empty = empty
        self._running: deque[tuple[Reply, Sequence[Span]]] = deque()
        self.overflowed: list[int] = []

    def add(self, reply: Reply, spans: Sequence[Span]) -> None:
        if len(self._running) == IN_FLIGHT:
            self._collect(*self._running.popleft())
        self._running.append((reply, spans))

    def wait(self) -> list[np.ndarray]:
        """Each is an array of its own, so that keeping one does not keep the device's buffer."""
        while self._running:
            self._collect(*self._running.popleft())
        return [
            pieces[0] if len(pieces) == 1 else np.concatenate([self._empty, *pieces])
            for pieces in self._pieces
        ]

    def _collect(self, reply: Reply, spans: Sequence[Span]) -> None:
        rows, is_finite = reply.read()
        for row, (index, start, stop) in enumerate(spans):
            self._pieces[index].append(rows[row, start:stop].copy())
        for row in np.flatnonzero(~is_finite[: len(spans)]).tolist():
            index, start, stop = spans[row]
            if not np.isfinite(rows[row, start:stop]).all():
                self.overflowed.append(index)
