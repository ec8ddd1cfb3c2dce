"""Gathers each clip's samples from the launches that it took part in."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxkern.models.serving.programs import Reply

IN_FLIGHT = 2  # launches: the device runs one while the host copies another


class Results:
    """For clips of so many samples each. A clip's launches must be added in order.

    Attributes:
        overflowed: The clips that have had a sample which is not finite.
    """

    def __init__(self, sizes: Sequence[int], empty: np.ndarray) -> None:
        self._sizes = sizes
        self._running: deque[tuple[Any, ...]] = deque()
        self._waves, self._filled = [empty] * len(sizes), [0] * len(sizes)
        self.overflowed: list[int] = []

    def add(self, reply: Reply, clips: Any, starts: Any, stops: Any) -> None:
        """For each row that is no padding: its clip, and the samples of the row that count."""
        if len(self._running) == IN_FLIGHT:
            self._collect(*self._running.popleft())
        self._running.append(
            (reply, *(np.asarray(each).tolist() for each in (clips, starts, stops)))
        )

    def wait(self) -> list[np.ndarray]:
        """Each is an array of its own, so that keeping one does not keep the device's buffer."""
        while self._running:
            self._collect(*self._running.popleft())
        return self._waves

    def _collect(self, reply: Reply, clips: list[int], starts: list[int], stops: list[int]) -> None:
        rows, is_finite = reply.read()
        for row, clip, start, stop in zip(rows, clips, starts, stops, strict=False):
            piece, size, filled = row[start:stop], self._sizes[clip], self._filled[clip]
            if len(piece) == size:
                self._waves[clip] = piece.copy()
                continue
            if not filled:
                self._waves[clip] = np.empty((size, *piece.shape[1:]), piece.dtype)
            self._waves[clip][filled : filled + len(piece)] = piece
            self._filled[clip] += len(piece)
        for n in np.flatnonzero(~is_finite[: len(clips)]):
            if not np.isfinite(rows[n, starts[n] : stops[n]]).all():
                self.overflowed.append(clips[n])
