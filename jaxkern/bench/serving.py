"""`python -m jaxkern.bench.serving [DTYPE]`: a `Vocoder`'s wall times, from NumPy to NumPy."""

import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxkern.bench.models import BIGVGAN
from jaxkern.models import bigvgan
from jaxkern.models.serving.pieces import bucket

CALLS = 21
LENGTHS = (32, 128, 300, 700, 2048, 20_000, 200_000)
BASELINE_LENGTHS = (128, 2048)  # for plain JAX, served in the same way
MIXED_FRAMES = 300
CHUNKS = (1, 20, 52, 180)


def rows(config: dict[str, Any], dtype: str) -> Iterator[tuple[str, str]]:
    """What was timed, and the result. The weights and the frames are random."""
    key, rng = jax.random.key(0), np.random.default_rng(0)
    generator, seconds = _timed(lambda: bigvgan.init(key, config, dtype=dtype))
    yield "init", f"{seconds:.2f} s"
    vocoder, seconds = _timed(lambda: bigvgan.Vocoder(generator))
    yield "Vocoder(generator)", f"{seconds:.2f} s"
    frame_seconds = np.prod(config["upsample_rates"]) / config["sampling_rate"]

    def clip(frames: int) -> np.ndarray:
        return rng.standard_normal((frames, config["num_mels"]), np.float32)

    def measure(call: Callable[[], Any], frames: int) -> str:
        before = vocoder.compile_seconds
        first = _timed(call)[1]
        calls = CALLS if frames < 10_000 else 3
        median = statistics.median(_timed(call)[1] for _ in range(calls))
        text = f"{1e3 * median:.2f} ms, {frames * frame_seconds / median:.0f} × real time"
        return text + f"; the first call {first:.2f} s" * (vocoder.compile_seconds > before)

    for frames in LENGTHS:
        yield f"{frames} frames", measure(partial(vocoder, clip(frames)), frames)
    yield "8 clips of 128 frames", measure(partial(vocoder, [clip(128)] * 8), 8 * 128)
    mixed = [clip(frames) for frames in rng.integers(1, MIXED_FRAMES, 5 * CALLS)]
    yield f"warm_up({MIXED_FRAMES})", f"{_timed(partial(vocoder.warm_up, MIXED_FRAMES))[1]:.2f} s"
    yield "then random lengths", _spread([(len(m), _timed(partial(vocoder, m))[1]) for m in mixed])
    for frames in CHUNKS:
        stream = vocoder.stream([clip(2 * generator.context), *[clip(frames)] * (CALLS + 1)])
        next(stream)
        yield f"a stream's chunk of {frames}", measure(partial(next, stream), frames)
    vocoder = bigvgan.Vocoder(generator, implementation="xla")
    for frames in BASELINE_LENGTHS:
        yield f"plain JAX, {frames} frames", measure(partial(vocoder, clip(frames)), frames)


def _spread(calls: Sequence[tuple[int, float]]) -> str:
    """Of the frames and the seconds of each call."""
    by_bucket = defaultdict(list)
    for frames, seconds in calls:
        by_bucket[bucket(frames)].append(seconds)
    worst = max(max(times) / statistics.median(times) for times in by_bucket.values())
    median = statistics.median(seconds for _, seconds in calls)
    return f"{1e3 * median:.2f} ms, and at most {worst:.2f} times the median of the call's bucket"


def _timed(call: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return jax.block_until_ready(call()), time.perf_counter() - start


if __name__ == "__main__":
    print(jax.devices()[0].device_kind)
    for label, result in rows(BIGVGAN, sys.argv[1] if sys.argv[1:] else "bfloat16"):
        print(f"{label + ':':26}{result}", flush=True)
