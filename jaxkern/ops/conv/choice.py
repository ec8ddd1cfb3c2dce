"""The layout that the Hopper kernels are given, and when `implementation=None` uses them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from jax.core import ShapedArray

from jaxkern.ops.conv.convolution import Window
from jaxkern.ops.conv.folding import Folding

ALIGNMENT = 8  # TMA needs lines of 16-bit elements to start on multiples of 16 bytes
BOX = 64  # channels that a kernel loads together
TILE_STEPS, CHUNK_STEPS = 128, 64  # the fewest that the two kernels take from a clip at once
TILE_COLUMNS, MULTIPROCESSORS = 192, 132
SECTOR_BYTES = 32
# With so many lines and multiply-adds, a layer takes ten times as long as a pass over its weights.
LONG_LINES, LONG_LAYER = 16384, 5 * 10**9

Shape = tuple[Any, ...]


@dataclass(frozen=True)
class Layout:
    """What a kernel is given: the signals, perhaps folded, with zeros after their channels.

    Attributes:
        inputs, outputs: The channels of a line, with the zeros.
    """

    folding: Folding | None
    window: Window
    inputs: int
    outputs: int

    @property
    def x_steps(self) -> int:
        return self.folding.x_steps if self.folding else 1

    @property
    def y_steps(self) -> int:
        return self.folding.y_steps if self.folding else 1


def kernel_pays(window: Window, x: ShapedArray, y: ShapedArray, *, is_forward: bool) -> bool:
    """Many short clips need packing. That loses if their window is long, or if it is a forward pass
    that cuDNN runs as it is. So does padding the channels of a narrow layer with one tap, which XLA
    runs as a product with no copies."""
    channels = x.shape[-1], y.shape[-1]
    is_padded = any(count % ALIGNMENT for count in channels)
    if is_forward and is_padded and window.taps == window.period == 1 and max(channels) <= 2 * BOX:
        return False
    if not all(isinstance(size, int) for size in y.shape):
        return True
    if 3 * y.shape[-2] >= TILE_STEPS * window.upsampling or y.size == 0:
        return y.size > 0
    if is_forward and window.upsampling == window.dilation == 1:
        return not _fills_gpu(window, y.shape, BOX)
    return 3 * window.reach <= 2 * TILE_STEPS * window.period or not _fills_gpu(window, y.shape)


def packed_periods(window: Window, x_steps: Any, y: Shape, tile_steps: int) -> int | None:
    """A tile never spans two clips, so many short ones are better laid end to end as one.

    Returns:
        The periods from one clip's start to the next, such that no tap joins two. None if packing
        would save too little.
    """
    if not all(isinstance(size, int) for size in (x_steps, *y)) or not _fills_gpu(window, y):
        return None
    last_x, last_y = (x_steps - 1) * window.upsampling, (y[-2] - 1) * window.stride
    last = max(last_x + max(window.before, 0), last_y + max(window.reach - window.before, 0), 0)
    periods = last // window.period + 1
    return periods if 3 * periods <= 2 * tile_steps else None


def _fills_gpu(window: Window, y: Shape, columns: int = TILE_COLUMNS) -> bool:
    """Whether a tile for each clip would take more than one wave."""
    return math.prod(y[:-2]) * window.upsampling * math.ceil(y[-1] / columns) > MULTIPROCESSORS


def spare_columns(weights: Any, lines: Any, *, are_copied: bool) -> int:
    """The zeros to add to each line of the weights, for a result of so many lines in all.

    TMA is slow on lines that start in the middle of a sector, and each tile loads all the weights.
    But padding takes a pass over them, unless they `are_copied` anyway.
    """
    columns = weights.shape[-1]
    is_slow = columns > BOX and columns * weights.dtype.itemsize % SECTOR_BYTES
    is_long = not isinstance(lines, int) or lines >= max(
        LONG_LINES, LONG_LAYER / (weights.size or 1)
    )
    return -columns % BOX if is_slow and (is_long or are_copied) else 0


def forward_layout(window: Window, inputs: int, outputs: int, dtype: Any) -> Layout:
    def cycles(layout: Layout) -> float:
        w = layout.window
        slices = max(math.ceil(layout.inputs * dtype.itemsize / 32), 2)
        columns = _round_up(layout.outputs, 32)
        products = w.taps * (slices * max(columns / 2, 24 + columns / 4) + 40) / BOX
        return products + 2.7 * w.upsampling * math.ceil(layout.outputs / BOX) + 4

    # Narrow phases are better folded or padded than left in a box that is mostly the next one's.
    unit = ALIGNMENT if inputs > 2 * BOX else BOX
    return _cheapest(unfolded_layout(window, inputs, outputs, unit), inputs, outputs, cycles)


def unfolded_layout(window: Window, inputs: int, outputs: int, phase_unit: int = BOX) -> Layout:
    """With a stride, each phase of x starts on a multiple of `phase_unit`."""
    return Layout(
        None,
        window,
        _round_up(inputs, phase_unit if window.stride > 1 else ALIGNMENT),
        _round_up(outputs, BOX if window.upsampling > 1 else ALIGNMENT),
    )


def weight_gradient_layout(window: Window, inputs: int, outputs: int) -> Layout:
    def cycles(layout: Layout) -> float:
        slots = max(layout.window.taps * math.ceil(layout.inputs / BOX) + 1, 4)
        columns = max(_round_up(layout.outputs, 32), BOX)
        return slots * max(columns / 2, 24 + columns / 4) / 16

    return _cheapest(unfolded_layout(window, inputs, outputs), inputs, outputs, cycles)


def _cheapest(
    unfolded: Layout, inputs: int, outputs: int, cycles: Callable[[Layout], float]
) -> Layout:
    """`cycles` is a multiprocessor's time for each period of a layout's window."""

    def cost(layout: Layout) -> float:
        sides = (layout.x_steps * inputs, layout.inputs), (layout.y_steps * outputs, layout.outputs)
        repeats = layout.window.stride, layout.window.upsampling
        copied = sum(n * (a + b) for n, (a, b) in zip(repeats, sides, strict=True) if a != b)
        if not layout.folding:
            return cycles(layout) + copied / 6
        # Folding takes a pass over the weights, so it must be clearly better.
        return 1.15 * (cycles(layout) + copied / 6) / layout.folding.periods

    return min([unfolded, *_folded_layouts(unfolded.window, inputs, outputs)], key=cost)


def _folded_layouts(window: Window, inputs: int, outputs: int) -> Iterator[Layout]:
    for periods in (1, 2, 4, 8):
        folding = Folding(window, periods)
        channels = folding.x_steps * inputs, folding.y_steps * outputs
        is_narrow = min(channels) <= 2 * BOX
        if is_narrow if periods > 1 else window.period > 1:
            yield Layout(folding, folding.window, *(_round_up(n, ALIGNMENT) for n in channels))


def _round_up(count: int, unit: int) -> int:
    return count + -count % unit
