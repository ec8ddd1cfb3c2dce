"""HiFi-GAN's cases: its generator, and its period discriminator on jaxkern's public ops."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

import jaxkern
from jaxkern.bench.case import TRAINING, Case, Input, Mode
from jaxkern.bench.models import HIFIGAN, model_case

LEAKY = ("leaky_relu", 0.1)
# Rounding flips some of a leaky ReLU's slopes, in a chain of many layers.
TOLERANCES = {"forward": 0.1, "forward + gradient": 0.25}
PERIODS, WIDTHS = (2, 3, 5, 7, 11), (1, 32, 128, 512, 1024, 1024, 1)

Params = Mapping[str, tuple[Array, Array]]  # each layer's kernel and bias


def discriminate(params: Params, wave: Array, **options: Any) -> Array:
    """`[B, samples]` to `[B, scores]`, those of all periods side by side."""
    scores = []
    for period in PERIODS:
        padded = jnp.pad(wave, [(0, 0), (0, -wave.shape[1] % period)], "reflect")
        x = padded.reshape(len(wave), -1, period).mT[..., None]  # a clip for each phase
        for index in range(len(WIDTHS) - 1):
            kernel, bias = params[f"{period}.{index}"]
            x = jaxkern.conv1d(
                x, kernel, bias=bias, activation=LEAKY if kernel.shape[2] > 1 else None,
                stride=3 if index < 4 else 1, padding=len(kernel) // 2, **options,
            )  # fmt: skip
        scores.append(x.reshape(len(wave), -1))
    return jnp.concatenate(scores, 1)


def generator(
    frames: int, dtype: DTypeLike, mode: Mode = "forward", batch: int = 1, channels: int = 512
) -> Case:
    """V1, with random weights."""
    label, config = (
        f"HiFi-GAN V1, {batch} × {frames} frames",
        {"upsample_initial_channel": channels},
    )
    options = {"implementation": None, "tolerance": TOLERANCES[mode]}
    return model_case(label, HIFIGAN | config, (batch, frames), dtype, mode, **options)


def discriminator(shape: tuple[int, int], dtype: DTypeLike, widths: Sequence[int] = WIDTHS) -> Case:
    shapes = {
        f"{period}.{index}": (5 if outputs > 1 else 3, inputs, outputs)
        for period in PERIODS
        for index, (inputs, outputs) in enumerate(pairwise(widths))
    }
    inputs = [Input(shape, dtype)]
    for kernel in shapes.values():
        inputs += [
            Input(kernel, dtype, math.prod(kernel[:2]) ** -0.5),
            Input(kernel[2:], dtype, 0.02),
        ]

    def function(wave: Array, *flat: Array, implementation: Any) -> Array:
        params = dict(zip(shapes, zip(flat[::2], flat[1::2], strict=True), strict=True))
        return discriminate(params, wave, implementation=implementation)

    label, mode = f"its period discriminator, {list(shape)}", TRAINING[1]
    return Case(label, function, inputs, mode, implementation=None, tolerance=TOLERANCES[mode])


def gpu_table() -> Iterator[Case]:
    for dtype in (jnp.bfloat16, jnp.float32):
        yield generator(2048, dtype)
        yield discriminator((8, 65536), dtype)
    # In bfloat16 so many slopes flip that the formula's own gradient is no reference.
    yield generator(32, jnp.float32, "forward + gradient", batch=16)


def cpu_table() -> Iterator[Case]:
    yield generator(8, jnp.float32, channels=32)
    yield discriminator((2, 4096), jnp.float32, (1, 8, 8, 16, 16, 16, 1))
