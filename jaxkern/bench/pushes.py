"""`python -m jaxkern.bench.pushes`: the kernel time and the wall time of `Streams.push`."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxkern import models
from jaxkern.bench.models import BIGVGAN, DAC, HIFIGAN, MIMI, QWEN3_TTS
from jaxkern.bench.timer import CALLS_PER_ROUND, ROUNDS, median_call

DTYPE = "bfloat16"
WARM_FRAMES = 150  # more than any window here, so that each stream's history is full
PUSHES = 1000


class Load(NamedTuple):
    """So many streams of a pool, with a count of frames each. Several counts take turns."""

    streams: int
    frames: Sequence[int]


class Served(NamedTuple):
    name: str
    config: dict[str, Any]
    loads: Sequence[Load]


CAPACITY = 512
# No rule is fitted to the loads with odd counts of streams.
SERVED = [
    Served("Qwen3-TTS", QWEN3_TTS, [Load(1, [1]), Load(64, [1]), Load(512, [2]), Load(83, [1, 2])]),
    Served("Mimi", MIMI, [Load(1, [1]), Load(256, [1]), Load(83, [1, 2])]),
    Served("BigVGAN", BIGVGAN, [Load(1, [8]), Load(64, [8]), Load(27, [3, 5, 7])]),
    Served("DAC", DAC, [Load(64, [8])]),
    Served("HiFi-GAN", HIFIGAN, [Load(64, [8])]),
]


class Pusher:
    """Pushes one load of random frames, to streams that lie anywhere in the pool."""

    def __init__(self, model: models.Model, pool: models.Streams, load: Load) -> None:
        rng, self._pool = np.random.default_rng(0), pool
        opened = [pool.open() for _ in range(pool.capacity)]
        self._chunks = {}
        for n, stream in enumerate(rng.choice(opened, load.streams, replace=False).tolist()):
            shape, size = (
                (load.frames[n % len(load.frames)], *model.frame.shape),
                model.codebook_size,
            )
            frames = rng.integers(size, size=shape) if size else rng.standard_normal(shape)
            self._chunks[stream] = frames.astype(model.frame.dtype)
        self.label = f"{load.streams} × {' or '.join(map(str, load.frames))}"
        self._warm_pushes = WARM_FRAMES // min(load.frames)
        self.push()

    def push(self) -> None:
        self._pool.push(self._chunks)

    def warm_up(self) -> None:
        for _ in range(self._warm_pushes):
            self.push()

    def walls(self, pushes: int) -> list[float]:
        return [_milliseconds(self.push) for _ in range(pushes)]

    def overlapped_walls(self, pushes: int) -> list[float]:
        """Each push is submitted before the samples of the one before are read."""
        pending = [self._pool.submit(self._chunks)]

        def turn() -> None:
            pending.append(self._pool.submit(self._chunks))
            pending.pop(0)()

        return [_milliseconds(turn) for _ in range(pushes)]


def pushers(served: Served, capacity: int = CAPACITY) -> Iterator[Pusher]:
    model = models.init(jax.random.key(0), served.config, dtype=DTYPE)
    vocoder = models.Vocoder(model)
    return (Pusher(model, vocoder.streams(capacity), load) for load in served.loads)


def time_walls(pusher: Pusher, pushes: int = PUSHES) -> tuple[float, float, float]:
    """In ms: the median, the slowest, and the median when pushes overlap."""
    pusher.warm_up()
    walls, overlapped = pusher.walls(pushes), pusher.overlapped_walls(pushes // 10)
    return statistics.median(walls), max(walls), statistics.median(overlapped)


def describe(label: str, walls: Sequence[float], kernels: Sequence[tuple[str, float]]) -> str:
    """The host's share is what the wall time has beyond the kernels'."""
    (wall, slowest, overlapped), on_device = walls, sum(each for _, each in kernels) / 1e3
    return (
        f"{label}: {on_device:.3f} in {len(kernels)} kernels; wall {wall:.2f}, of which the "
        f"host's {wall - on_device:.2f}; slowest {slowest:.2f}; overlapped {overlapped:.2f}"
    )


def profile(pusher: Pusher) -> list[tuple[str, float]]:
    return median_call(pusher.push, [], ROUNDS * CALLS_PER_ROUND)


def _milliseconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return 1e3 * (time.perf_counter() - start)


if __name__ == "__main__":
    print(jax.devices()[0].device_kind)
    jobs = [(served.name, each) for served in SERVED for each in pushers(served)]
    # Once CUPTI has been attached, every launch is slower.
    for (name, each), walls in zip(jobs, [time_walls(each) for _, each in jobs], strict=True):
        print(describe(f"{name}, {each.label}", walls, profile(each)), flush=True)
