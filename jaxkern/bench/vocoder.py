"""BigVGAN's cases, with random weights. `python -m jaxkern.bench.vocoder` profiles it on a GPU."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate, product
from operator import mul
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxkern import anti_alias_snake
from jaxkern._core.primitive import Implementation
from jaxkern.bench.case import Case, Input, Mode
from jaxkern.bench.models import BIGVGAN as LARGE
from jaxkern.bench.models import TOLERANCE, model_case
from jaxkern.bench.timer import median_call
from jaxkern.models.bigvgan import Generator

SMALL = {
    **LARGE,
    "upsample_initial_channel": 64,
    "resblock_kernel_sizes": [3],
    "resblock_dilation_sizes": [[1]],
}
ACTIVATIONS_PER_STAGE = 18
PROFILED: list[tuple[int, int, Mode]] = [
    (1, 128, "forward"),
    (1, 2048, "forward"),
    (4, 256, "forward + gradient"),
]


def generator(
    config: dict[str, Any], batch: int, frames: int, dtype: DTypeLike, mode: Mode
) -> Case:
    seconds = batch * frames * math.prod(config["upsample_rates"]) / config["sampling_rate"]
    millions = sum(math.prod(each.shape) for each in Generator.parameters(config).values()) / 1e6
    label = f"{millions:.3g}M generator, batch {batch}, {frames} frames"
    return model_case(label, config, (batch, frames), dtype, mode, audio_seconds=seconds)


def activations(frames: int, dtype: DTypeLike) -> Case:
    """The large generator's activations, each feeding the next in its stage."""
    lengths = accumulate(LARGE["upsample_rates"], mul)
    signals = [
        Input((1, frames * n, LARGE["upsample_initial_channel"] >> i), dtype)
        for i, n in enumerate(lengths, 1)
    ]
    counts = [ACTIVATIONS_PER_STAGE] * (len(signals) - 1) + [ACTIVATIONS_PER_STAGE + 1]

    def function(*arrays: Array, implementation: Implementation) -> Any:
        results = []
        for x, alpha, count in zip(arrays, arrays[len(signals) :], counts, strict=False):
            for _ in range(count):  # a large beta keeps the chain from magnifying its rounding
                x = anti_alias_snake(
                    x, alpha, alpha + 4, log_scale=True, implementation=implementation
                )
            results.append(x)
        return results

    return Case(
        f"its {sum(counts)} activations, {frames} frames",
        function,
        [*signals, *(Input(x.shape[-1:], jnp.float32, 0.2) for x in signals)],
        traffic=sum(2 * x.bytes * count for x, count in zip(signals, counts, strict=True)),
        tolerance=TOLERANCE,
    )


def gpu_table() -> Iterator[Case]:
    for dtype in (jnp.float32, jnp.bfloat16):
        yield generator(LARGE, 1, 2048, dtype, "forward")
        yield activations(2048, dtype)
    yield generator(LARGE, 4, 256, jnp.float32, "forward + gradient")


def profile(case: Case) -> dict[str, float]:
    """Microseconds by kind of kernel, from the median of five calls."""
    arguments = [argument.sample(seed) for seed, argument in enumerate(case.arguments())]
    program = case.program("ffi").lower(*case.structs()).compile()
    times: dict[str, float] = defaultdict(float)
    for name, microseconds in median_call(program, arguments, calls=5):
        times[_kind(name)] += microseconds
    return times


def _kind(kernel: str) -> str:
    if "fusion" in kernel or "move_taps" in kernel:
        return "other"
    if "anti_alias_conv" in kernel:
        return "fused"
    if "weight_gradient" in kernel or "add_parts" in kernel:
        return "weight gradient"
    if any(word in kernel for word in ("conv", "gemm", "xmma", "cutlass", "grad")):
        return "convolution"
    return "activation" if "jaxkern" in kernel else "other"


if __name__ == "__main__":
    print(jax.devices()[0].device_kind)
    for (batch, frames, mode), dtype in product(PROFILED, ("bfloat16", "float32")):
        times = profile(generator(LARGE, batch, frames, dtype, mode))
        parts = ", ".join(f"{kind} {time:.0f}" for kind, time in sorted(times.items()))
        print(f"{batch} × {frames} frames, {mode}, {dtype}: {sum(times.values()):.0f} µs ({parts})")
