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
from jaxkern.bench.timer import median_call
from jaxkern.models.bigvgan import Generator
from jaxkern.models.bigvgan.config import Architecture
from jaxkern.models.bigvgan.generator import parameter_dtype

# bigvgan_v2_24khz_100band_256x, which has 112M parameters.
LARGE: dict[str, Any] = {
    "resblock": "1",
    "upsample_rates": [4, 4, 2, 2, 2, 2],
    "upsample_kernel_sizes": [8, 8, 4, 4, 4, 4],
    "upsample_initial_channel": 1536,
    "resblock_kernel_sizes": [3, 7, 11],
    "resblock_dilation_sizes": [[1, 3, 5]] * 3,
    "use_tanh_at_final": False,
    "use_bias_at_final": False,
    "activation": "snakebeta",
    "snake_logscale": True,
    "num_mels": 100,
    "sampling_rate": 24000,
}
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
TOLERANCE = 0.1  # for a chain of a hundred layers, whose convolutions a GPU rounds to TF32


def generator(
    config: dict[str, Any], batch: int, frames: int, dtype: DTypeLike, mode: Mode
) -> Case:
    shapes = Architecture(config).shapes()

    def function(mel: Array, *params: Array, implementation: Implementation) -> Array:
        model = Generator(config, dict(zip(shapes, params, strict=True)))
        return model(mel, implementation=implementation)

    def scale(shape: tuple[int, ...]) -> float:  # so that the wave neither vanishes nor clips
        return 0.4 * math.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.02

    weights = [Input(s, parameter_dtype(name, dtype), scale(s)) for name, s in shapes.items()]
    samples = batch * frames * math.prod(config["upsample_rates"])
    millions = sum(map(math.prod, shapes.values())) / 1e6
    return Case(
        f"{millions:.3g}M generator, batch {batch}, {frames} frames",
        function,
        [Input((batch, frames, config["num_mels"]), dtype), *weights],
        mode,
        audio_seconds=samples / config["sampling_rate"],
        tolerance=TOLERANCE,
    )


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
