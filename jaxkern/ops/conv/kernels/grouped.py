"""Grouped layers on the dense kernels, which need each group to fill whole tiles.

So narrow groups share a block, whose weights are zeros off the diagonal, and a block's channels are
padded if need be. The kernels then see each block as one group.
"""

import math
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray

from jaxkern.ops.conv.kernels.dense import SLICE_BYTES, TAP_CYCLES
from jaxkern.ops.conv.kernels.layout import (
    ALIGNMENT,
    BOX,
    COPIED_ELEMENT_CYCLES,
    pad_to,
    product_cycles,
    round_up,
)
from jaxkern.ops.conv.layer import Layer, Operands, WeightGradient, swap_channels
from jaxkern.ops.conv.window import Window


def pays(x: ShapedArray, y: ShapedArray) -> bool:
    return x.size != 0 and y.size != 0


@dataclass(frozen=True)
class Blocks:
    """How a layer's groups are gathered into blocks.

    Attributes:
        inputs, outputs: Of one group.
        share: The groups in a block.
        input_unit: A block's inputs are padded to a multiple of this.
    """

    groups: int
    inputs: int
    outputs: int
    share: int
    input_unit: int

    @classmethod
    def of_layer(cls, operands: Operands, layer: Layer) -> "Blocks":
        x, outputs = operands.x, layer.outputs(operands.kernel)
        return cls._fastest(layer.window, layer.groups, x, outputs, ALIGNMENT)

    @classmethod
    def of_gradient(cls, x: Array, g: Array, gradient: WeightGradient) -> "Blocks":
        """That kernel multiplies whole boxes of inputs."""
        unit = BOX if gradient.window.stride > 1 else ALIGNMENT
        return cls._fastest(gradient.window, gradient.groups, x, g.shape[-1], unit, whole=BOX)

    @classmethod
    def _fastest(
        cls, window: Window, groups: int, x: Array, outputs: int, unit: int, whole: int = 1
    ) -> "Blocks":
        def cycles(blocks: Blocks) -> float:
            """For each period of the window."""
            ins, outs = blocks.widths
            slices = max(math.ceil(round_up(ins, whole) * x.dtype.itemsize / SLICE_BYTES), 2)
            tap = slices * product_cycles(outs) + TAP_CYCLES * math.ceil(ins / BOX)
            sides = (x.shape[-1], ins, window.stride), (outputs, outs, window.upsampling)
            copied = sum(n * (a + blocks.count * b) for a, b, n in sides if a != blocks.count * b)
            return blocks.count * window.taps * tap / BOX + copied * COPIED_ELEMENT_CYCLES

        sizes = groups, x.shape[-1] // groups, outputs // groups
        return min((cls(*sizes, n, unit) for n in range(1, min(groups, BOX) + 1)), key=cycles)

    @property
    def count(self) -> int:
        return math.ceil(self.groups / self.share)

    @property
    def widths(self) -> tuple[int, int]:
        """A block's inputs and outputs. A single block is a dense layer, which pads for itself."""
        units = (self.input_unit, BOX) if self.count > 1 else (1, 1)
        return (
            round_up(self.share * self.inputs, units[0]),
            round_up(self.share * self.outputs, units[1]),
        )

    def arrange(self, operands: Operands, layer: Layer) -> tuple[Operands, Layer]:
        kernel = self._arrange_kernel(layer.inputs_first(operands.kernel))
        like_y = jax.tree.map(self.arrange_y, (operands.bias, operands.residuals, operands.primal))
        operands = operands._replace(
            x=self.arrange_x(operands.x),
            kernel=swap_channels(kernel, self.count) if layer.transposed else kernel,
            **dict(zip(("bias", "residuals", "primal"), like_y, strict=True)),
        )
        return operands, replace(layer, groups=self.count)

    def arrange_x(self, array: Array) -> Array:
        return self._spread(array, self.inputs, self.widths[0])

    def arrange_y(self, array: Array) -> Array:
        return self._spread(array, self.outputs, self.widths[1])

    def restore_y(self, array: Array) -> Array:
        trimmed = _resize_parts(array, self.count, self.widths[1], self.share * self.outputs)
        return pad_to(trimmed, -1, self.groups * self.outputs)

    def restore_kernel(self, sums: Array) -> Array:
        """The diagonal of each block."""
        sums = pad_to(self.restore_y(sums), 1, self.share * self.inputs)
        split = sums.reshape(len(sums), self.share, self.inputs, sums.shape[2])
        return jnp.where(self._is_diagonal(), split, 0).sum(1)

    def _arrange_kernel(self, kernel: Array) -> Array:
        taps, _, outputs = kernel.shape
        shared = jnp.where(self._is_diagonal(), kernel[:, None], 0)
        merged = shared.reshape(taps, self.share * self.inputs, outputs)
        return self.arrange_y(pad_to(merged, 1, self.widths[0]))

    def _is_diagonal(self) -> Array:
        """`[1, share, 1, outputs of all groups]`: whether the output's group has that place."""
        places = jnp.arange(self.groups * self.outputs) // self.outputs % self.share
        return places[None, None, None] == jnp.arange(self.share)[None, :, None, None]

    def _spread(self, array: Array, each: int, width: int) -> Array:
        filled = pad_to(array, -1, self.count * self.share * each)
        return _resize_parts(filled, self.count, self.share * each, width)


def _resize_parts(array: Array, parts: int, old: int, new: int) -> Array:
    """Pads or trims each of the last axis's equal parts."""
    if old == new:
        return array
    leading = array.shape[:-1]
    return pad_to(array.reshape(*leading, parts, old), -1, new).reshape(*leading, parts * new)
