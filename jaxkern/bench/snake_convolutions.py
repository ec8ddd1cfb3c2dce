"""The cases of `snake_conv1d`, each beside the two calls that it stands for."""

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

import jaxkern
from jaxkern.bench.case import Case, Input, Mode


class Layer(NamedTuple):
    """It has a bias, and as many outputs as inputs."""

    source: str
    batch: int
    steps: int
    channels: int
    taps: int
    dilation: int = 1
    residual: bool = False

    @property
    def anti_alias(self) -> bool:
        return self.source.startswith("BigVGAN")

    @property
    def label(self) -> str:
        options = [f"dilation {self.dilation}"] * (self.dilation > 1) + ["residual"] * self.residual
        return ", ".join([self.source, str(tuple(self[1:5])), *options])


TUNED = [
    Layer("DAC", 1, 441344, 96, 7, 3),
    Layer("DAC", 1, 220672, 192, 1, residual=True),
    Layer("DAC", 1, 55168, 384, 7, 9),
    Layer("BigVGAN", 1, 131072, 96, 7, 3),
    Layer("BigVGAN", 1, 262144, 48, 3, residual=True),
    Layer("BigVGAN", 1, 524288, 24, 11, 5),
]
# No tile and no rule was fitted to these.
HELD_BACK = [
    Layer("DAC's encoder", 4, 44032, 64, 7, 9),
    Layer("DAC's encoder", 16, 2752, 256, 1, residual=True),
    Layer("Kokoro", 1, 48000, 128, 11, 5),
    Layer("Stable Audio", 2, 16384, 512, 7),
    Layer("BigVGAN base", 1, 131072, 64, 7, residual=True),
    Layer("BigVGAN base", 8, 25600, 32, 11, 3),
    Layer("BigVGAN, short", 1, 16384, 48, 7, 5),
]


def case(layer: Layer, dtype: DTypeLike, mode: Mode = "forward", *, fused: bool = True) -> Case:
    def function(
        x: Array, alpha: Array, beta: Array, kernel: Array, bias: Array, *rest: Array, **choice: Any
    ) -> Array:
        options: dict[str, Any] = {"bias": bias, "dilation": layer.dilation}
        options["residual"] = rest[0] if layer.residual else None
        if fused:
            return jaxkern.snake_conv1d(
                x, alpha, beta, kernel, anti_alias=layer.anti_alias, log_scale=True, **options,
                **choice,
            )  # fmt: skip
        activate = jaxkern.anti_alias_snake if layer.anti_alias else jaxkern.snake
        x = activate(x, alpha, beta, log_scale=True, **choice)
        return jaxkern.conv1d(x, kernel, **options, **choice)

    width, signal = layer.channels, Input(tuple(layer[1:4]), dtype)
    inputs = [
        signal,
        *[Input((width,), jnp.float32, 0.2)] * 2,
        Input((layer.taps, width, width), dtype, (layer.taps * width) ** -0.5),
        Input((width,), dtype),
        *[signal] * layer.residual,
    ]
    label = layer.label if fused else f"{layer.label}, as two calls"
    traffic = (2 + layer.residual) * signal.bytes if mode == "forward" else None
    return Case(label, function, inputs, mode, traffic, implementation=None, tolerance=4e-3)


def quick(mode: Mode) -> Case:
    return case(Layer("BigVGAN", 1, 1024, 48, 7, 3), jnp.float32, mode)


def table() -> Iterator[Case]:
    for dtype, layer, fused in product(
        (jnp.bfloat16, jnp.float32), TUNED + HELD_BACK, (True, False)
    ):
        yield case(layer, dtype, fused=fused)
