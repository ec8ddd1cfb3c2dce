"""The one timer: kernel time by CUPTI on a GPU, wall time elsewhere."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

Job = tuple[Callable[..., Any], Sequence[Any]]

ROUNDS = 3
CALLS_PER_ROUND = 5
WARM_UP_SECONDS = 0.02  # or the job before leaves its mark on the caches, threads and heap


def on_gpu() -> bool:
    return "cuda" in jax.devices()[0].client.platform_version.lower()


def median_microseconds(jobs: Sequence[Job], *, wall: bool = False) -> list[float]:
    """Times compiled functions in interleaved rounds, so that clock drift affects all alike."""
    sample = _device_times if on_gpu() and not wall else _wall_times
    rounds = [[sample(*job) for job in jobs] for _ in range(ROUNDS)]
    return [statistics.median(t for r in rounds for t in r[n]) for n in range(len(jobs))]


class _AsIfJitted:
    """JAX's profiler would jit any other function, even one that has a state on the host."""

    trace = lower = staticmethod(lambda: None)

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments)


def kernel_times(function: Callable[..., Any], arguments: Sequence[Any]) -> list[tuple[str, float]]:
    """The name and microseconds of each kernel of one call, in order."""
    kernels = _cupti().measure(_AsIfJitted(function), aggregate=False)(*arguments)[1]
    return [(name, 1e3 * milliseconds) for name, milliseconds in kernels]


def median_call(
    function: Callable[..., Any], arguments: Sequence[Any], calls: int
) -> list[tuple[str, float]]:
    """The `kernel_times` of the median of so many calls."""
    profiles = [kernel_times(function, arguments) for _ in range(calls)]
    return sorted(profiles, key=lambda kernels: sum(each for _, each in kernels))[calls // 2]


def _cupti() -> Any:
    from jax.experimental.mosaic.gpu.profiler import Cupti  # slow to import, and needs CUDA

    return Cupti(finalize=False)


def _device_times(function: Callable[..., Any], arguments: Sequence[Any]) -> list[float]:
    times = _cupti().measure(function, iterations=CALLS_PER_ROUND)(*arguments)[1]
    return [1e3 * milliseconds for milliseconds in times or [0]]  # None if no kernel ran


def _wall_times(function: Callable[..., Any], arguments: Sequence[Any]) -> list[float]:
    def call() -> float:
        start = time.perf_counter()
        jax.block_until_ready(function(*arguments))
        return time.perf_counter() - start

    warmed = 0.0
    while warmed < WARM_UP_SECONDS:
        warmed += call()
    return [1e6 * call() for _ in range(CALLS_PER_ROUND)]
