"""Groups streams that have any counts of frames into steps of a few shapes.

Counts here are of periods, which for most models are frames.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

# In elements of a model's frames or samples, whichever are more. A step of the most fills the
# device, and bounds its memory. One of the least takes no longer than its launches.
MOST_ELEMENTS, MOST_ON_CPU, LEAST_ELEMENTS = 2**21, 2**18, 2**11
MOST_FRAMES, MOST_PADDING = 4096, 8  # in case those elements say little about a model's work
LAUNCHES_IN_MOST = 32  # a step's fixed cost is about this fraction of the largest step's
SPLIT_GAIN = 1.25  # by which two steps must be cheaper than one


class Step(NamedTuple):
    """Its shape, and for each row that is no padding the stream's index and its count."""

    shape: tuple[int, int]
    members: np.ndarray
    counts: np.ndarray


def round_up(count: int) -> int:
    """The next of 1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192 and so on."""
    power = 1 << (count - 1).bit_length()
    return power * 3 // 4 if 32 < count <= power * 3 // 4 else power


@dataclass(frozen=True)
class StepPlanner:
    """`most` and `least` bound a step's rows times its frames."""

    capacity: int
    most: int
    least: int

    @classmethod
    def of(cls, capacity: int, elements: int, on_gpu: bool) -> "StepPlanner":
        """For a model with so many elements in a period."""
        most = min((MOST_ELEMENTS if on_gpu else MOST_ON_CPU) // elements, MOST_FRAMES)
        least = min(LEAST_ELEMENTS // elements, MOST_PADDING)
        return cls(capacity, *(1 << max(n, 1).bit_length() - 1 for n in (most, least)))

    def plan(self, counts: np.ndarray, max_frames: int) -> Iterator[Step]:
        """All go in one step, unless it would be too large, or mostly padding."""
        longest, left = min(round_up(max_frames), self.most), counts.copy()
        while waiting := np.count_nonzero(left):
            members = np.argsort(-left, stable=True)[:waiting]
            frames = np.minimum(left[members], longest)
            taken = self._choose(listed := frames.tolist())
            yield Step(self._shape(taken, listed[0]), members[:taken], frames[:taken])
            left[members[:taken]] -= frames[:taken]

    def shapes(self, max_frames: int) -> list[tuple[int, int]]:
        """Those of all steps."""
        lengths = {round_up(n) for n in range(1, min(max_frames, self.most) + 1)}
        return sorted({self._shape(rows, n) for n in lengths for rows in self._sizes(n)})

    def _choose(self, frames: Sequence[int]) -> int:
        """How many of those streams, which have the longest first, the next step takes."""

        def cost(first: int, stop: int) -> float:
            rows, length = self._shape(stop - first, frames[first])
            return self.most / LAUNCHES_IN_MOST + rows * length

        sizes = self._sizes(round_up(frames[0]))
        count = min(len(frames), sizes[-1])
        if frames[count - 1] == frames[0] and count in sizes:
            return count
        costs = {n: SPLIT_GAIN * (cost(0, n) + cost(n, count)) for n in sizes if n < count}
        costs[count] = cost(0, count)
        return min(costs, key=costs.__getitem__)

    @cache  # noqa: B019
    def _sizes(self, frames: int) -> list[int]:
        """The rows that a step of so many frames may have."""
        sizes = [1]
        while sizes[-1] < self.capacity:
            if (rows := self._rows(sizes[-1] + 1)) * frames > self.most:
                break
            sizes.append(rows)
        return sizes

    def _rows(self, count: int) -> int:
        """A few rows cost hardly more than one, so those have fewer sizes."""
        return min(next((n for n in (1, 4, 16) if count <= n), round_up(count)), self.capacity)

    def _shape(self, count: int, frames: int) -> tuple[int, int]:
        rows = self._rows(count)
        return rows, round_up(max(frames, self.least // rows))
