"""The one timer: kernel time by CUPTI on a GPU, wall time elsewhere."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

Job = tuple[Callable[..., Any], Sequence[Any]]

ROUNDS = 3
CALLS_PER_ROUND = 5


def on_gpu() -> bool:
    return "cuda" in jax.devices()[0].client.platform_version.lower()


def median_microseconds(jobs: Sequence[Job]) -> list[float]:
    """Times compiled functions in interleaved rounds, so that clock drift affects all alike."""
    sample = _device_times if on_gpu() else _wall_times
    rounds = [[sample(*job) for job in jobs] for _ in range(ROUNDS)]
    return [statistics.median(t for r in rounds for t in r[n]) for n in range(len(jobs))]


def _device_times(function: Callable[..., Any], arguments: Sequence[Any]) -> list[float]:
    from jax.experimental.mosaic.gpu.profiler import Cupti  # slow to import, and needs CUDA

    measure = Cupti(finalize=False).measure(function, iterations=CALLS_PER_ROUND)
    return [1e3 * milliseconds for milliseconds in measure(*arguments)[1] or [0]]  # or no kernel


def _wall_times(function: Callable[..., Any], arguments: Sequence[Any]) -> list[float]:
    times = []
    for _ in range(1 + CALLS_PER_ROUND):
        start = time.perf_counter()
        jax.block_until_ready(function(*arguments))
        times.append(1e6 * (time.perf_counter() - start))
    return times[1:]  # the first call warms the caches
