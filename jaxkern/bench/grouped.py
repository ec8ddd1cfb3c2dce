"""Depthwise and grouped convolutions, each with a bias. XLA is timed on lax's convolution."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

import jaxkern
from jaxkern.bench import convolutions
from jaxkern.bench.case import TRAINING, Case, Input, Mode, Resize
from jaxkern.bench.convolutions import Layer

MEAN_SEGMENT = 256  # steps


class Depthwise(NamedTuple):
    """It is causal."""

    batch: int
    steps: int
    channels: int
    taps: int
    dilation: int = 1
    has_silu: bool = False

    @property
    def label(self) -> str:
        return str(tuple(self[:5])) + ", SiLU" * self.has_silu

    def resized(self, resize: Resize) -> "Depthwise":
        return self._replace(steps=resize(self.steps), channels=resize(self.channels))


# Of Mamba, ConvNeXt, SNAC and Conformer.
DEPTHWISE = [
    Depthwise(4, 4096, 8192, 4, has_silu=True),
    Depthwise(32, 2048, 512, 7),
    Depthwise(4, 131072, 128, 7, 9),
    Depthwise(64, 750, 1024, 31),
]
# No tile and no rule was fitted to these.
RAGGED = [
    Depthwise(3, 3001, 5376, 4, has_silu=True),
    Depthwise(19, 1499, 328, 15),
    Depthwise(7, 55001, 96, 7, 3),
]
GROUPED = [
    Layer(32, 8192, 128, 128, 41, stride=2, groups=4),
    Layer(32, 512, 512, 1024, 41, stride=4, groups=16),
    Layer(16, 750, 1024, 1024, 128, groups=16),
    Layer(11, 499, 768, 768, 128, groups=16, source="wav2vec2"),
    Layer(16, 2051, 64, 256, 41, stride=4, groups=16, source="MelGAN"),
]


def depthwise(layer: Depthwise, dtype: DTypeLike, mode: Mode) -> Case:
    def function(x: Array, kernel: Array, bias: Array, *ids: Array, implementation: Any) -> Array:
        return jaxkern.conv1d(
            x, kernel, bias=bias, activation="silu" if layer.has_silu else None,
            segment_ids=ids[0] if ids else None, dilation=layer.dilation, padding="CAUSAL",
            groups=layer.channels, implementation=implementation,
        )  # fmt: skip

    def baseline(x: Array, kernel: Array, bias: Array) -> Array:
        z = bias + lax.conv_general_dilated(
            x, kernel, [1], [((layer.taps - 1) * layer.dilation, 0)], None, [layer.dilation],
            ("NWC", "WIO", "NWC"), layer.channels,
        )  # fmt: skip
        return jax.nn.silu(z) if layer.has_silu else z

    x = Input(layer[:3], dtype)
    inputs = [
        x,
        Input((layer.taps, 1, layer.channels), dtype, layer.taps**-0.5),
        Input(layer[2:3], dtype),
    ]
    return Case(
        layer.label, function, inputs, mode, traffic=x.bytes * (2 if mode == "forward" else 5),
        baseline=baseline, implementation=None,
        resized=lambda resize: depthwise(layer.resized(resize), dtype, mode),
    )  # fmt: skip


def packed(layer: Depthwise, dtype: DTypeLike, mode: Mode) -> Case:
    """lax has no segments, so XLA is timed on our formula."""
    case = depthwise(layer, dtype, mode)
    ids = Input(layer[:2], jnp.int32, high=max(layer.steps // MEAN_SEGMENT, 2), is_sorted=True)
    inputs = [*case.inputs, ids]
    return replace(case, label=f"{case.label}, packed", inputs=inputs, baseline=None, resized=None)


def quick(mode: Mode) -> Case:
    return depthwise(Depthwise(2, 1024, 256, 4, has_silu=True), jnp.float32, mode)


def depthwise_table() -> Iterator[Case]:
    for dtype, mode, layer in product((jnp.bfloat16, jnp.float32), TRAINING, DEPTHWISE):
        yield depthwise(layer, dtype, mode)
    for mode, layer in product(TRAINING, DEPTHWISE):
        yield packed(layer, jnp.bfloat16, mode)
    for mode, layer in product(TRAINING, RAGGED):
        case = depthwise(layer, jnp.bfloat16, mode)
        yield replace(case, label=f"ragged, {case.label}")


def grouped_table() -> Iterator[Case]:
    for mode, layer in product(TRAINING, GROUPED):
        yield convolutions.case(layer, jnp.bfloat16, mode)


def cpu_grouped_table() -> Iterator[Case]:
    layer = Layer(2, 512, 128, 128, 41, stride=2, groups=4)
    return (convolutions.case(layer, jnp.float32, mode) for mode in TRAINING)
