"""The kernels for a layer with a filter for each channel: ffi_src/ops/depthwise.

They need no tensor cores, and rearrange nothing but for a mesh.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray, max_dim, min_dim

from jaxkern._core.custom_call import call_target
from jaxkern._core.manifest import Target
from jaxkern.ops.activations import attributes_of
from jaxkern.ops.conv.folding import count_lines
from jaxkern.ops.conv.kernels.layout import CACHE_LINE
from jaxkern.ops.conv.layer import Layer, Operands
from jaxkern.ops.conv.window import Window

FORWARD, COTANGENT = Target("depthwise_conv1d"), Target("depthwise_conv1d_cotangent")

# As in `DepthwiseArgs`.
MAX_TAPS, MAX_PERIOD, MAX_STEPS, MAX_SPAN, MAX_PITCH = 64, 256, 2**30, 2**24, 2**25
ROWS_AFTER_TAPS = 3  # of sums: the bias's, alpha's and beta's
# The backward pass needs a set of sums for each block. A block has a slice of a line's bytes.
MAX_BLOCKS, SLICE_BYTES = 3200, 128

# A tile has a slice of the channels, in so many rows of one phase of one clip. The costs are in the
# time that the formula's forward pass takes for a 16-bit multiply-add, measured on an H200.
TILE_ROWS, TILE_COST, ROW_COST, LAUNCH_COST = 256, 5600, 110, 2 * 10**6
UNALIGNED_FACTOR = 5  # where it moves single elements
GRADIENT_FACTOR = 2  # by which the backward kernel's lead is greater, at least
MEMORY_TAPS = 3  # with fewer, memory bounds the formula


def takes(w: Window, x_steps: Any, y_steps: Any, channels: int) -> bool:
    steps = x_steps * w.upsampling, y_steps * w.stride
    return (
        w.taps <= MAX_TAPS
        and w.period <= MAX_PERIOD
        and (w.taps + w.period) * w.dilation + abs(w.before) <= MAX_SPAN
        and channels * w.dilation <= MAX_PITCH
        and all(n <= MAX_STEPS for n in steps if isinstance(n, int))
    )


def pays(window: Window, x: ShapedArray, length: Any, *, is_backward: bool) -> bool:
    """XLA's shifted slices are faster where most of each tile would be empty."""
    if not all(isinstance(size, int) for size in (*x.shape, length)):
        return True
    steps, taps = min(x.shape[-2], length), max(window.taps, MEMORY_TAPS)
    rows = min(steps / window.dilation, TILE_ROWS / window.period)
    line_bytes = x.shape[-1] * x.dtype.itemsize
    row_cost = ROW_COST * (UNALIGNED_FACTOR if line_bytes % 16 else 1)
    formula_cost = taps * rows * min(line_bytes, SLICE_BYTES) / 2
    lead = formula_cost / (TILE_COST + row_cost * rows * window.period)
    if is_backward:
        return x.size > 0 and GRADIENT_FACTOR * lead >= 1
    return lead >= 1 and x.size * taps >= LAUNCH_COST


def call(operands: Operands, layer: Layer, shards: int = 1) -> Array:
    """`shards` is how many parts of the channels XLA may put on different devices."""
    x = operands.x
    y = jax.ShapeDtypeStruct((*x.shape[:-2], layer.length, x.shape[-1]), x.dtype)
    workspaces = [] if operands.segment_ids is None else [_workspace(operands, 0, shards)]
    return _call(FORWARD, [y, *workspaces], [x], operands, layer, shards)[0]


def call_cotangent(
    operands: Operands, g: Array, layer: Layer, wanted: Operands, shards: int = 1
) -> list[Array]:
    """`wanted` has the type of each cotangent to return, and otherwise None."""
    types = wanted.x, wanted.kernel, wanted.bias, wanted.alpha, wanted.beta
    live = sum(1 << index for index, each in enumerate(types) if each is not None)
    results = [each for each in types if each is not None]
    workspace = _workspace(operands, _partial_sums(operands.x, g, layer) if live > 1 else 0, shards)
    signals = [operands.x, g]
    return _call(COTANGENT, [*results, workspace], signals, operands, layer, shards, live=live)[:-1]


def _call(
    target: Target,
    types: Sequence[Any],
    signals: Sequence[Array],
    operands: Operands,
    layer: Layer,
    shards: int,
    **attributes: Any,
) -> list[Array]:
    """Passes the operands in binding.cc's order."""
    clips = math.prod(operands.x.shape[:-2])

    def as_clips(signal: Array) -> Array:
        return signal.reshape(clips, *signal.shape[-2:])

    def flat(integers: Array | None) -> Array | None:
        """It has no channels, so each shard of those gets all of it."""
        return None if integers is None else jnp.tile(integers.ravel(), shards)

    arranged = [
        *map(as_clips, signals),
        operands.kernel,
        operands.bias,
        *map(as_clips, operands.residuals),
        flat(operands.y_lengths),
        operands.alpha,
        operands.beta,
        flat(operands.x_lengths),
        flat(operands.segment_ids),
    ]

    def shape_in_call(shape: Sequence[Any]) -> Sequence[Any]:
        return shape if len(shape) == 1 else (math.prod(shape[:-2]), *shape[-2:])

    results = call_target(
        target.full_name(),
        [jax.ShapeDtypeStruct(shape_in_call(each.shape), each.dtype) for each in types],
        *(each for each in arranged if each is not None),
        channel_shards=shards,
        **layer.window.attributes,
        **layer.input_attributes,
        **attributes,
        **attributes_of(layer.activation),
        bias=operands.bias is not None,
        residual=bool(operands.residuals),
        addends=len(operands.residuals[1:]),
        scale=layer.scale,
        save=False,
        has_snake=bool(layer.snake),
        has_lengths=operands.y_lengths is not None,
        has_input_lengths=operands.x_lengths is not None,
        has_segments=operands.segment_ids is not None,
    )
    return [result.reshape(each.shape) for result, each in zip(results, types, strict=True)]


def _workspace(operands: Operands, sums: Any, shards: int) -> jax.ShapeDtypeStruct:
    """Each shard has its part of the sums, after a mask of two words for each segment id."""
    masks = 0 if operands.segment_ids is None else 2 * operands.segment_ids.size
    lines = count_lines(masks, CACHE_LINE) + count_lines(sums // shards, CACHE_LINE)
    return jax.ShapeDtypeStruct((shards * lines * CACHE_LINE,), jnp.float32)


def _partial_sums(x: Array, g: Array, layer: Layer) -> Any:
    """The most that are worth having. The kernel decides how many to use."""
    *leading, steps, channels = x.shape
    slices = count_lines(channels * x.dtype.itemsize, SLICE_BYTES)
    tiles = math.prod(leading) * count_lines(max_dim(steps, g.shape[-2]), SLICE_BYTES // 2)
    splits = max_dim(min_dim(tiles, MAX_BLOCKS // max(slices, 1)), 1)
    return splits * (layer.window.taps + ROWS_AFTER_TAPS) * channels
