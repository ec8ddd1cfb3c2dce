"""The rule for an anti-aliased Snake, as ports of BigVGAN write it.

That is edge padding, an upsampling filter, a trim, the Snake, edge padding and a downsampling
filter. Both filters must be constants, and the same for all channels.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkern.ops.snake import anti_alias_snake
from jaxkern.ops.snake.primitives import MAX_RATIO, MAX_TAPS
from jaxkern.ops.snake.resampling import kaiser_sinc_filter
from jaxkern.transforms.accelerate.convolution import Convolution
from jaxkern.transforms.accelerate.layer import type_name
from jaxkern.transforms.accelerate.padding import edge_padding
from jaxkern.transforms.accelerate.prologues import Prologue, TheirSnake
from jaxkern.transforms.accelerate.snakes import SnakeMatch, snake_before
from jaxkern.transforms.accelerate.views import TIME, Read, View, slice_along
from jaxkern.transforms.constants import evaluate_constant
from jaxkern.transforms.graph import Node, Value, rewrite

MAX_STEPS_BETWEEN = 8  # trims and factors, between the upsampling and the Snake


@dataclass(frozen=True)
class AntiAliasedSnake:
    """A filter of None is our default one."""

    x: View
    y: View
    rank: int
    snake: SnakeMatch
    ratio: int
    up_filter: np.ndarray | None
    down_filter: np.ndarray | None

    @property
    def inputs(self) -> list[Value]:
        return [self.x.value, *self.snake.inputs]

    def __call__(self, arrays: Sequence[Any], node: Node) -> list[Array]:
        read = dict(zip(self.inputs, arrays, strict=True)).__getitem__
        return [self.y.from_ours(self.apply(self.x.to_ours(arrays[0], self.rank), read))]

    def apply(self, x: Array, read: Read, lengths: Array | None = None) -> Array:
        """In our order of axes."""
        snake = self.snake.argument(read)
        return anti_alias_snake(
            x.astype(self.y.value.dtype), snake.alpha, snake.beta, lengths=lengths,
            up_ratio=self.ratio, down_ratio=self.ratio, up_filter=self.up_filter,
            down_filter=self.down_filter,
        )  # fmt: skip

    def as_prologue(self, result: View) -> tuple[View, Prologue] | None:
        is_default = self.ratio == 2 and self.up_filter is None and self.down_filter is None
        if not is_default or result.axes != self.y.axes:
            return None
        return self.x, TheirSnake(self.snake, anti_alias=True)

    def describe(self) -> str:
        return f"anti-aliased Snake {type_name(self.x.value.dtype, self.x.shape(self.rank))}"


def recognise(node: Node) -> None:
    with suppress(jax.errors.InconclusiveDimensionOperation):  # a symbolic clip may be too short
        _recognise(node)


def _recognise(node: Node) -> None:
    down = node.op
    if not isinstance(down, Convolution) or not _is_filter(down, down.window.stride):
        return
    ratio, taps = down.window.stride, down.window.taps
    if not (signal := _before_edges(down, (taps - 1) // 2)):
        return
    if not (snake := snake_before(signal)) or not snake.has_our_derivative:
        return
    if not (found := _upsampling_before(signal.at(snake.x), ratio)):
        return
    up, gain = found
    x = _before_edges(up, up.window.taps - 1 - (up.window.taps - ratio) // 2)
    if not x or up.rank != down.rank or x.shape(up.rank) != down.y.shape(down.rank):
        return
    if signal.shape(down.rank)[TIME] != x.shape(up.rank)[TIME] * ratio:
        return
    up_filter, down_filter = _constant_filter(up), _constant_filter(down)
    if up_filter is not None and down_filter is not None:
        up_filter = _unless_default(up_filter[::-1] * gain / ratio, ratio, up)
        filters = up_filter, _unless_default(down_filter, ratio, down)
        rewrite(node, AntiAliasedSnake(x.before(), down.y, down.rank, snake, ratio, *filters))


def _is_filter(layer: Convolution, ratio: int) -> bool:
    taps, inputs, outputs = layer.kernel.shape(3)
    return (
        inputs == 1
        and outputs == layer.groups
        and layer.window.period == ratio
        and layer.window.dilation == 1
        and all(isinstance(n, int) for n in (taps, layer.window.before))
        and 1 < ratio <= MAX_RATIO
        and 2 * ratio <= taps <= MAX_TAPS
        and layer.is_plain
        and not any(layer.parts())
    )


def _before_edges(layer: Convolution, before: int) -> View | None:
    """Its signal without the edge padding, if the window starts so far ahead of that, and never
    reaches past the padding."""
    w, time = layer.window, layer.x.axis(TIME)
    if time is None or not (edges := edge_padding(layer.x.value, time)):
        return None
    last = (layer.y.shape(layer.rank)[TIME] - 1) * w.stride + w.reach - w.before
    is_inside = w.before < w.upsampling and last < layer.x.value.shape[time] * w.upsampling
    is_aligned = w.before + edges.before * w.upsampling == before
    return layer.x.at(edges.x) if is_inside and is_aligned and edges.x.shape[time] > 1 else None


def _upsampling_before(signal: View, ratio: int) -> tuple[Convolution, float] | None:
    """With the trims that follow it, and the constant factor."""
    value, gain = signal.value, 1.0
    trims: list[Node] = []
    for _ in range(MAX_STEPS_BETWEEN):
        if not (node := value.node):
            break
        if isinstance(up := node.op, Convolution):
            if (
                up.y.axes != signal.axes
                or up.window.upsampling != ratio
                or not _is_filter(up, ratio)
            ):
                break
            for trim in reversed(trims):
                up = up and up.trimmed(trim)
            return (up, gain) if up else None
        if slice_along(node, signal.axis(TIME)):
            value, trims = node.inputs[0], [*trims, node]
        elif node.name == "mul" and (constants := [v for v in node.inputs if v.scalar]):
            value = node.inputs[node.inputs[0] is constants[0]]
            gain *= constants[0].scalar or 1
        else:
            break
    return None


def _constant_filter(layer: Convolution) -> np.ndarray | None:
    if (kernel := evaluate_constant(layer.kernel.value)) is None:
        return None
    taps = np.moveaxis(kernel, layer.kernel.axis(-3) or 0, 0).reshape(layer.window.taps, -1)
    if not (taps == taps[:, :1]).all():
        return None
    return taps[:: -1 if layer.window.flipped else 1, 0].astype(np.float64)


def _unless_default(taps: np.ndarray, ratio: int, layer: Convolution) -> np.ndarray | None:
    """The program's own arithmetic may have rounded the default a few times in float32."""
    ours = kaiser_sinc_filter(ratio)
    error = max(float(jnp.finfo(layer.kernel.value.dtype).eps) / 2, 1e-6) * abs(ours).max()
    return None if taps.shape == ours.shape and abs(taps - ours).max() <= error else taps
