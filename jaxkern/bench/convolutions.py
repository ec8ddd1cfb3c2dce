"""The convolutions' cases, each with a bias. XLA is timed on `lax.conv_general_dilated`."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

import jaxkern
from jaxkern.bench.case import TRAINING, Case, Input, Mode, Resize


class Layer(NamedTuple):
    """It pads both ends alike, so as to keep the length apart from the stride or upsampling."""

    batch: int
    steps: int
    inputs: int
    outputs: int
    taps: int
    dilation: int = 1
    stride: int = 1
    upsampling: int = 1
    groups: int = 1
    source: str = ""

    @property
    def padding(self) -> int:
        return ((self.taps - 1) * self.dilation + 2 - self.stride * self.upsampling) // 2

    def resized(self, resize: Resize) -> "Layer":
        steps = resize(self.steps)
        inputs, outputs = (resize(n // self.groups) * self.groups for n in self[2:4])
        return self._replace(steps=steps, inputs=inputs, outputs=outputs, source="")

    @property
    def label(self) -> str:
        options = [f"{k} {v}" for k, v in zip(self._fields[5:9], self[5:9], strict=True) if v > 1]
        return ", ".join([*filter(None, [self.source]), str(tuple(self[:5])), *options])


TUNED = [
    Layer(1, 8192, 768, 768, 11, 5),
    Layer(1, 65536, 192, 192, 7, 3),
    Layer(16, 2048, 256, 256, 7, 3),
    Layer(1, 441344, 96, 96, 7, 9),
    Layer(1, 524288, 24, 24, 7),
    Layer(1, 6896, 768, 384, 16, upsampling=8),
    Layer(16, 32, 512, 256, 16, upsampling=8),
]
# No tile and no rule was fitted to these.
HELD_BACK = [
    Layer(1, 800, 80, 512, 7, source="HiFi-GAN"),
    Layer(16, 2048, 128, 128, 11, 5, source="HiFi-GAN"),
    Layer(1, 102400, 64, 32, 4, upsampling=2, source="HiFi-GAN"),
    Layer(16, 8192, 32, 32, 7, 3, source="HiFi-GAN"),
    Layer(16, 8192, 32, 1, 7, source="HiFi-GAN"),
    Layer(4, 44032, 1, 64, 7, source="DAC"),
    Layer(4, 44032, 64, 64, 1, source="DAC"),
    Layer(8, 5504, 256, 512, 16, stride=8, source="DAC"),
    Layer(4, 688, 512, 1024, 16, stride=8, source="DAC"),
    Layer(16, 60, 512, 512, 5, source="Kokoro"),
    Layer(1, 400, 1090, 1024, 3, source="Kokoro"),
    Layer(1, 8000, 256, 128, 12, upsampling=6, source="Kokoro"),
    Layer(1, 48001, 128, 22, 7, source="Kokoro"),
    Layer(8, 3000, 80, 384, 3, source="Whisper"),
    Layer(8, 3000, 1280, 1280, 3, stride=2, source="Whisper"),
    Layer(8, 16000, 64, 128, 3, 256, source="WaveNet"),
    Layer(16, 800, 192, 384, 5, source="WaveNet"),
    Layer(64, 32, 192, 384, 5, source="WaveNet"),
]
# A tile and the rule for short clips were fitted to these.
FITTED = [
    Layer(176, 28, 512, 1024, 5, stride=3, source="HiFi-GAN, fitted"),
    Layer(32, 28, 1024, 512, 7, source="DAC, fitted"),
    Layer(4, 22016, 128, 256, 8, stride=4, source="DAC, fitted"),
]
# Too few steps to give every multiprocessor a tile, or too few in a clip to fill one.
SHORT = [
    Layer(1, 16, 768, 768, 7, 3),
    Layer(1, 64, 768, 768, 11, 3),
    Layer(1, 512, 768, 768, 11, 3),
    Layer(64, 4, 1536, 1536, 7, 3),
    Layer(256, 32, 768, 768, 7, 3),
    Layer(3, 37, 904, 712, 5, source="ragged"),
    Layer(57, 13, 1160, 1320, 3, source="ragged"),
    Layer(301, 21, 328, 440, 7, 2, source="ragged"),
]


def case(layer: Layer, dtype: DTypeLike, mode: Mode) -> Case:
    def function(x: Array, kernel: Array, bias: Array, implementation: Any) -> Array:
        options: dict[str, Any] = {"bias": bias, "padding": layer.padding, "groups": layer.groups}
        options |= {"implementation": implementation}
        if layer.upsampling > 1:
            return jaxkern.conv_transpose1d(x, kernel, stride=layer.upsampling, **options)
        return jaxkern.conv1d(x, kernel, stride=layer.stride, dilation=layer.dilation, **options)

    def baseline(x: Array, kernel: Array, bias: Array) -> Array:
        padding = layer.padding
        if layer.upsampling > 1:
            kernel, padding = kernel[::-1], layer.taps - 1 - padding
        sums = lax.conv_general_dilated(
            x, kernel, [layer.stride], [(padding, padding)], [layer.upsampling], [layer.dilation],
            ("NWC", "WIO", "NWC"), layer.groups,
        )  # fmt: skip
        # With the bias fused into it, cuDNN's grouped convolution takes up to 27 times as long.
        return bias + (lax.optimization_barrier(sums) if layer.groups > 1 else sums)

    depth = layer.inputs // layer.groups
    inputs = [
        Input((layer.batch, layer.steps, layer.inputs), dtype),
        Input((layer.taps, depth, layer.outputs), dtype, (layer.taps * depth) ** -0.5),
        Input((layer.outputs,), dtype),
    ]
    return Case(
        layer.label, function, inputs, mode, baseline=baseline, implementation=None, tolerance=2e-3,
        resized=lambda resize: case(layer.resized(resize), dtype, mode),
    )  # fmt: skip


def quick(mode: Mode) -> Case:
    return case(Layer(1, 1024, 96, 96, 7, 3), jnp.float32, mode)


def table() -> Iterator[Case]:
    for dtype, mode, layer in product((jnp.bfloat16, jnp.float32), TRAINING, TUNED):
        yield case(layer, dtype, mode)
    for mode in TRAINING:  # lax is so slow on this one that the formula is the fairer peer
        yield replace(case(TUNED[0], jnp.bfloat16, mode), implementation="xla", resized=None)


def short_table() -> Iterator[Case]:
    return (
        case(layer, dtype, "forward") for dtype in (jnp.bfloat16, jnp.float32) for layer in SHORT
    )


def layers_table() -> Iterator[Case]:
    return (case(layer, jnp.bfloat16, "forward") for layer in HELD_BACK + FITTED)
