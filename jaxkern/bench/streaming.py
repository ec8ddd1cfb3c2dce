"""`python -m jaxkern.bench.streaming`: the kernel time of a stream's step."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import jaxkern
from jaxkern.bench import accelerated
from jaxkern.bench.case import Input
from jaxkern.bench.timer import CALLS_PER_ROUND, ROUNDS, median_call

DTYPE = jnp.bfloat16
WARM_FRAMES = 300  # more than any window here, so that each row's history is full


class Network(NamedTuple):
    name: str
    f: Callable[[Any, Array], Array]
    params: Sequence[Input]
    frame: tuple[int, ...]
    chunks: Sequence[tuple[int, int]]  # rows, and frames


def _decoder(params: Any, x: Array) -> Array:
    return accelerated.decode(x, *params, layout="NWC", design=accelerated.QWEN)


def _mamba(params: Any, x: Array) -> Array:
    kernel, bias = params
    return jaxkern.conv1d(
        x, kernel, bias=bias, activation="silu", padding="CAUSAL", groups=len(bias)
    )


def _attention(window: int, _: Any, x: Array) -> Array:
    return jaxkern.sliding_window_attention(x, x, x, window=window)


def networks(channels: int = 1536) -> Iterator[Network]:
    """The last chunk of each is one that nothing was tuned on."""
    weights = accelerated.parameters(channels, accelerated.QWEN.strides, DTYPE)
    chunks = [(1, 4), (64, 4), (512, 8), (37, 3)]
    yield Network("Qwen's causal decoder", _decoder, weights, (accelerated.LATENTS,), chunks)
    weights = [Input((4, 1, 8192), DTYPE), Input((8192,), DTYPE)]
    yield Network("Mamba's convolution", _mamba, weights, (8192,), [(512, 1), (77, 3)])
    for window, heads, chunks in (250, 8, [(1, 2), (256, 2)]), (72, 16, [(512, 1), (301, 3)]):
        name = f"Attention, {heads} heads of 64 over {window}"
        yield Network(name, partial(_attention, window), [], (heads, 64), chunks)


class _Stepper:
    """A compiled step that donates its own state."""

    def __init__(self, network: Network, rows: int, frames: int) -> None:
        self._params = [each.sample(seed) for seed, each in enumerate(network.params)]
        stream = jaxkern.streaming(network.f, self._params, Input(network.frame, DTYPE).struct)
        self._x, self.state = (
            Input((rows, frames, *network.frame), DTYPE).sample(0),
            stream.init(rows),
        )
        jitted = jax.jit(stream.step, donate_argnums=1)
        self._step = jitted.lower(self._params, self.state, self._x).compile()
        self.label = f"{network.name}, {rows} × {frames}"

    def __call__(self) -> Array:
        self.state, y = self._step(self._params, self.state, self._x)
        return y

    def warm_up(self) -> None:
        for _ in range(WARM_FRAMES // self._x.shape[1]):
            self()


def steppers(networks: Sequence[Network]) -> list[_Stepper]:
    jobs = [(network, *chunk) for network in networks for chunk in network.chunks]
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda job: _Stepper(*job), jobs))


def profile(step: _Stepper) -> list[tuple[str, float]]:
    """The kernels of the median call."""
    step.warm_up()
    return median_call(step, [], ROUNDS * CALLS_PER_ROUND)


def describe(step: _Stepper, kernels: Sequence[tuple[str, float]]) -> str:
    times: dict[str, float] = defaultdict(float)
    for name, microseconds in kernels:
        kind = "history" if "_history" in name else "layers" if "jaxkern" in name else "XLA"
        times[kind] += microseconds
    parts = ", ".join(f"{kind} {time:.1f}" for kind, time in sorted(times.items()))
    megabytes = sum(each.nbytes for each in step.state.values()) / 1e6
    total = f"{sum(times.values()):.1f} µs in {len(kernels)} kernels"
    return f"{step.label}: {total} ({parts}), with {megabytes:.1f} MB of state"


if __name__ == "__main__":
    print(jax.devices()[0].device_kind)
    for each in steppers(list(networks())):
        print(describe(each, profile(each)), flush=True)
