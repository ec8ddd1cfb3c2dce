"""Models in plain JAX, as a user would write them, with and without `accelerate`."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

import jaxkern
from jaxkern.bench.case import TRAINING, Case, Input, Mode

LATENTS, DILATIONS = 1024, (1, 3, 9)


class Design(NamedTuple):
    name: str
    strides: tuple[int, ...]
    is_causal: bool


DAC, QWEN = Design("DAC's", (8, 8, 4, 2), False), Design("Qwen's causal", (8, 5, 4, 3), True)


def decode(x: Array, *params: Array, layout: str, design: Design = DAC) -> Array:
    """DAC's decoder. Each layer has an alpha, a kernel and a bias, apart from the first alpha."""
    remaining = iter(params)

    def along_channels(vector: Array) -> Array:
        return vector if layout == "NWC" else vector[:, None]

    def conv(x: Array, dilation: int = 1, upsampling: int = 1) -> Array:
        kernel, bias = next(remaining), next(remaining)
        reach = (len(kernel) - 1) * dilation
        padding = reach + upsampling - 1
        before = reach if design.is_causal else padding // 2
        return along_channels(bias) + lax.conv_general_dilated(
            x, kernel, [1], [(before, padding - before)], [upsampling], [dilation],
            (layout, "WIO", layout),
        )  # fmt: skip

    def layer(x: Array, **window: int) -> Array:
        alpha = along_channels(jnp.exp(next(remaining)))
        return conv(x + jnp.sin(alpha * x) ** 2 / (alpha + 1e-9), **window)

    x = conv(x)
    for stride in design.strides:
        x = layer(x, upsampling=stride)
        for dilation in DILATIONS:
            x = x + layer(layer(x, dilation=dilation))
    return jnp.tanh(layer(x))


def parameters(channels: int, strides: Sequence[int], dtype: DTypeLike) -> Sequence[Input]:
    kernels = [(7, LATENTS, channels)]
    for stride in strides:
        kernels.append((2 * stride, channels, channels := channels // 2))
        kernels += [(7, channels, channels), (1, channels, channels)] * len(DILATIONS)
    inputs = []
    for shape in [*kernels, (7, channels, 1)]:
        inputs += [
            Input(shape[1:2], dtype, 0.25),
            Input(shape, dtype, 0.4 / math.sqrt(shape[0] * shape[1])),
        ]
        inputs.append(Input(shape[2:], dtype, 0.02))
    return inputs[1:]


def _case(label: str, f: Callable[..., Any], inputs: Sequence[Input], mode: Mode) -> Case:
    def function(*arrays: Array, implementation: Any) -> Any:
        return (f if implementation == "xla" else jaxkern.accelerate(f))(*arrays)

    return Case(label, function, inputs, mode, implementation=None, tolerance=0.1)  # for 30 layers


def decoder(
    clips: int,
    frames: int,
    dtype: DTypeLike,
    mode: Mode,
    layout: str,
    channels: int = 1536,
    design: Design = DAC,
) -> Case:
    x = Input((clips, frames, LATENTS) if layout == "NWC" else (clips, LATENTS, frames), dtype)
    label = f"{design.name} decoder, {clips} × {frames} frames, {layout}"
    inputs = [x, *parameters(channels, design.strides, dtype)]
    return _case(label, partial(decode, layout=layout, design=design), inputs, mode)


def of_its_gradient(case: Case) -> Case:
    """`accelerate` around the differentiated program, where `case` has it inside."""
    label = f"{case.label}, accelerate(grad(f))"
    return _case(label, case.program("xla"), case.arguments(), "forward")


def gpu_table() -> Iterator[Case]:
    for layout in "NWC", "NCW":
        yield decoder(1, 862, jnp.bfloat16, "forward", layout)
        yield (training := decoder(16, 33, jnp.float32, TRAINING[1], layout))
        yield of_its_gradient(training)
    yield decoder(1, 4096, jnp.bfloat16, "forward", "NWC", design=QWEN)


def cpu_table() -> Iterator[Case]:
    yield decoder(1, 8, jnp.float32, "forward", "NCW", 128)
    yield (training := decoder(1, 4, jnp.float32, TRAINING[1], "NWC", 64))
    yield of_its_gradient(training)
