"""HiFi-GAN's generator and its period discriminator, on jaxkern's public ops."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise, product
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

import jaxkern
from jaxkern.bench.case import Case, Input, Mode

LEAKY = ("leaky_relu", 0.1)
MELS, RATES, BLOCK_TAPS, DILATIONS = 80, (8, 8, 2, 2), (3, 7, 11), (1, 3, 5)
PERIODS, WIDTHS = (2, 3, 5, 7, 11), (1, 32, 128, 512, 1024, 1024, 1)

Params = Mapping[str, tuple[Array, Array]]  # each layer's kernel and bias
Shapes = dict[str, tuple[int, int, int]]  # of the kernels


def generate(params: Params, mel: Array, **options: Any) -> Array:
    """`[B, frames, mels]` to `[B, samples]`."""

    def conv(x: Array, name: str, before: Any = LEAKY, **more: Any) -> Array:
        kernel, bias = params[name]
        return jaxkern.conv1d(x, kernel, input_activation=before, bias=bias, **more, **options)

    def block(x: Array, name: str, *others: Array) -> Array:
        """The mean of its result and the `others`."""
        for dilation in DILATIONS:
            addends = others if dilation == DILATIONS[-1] else ()
            y = conv(x, f"{name}.{dilation}.first", dilation=dilation)
            x = conv(
                y, f"{name}.{dilation}.second", residual=(x, *addends), scale=1 / (1 + len(addends))
            )
        return x

    x = conv(mel, "pre", before=None)
    for stage, rate in enumerate(RATES):
        kernel, bias = params[f"up.{stage}"]
        x = jaxkern.conv_transpose1d(
            x, kernel, stride=rate, input_activation=LEAKY, bias=bias, padding=rate // 2, **options
        )
        *others, last = (f"block.{stage}.{taps}" for taps in BLOCK_TAPS)
        x = block(x, last, *(block(x, name) for name in others))
    return conv(x, "post", before="leaky_relu", activation="tanh")[..., 0]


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
    shapes: Shapes = {"pre": (7, MELS, channels)}
    for stage, rate in enumerate(RATES):
        shapes[f"up.{stage}"] = 2 * rate, channels, (channels := channels // 2)
        for taps, dilation, side in product(BLOCK_TAPS, DILATIONS, ("first", "second")):
            shapes[f"block.{stage}.{taps}.{dilation}.{side}"] = taps, channels, channels
    shapes["post"] = 7, channels, 1
    label = f"HiFi-GAN V1, {batch} × {frames} frames"
    return _case(label, generate, Input((batch, frames, MELS), dtype), shapes, mode)


def discriminator(shape: tuple[int, int], dtype: DTypeLike, widths: Sequence[int] = WIDTHS) -> Case:
    shapes = {
        f"{period}.{index}": (5 if outputs > 1 else 3, inputs, outputs)
        for period in PERIODS
        for index, (inputs, outputs) in enumerate(pairwise(widths))
    }
    label = f"its period discriminator, {list(shape)}"
    return _case(label, discriminate, Input(shape, dtype), shapes, "forward + gradient")


def _case(label: str, model: Any, x: Input, shapes: Shapes, mode: Mode) -> Case:
    def function(x: Array, *flat: Array, implementation: Any) -> Array:
        params = dict(zip(shapes, zip(flat[::2], flat[1::2], strict=True), strict=True))
        return model(params, x, implementation=implementation)

    inputs = [x]
    for shape in shapes.values():
        inputs += [
            Input(shape, x.dtype, math.prod(shape[:2]) ** -0.5),
            Input(shape[2:], x.dtype, 0.02),
        ]
    # Rounding flips some of a leaky ReLU's slopes, in a chain of many layers.
    tolerance = 0.1 if mode == "forward" else 0.25
    return Case(label, function, inputs, mode, implementation=None, tolerance=tolerance)


def gpu_table() -> Iterator[Case]:
    for dtype in (jnp.bfloat16, jnp.float32):
        yield generator(2048, dtype)
        yield discriminator((8, 65536), dtype)
    yield generator(32, jnp.bfloat16, "forward + gradient", batch=16)


def cpu_table() -> Iterator[Case]:
    yield generator(8, jnp.float32, channels=32)
    yield discriminator((2, 4096), jnp.float32, (1, 8, 8, 16, 16, 16, 1))
