"""The decoder of DAC, the Descript Audio Codec, on jaxkern's public ops. docs/dac.md shows it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

import jaxkern
from jaxkern.bench.case import Case, Input


def convert(state_dict: Mapping[str, Any], dtype: DTypeLike) -> dict[str, Array]:
    """From the arrays of transformers' `DacDecoder`, with any weight norm removed."""
    params = {}
    for name, value in state_dict.items():
        if name.endswith("weight"):
            value = value.transpose(2, 0, 1) if "conv_t" in name else value.T
        params[name] = jnp.asarray(value, jnp.float32 if name.endswith("alpha") else dtype)
    return params


def decode(params: Mapping[str, Array], x: Array, strides: Sequence[int], **options: Any) -> Array:
    """`[B, frames, latents]` to `[B, samples]`."""

    def layer(x: Array, unit: str, n: int, conv: int | None = None, **more: Any) -> Array:
        alpha, name = params[f"{unit}snake{n}.alpha"], f"{unit}conv{conv or n}"
        kernel, bias = params[f"{name}.weight"], params[f"{name}.bias"]
        return jaxkern.snake_conv1d(x, alpha, None, kernel, bias=bias, **more, **options)

    x = jaxkern.conv1d(x, params["conv1.weight"], bias=params["conv1.bias"], **options)
    for i, stride in enumerate(strides):
        kernel, bias = (params[f"block.{i}.conv_t1.{key}"] for key in ("weight", "bias"))
        x = jaxkern.snake(x, params[f"block.{i}.snake1.alpha"], **options)
        x = jaxkern.conv_transpose1d(
            x, kernel, stride=stride, bias=bias, padding=(stride + 1) // 2, **options
        )
        for j, dilation in enumerate((1, 3, 9), 1):
            unit = f"block.{i}.res_unit{j}."
            x = layer(layer(x, unit, 1, dilation=dilation), unit, 2, residual=x)
    return jnp.tanh(layer(x, "", 1, conv=2)[..., 0])


def shapes(latents: int, channels: int, strides: Sequence[int]) -> Iterator[tuple[str, Any]]:
    """The names and shapes that `convert` gives."""

    def conv(name: str, *shape: int) -> Iterator[tuple[str, Any]]:
        yield from {f"{name}.weight": shape, f"{name}.bias": shape[2:]}.items()

    yield from conv("conv1", 7, latents, channels)
    for i, stride in enumerate(strides):
        yield f"block.{i}.snake1.alpha", (1, channels, 1)
        yield from conv(f"block.{i}.conv_t1", 2 * stride, channels, channels // 2)
        channels //= 2
        for unit in (f"block.{i}.res_unit{j}" for j in (1, 2, 3)):
            for n, taps in ((1, 7), (2, 1)):
                yield f"{unit}.snake{n}.alpha", (1, channels, 1)
                yield from conv(f"{unit}.conv{n}", taps, channels, channels)
    yield "snake1.alpha", (1, channels, 1)
    yield from conv("conv2", 7, channels, 1)


def decoder(frames: int, dtype: DTypeLike, channels: int = 1536) -> Case:
    """The 44 kHz model's, with random weights. 862 frames are ten seconds."""
    latents, strides = 1024, (8, 8, 4, 2)
    layout = dict(shapes(latents, channels, strides))

    def function(x: Array, *params: Array, implementation: Any) -> Array:
        named = dict(zip(layout, params, strict=True))
        return decode(named, x, strides, implementation=implementation)

    def weight(name: str, shape: tuple[int, ...]) -> Input:
        if name.endswith("alpha"):
            return Input(shape, jnp.float32)
        return Input(shape, dtype, 0.4 * math.prod(shape[:2]) ** -0.5 if shape[1:] else 0.02)

    return Case(
        f"DAC's 44 kHz decoder, {frames} frames",
        function,
        [Input((1, frames, latents), dtype), *(weight(*entry) for entry in layout.items())],
        implementation=None,
        tolerance=0.1,  # for a chain of thirty layers
    )


def gpu_table() -> Iterator[Case]:
    return (decoder(862, dtype) for dtype in (jnp.bfloat16, jnp.float32))
