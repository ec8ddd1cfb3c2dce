"""Gathers each clip's samples from the launches that it took part in."""

from collections import deque
from typing import Any

import numpy as np

from jaxkern.models.serving.programs import Reply

IN_FLIGHT = 2  # launches: the device runs one while the host copies another


class Results:
    """For so many clips. Each one's launches must be added in order.

    Attributes:
        overflowed: The clips that have had a sample which is not finite.
    """

    def __init__(self, clips: int, empty: np.ndarray) -> None:
        self._clips, self._empty = clips, empty
        self._running: deque[tuple[Any, ...]] = deque()
        self._pieces: list[tuple[int, np.ndarray]] = []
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
        waves = dict(self._pieces)
        if not len(waves) == len(self._pieces) == self._clips:
            groups: list[list[np.ndarray]] = [[self._empty] for _ in range(self._clips)]
            for clip, piece in self._pieces:
                groups[clip].append(piece)
            waves = dict(enumerate(map(np.concatenate, groups)))
        return list(map(waves.__getitem__, range(self._clips)))

    def _collect(self, reply: Reply, clips: list[int], starts: list[int], stops: list[int]) -> None:
        rows, is_finite = reply.read()
        pieces = [row[a:b].copy() for row, a, b in zip(rows, starts, stops, strict=False)]
        self._pieces += zip(clips, pieces, strict=True)
        suspects = np.flatnonzero(~is_finite[: len(clips)])
        self.overflowed += [clips[row] for row in suspects if not np.isfinite(pieces[row]).all()]
