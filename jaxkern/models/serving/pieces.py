"""Cuts clips of any length into pieces, and groups those into batches of a few shapes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from jaxkern.models.serving.steps import round_up

LEAST_FRAMES = 64  # below this, a GPU's time is that of its launches
MOST_FRAMES = 2048  # in a batch. It fills a GPU, and a long clip then repeats 4% of its frames.
MOST_CLIPS = 8  # in a batch


class Piece(NamedTuple):
    """The results for the frames in `kept` depend on none outside `read`."""

    read: range
    kept: range


class Batch(NamedTuple):
    """`members` are indices of pieces. Any further rows are padding."""

    shape: tuple[int, int]
    members: list[int]


def bucket(frames: int) -> int:
    """The next of 64, 96, 128, 192, 256 and so on."""
    return round_up(max(frames, LEAST_FRAMES))


@dataclass(frozen=True)
class Planner:
    """For a model in which each frame's result reads `context` frames on either side."""

    context: int

    @property
    def longest(self) -> int:
        """Of a piece. At least half of that is kept."""
        return bucket(max(MOST_FRAMES, 4 * self.context))

    def split(self, wanted: range, frames: int) -> Iterator[Piece]:
        """The pieces that give the `wanted` part of a clip of so many frames."""
        first, last_stop = wanted.start, min(wanted.stop + self.context, frames)
        while first < wanted.stop:
            start = max(first - self.context, 0)
            stop = min(start + self.longest, last_stop)
            end = wanted.stop if stop == last_stop else stop - self.context
            yield Piece(range(start, stop), range(first, end))
            first = end

    def batches(self, lengths: Iterable[int]) -> Iterator[Batch]:
        """Each bucket has one size of batch. Pieces that would not half fill it run alone."""
        groups = defaultdict(list)
        for index, length in enumerate(lengths):
            groups[bucket(length)].append(index)
        for frames, indices in groups.items():
            size = _batch_size(frames)
            for start in range(0, len(indices), size):
                members = indices[start : start + size]
                if len(members) > 1 and 2 * len(members) >= size:
                    yield Batch((size, frames), members)
                else:
                    yield from (Batch((1, frames), [index]) for index in members)

    def shapes(self, most_frames: int) -> Iterator[tuple[int, int]]:
        """Those of all batches of pieces up to that length."""
        frames = 0
        while frames < min(most_frames, self.longest):
            frames = bucket(frames + 1)
            yield from ((size, frames) for size in sorted({1, _batch_size(frames)}))


def _batch_size(frames: int) -> int:
    return max(min(MOST_FRAMES // frames, MOST_CLIPS), 1)
