"""How a convolution's arrays are rearranged for a Hopper kernel. All kinds of kernel share this."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from jax import Array

from jaxkern.ops.conv.folding import Folding, pad_axis, to_lines
from jaxkern.ops.conv.window import Window

ALIGNMENT = 8  # TMA needs lines of 16-bit elements to start on multiples of 16 bytes
BOX = 64  # channels that a kernel loads together
CACHE_LINE = 32  # in floats: each piece of a workspace starts on one
MAX_RESIDUALS = 3  # that a kernel adds. The dense one takes only one after an activation.

# Costs are in cycles of one multiprocessor, measured on an H100.
COPIED_ELEMENT_CYCLES = 1 / 6  # to read or write it in a pass that pads or trims channels
FOLDING_MARGIN = 1.15  # it takes a pass over the weights, so it must be clearly better


@dataclass(frozen=True)
class Layout:
    """What a kernel is given: the signals, perhaps folded, with zeros after their channels.

    Attributes:
        inputs, outputs: The channels of a line, with the zeros.
        groups: More than one need no rearranging here, since `grouped.Blocks` has done it.
    """

    folding: Folding | None
    window: Window
    inputs: int
    outputs: int
    groups: int = 1

    @property
    def x_steps(self) -> int:
        return self.folding.x_steps if self.folding else 1

    @property
    def y_steps(self) -> int:
        return self.folding.y_steps if self.folding else 1

    @property
    def attributes(self) -> dict[str, Any]:
        return self.window.attributes | ({"groups": self.groups} if self.groups > 1 else {})

    def arrange_x(self, x: Array) -> Array:
        return _arrange(x, self.x_steps, self.inputs)

    def arrange_y(self, y: Array) -> Array:
        return _arrange(y, self.y_steps, self.outputs)

    def arrange_kernel(self, kernel: Array) -> Array:
        kernel = self.folding.kernel(kernel) if self.folding else kernel
        return pad_to(pad_to(kernel, 1, self.inputs // self.groups), 2, self.outputs)


def unfolded_layout(window: Window, inputs: int, outputs: int, phase_unit: int = BOX) -> Layout:
    """With a stride, each phase of x starts on a multiple of `phase_unit`."""
    return Layout(
        None,
        window,
        round_up(inputs, phase_unit if window.stride > 1 else ALIGNMENT),
        round_up(outputs, BOX if window.upsampling > 1 else ALIGNMENT),
    )


def cheapest_layout(
    unfolded: Layout, inputs: int, outputs: int, cycles: Callable[[Layout], float]
) -> Layout:
    """`cycles` is the kernel's time for each period of a layout's window."""

    def cost(layout: Layout) -> float:
        sides = (layout.x_steps * inputs, layout.inputs), (layout.y_steps * outputs, layout.outputs)
        repeats = layout.window.stride, layout.window.upsampling
        copied = sum(n * (a + b) for n, (a, b) in zip(repeats, sides, strict=True) if a != b)
        total = cycles(layout) + copied * COPIED_ELEMENT_CYCLES
        return FOLDING_MARGIN * total / layout.folding.periods if layout.folding else total

    return min([unfolded, *_folded_layouts(unfolded.window, inputs, outputs)], key=cost)


def product_cycles(columns: int) -> float:
    """For a box of 64 rows and a slice of 32 bytes. A narrow product waits for shared memory."""
    multiplying, reading_operands = columns / 2, 24 + columns / 4
    return max(multiplying, reading_operands)


def _folded_layouts(window: Window, inputs: int, outputs: int) -> Iterator[Layout]:
    for periods in (1, 2, 4, 8):
        folding = Folding(window, periods)
        channels = folding.x_steps * inputs, folding.y_steps * outputs
        is_narrow = min(channels) <= 2 * BOX
        if is_narrow if periods > 1 else window.period > 1:
            yield Layout(folding, folding.window, *(round_up(n, ALIGNMENT) for n in channels))


def pad_to(array: Array, axis: int, size: Any) -> Array:
    return pad_axis(array, axis, 0, size - array.shape[axis])


def round_up(count: int, unit: int) -> int:
    return count + -count % unit


def _arrange(signal: Array, steps: int, channels: int) -> Array:
    clips = signal.reshape(math.prod(signal.shape[:-2]), *signal.shape[-2:])
    return pad_to(to_lines(clips, steps), 2, channels)
