"""The rules that add, drop or regroup steps: pads, slices, concatenations, reshapes and pooling."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkern._core.broadcasting import with_size
from jaxkern.ops.conv.window import Window
from jaxkern.transforms.graph import Node, bind
from jaxkern.transforms.streaming.pointwise import each_step
from jaxkern.transforms.streaming.run import Chunk
from jaxkern.transforms.streaming.signal import Signal, windowed
from jaxkern.transforms.streaming.timeline import Unstreamable, time_axis


def fixed_start(x: Signal, count: Any) -> int:
    """The steps that are added or dropped at a clip's start."""
    if (value := x.timing.timeline.constant(count)) is None:
        raise Unstreamable(
            "what it does at the clip's start depends on the clip's length. "
            'With a stride, "SAME" padding can do that: give the padding as numbers'
        )
    return value


def padding_for(w: Window, given: int, steps: int) -> tuple[int, int]:
    """As lax takes it, for a window that turns so many steps into so many."""
    after = (steps - 1) * w.stride + w.reach - w.before - (given - 1) * w.upsampling
    return w.before, after


def steps_if_empty(w: Window, padding: Sequence[Any]) -> int | None:
    """lax puts no zeros between no steps, so there an upsampled size is wrong."""
    if w.upsampling == 1 or any(map(jax.export.is_symbolic_dim, padding)):
        return None
    return int((sum(padding) - w.reach - 1) // w.stride + 1)


def pad(node: Node, x: Signal, value: Array) -> list[Signal]:
    config = node.params["padding_config"]
    before, after, between = config[x.axis]
    if (before, after, between) == (0, 0, 0):
        return each_step(node, x, value)
    window = Window(1, upsampling=int(between) + 1, before=fixed_start(x, before))
    is_zero = node.inputs[1].scalar == 0

    def run(chunk: Chunk, array: Array, w: Window) -> Array:
        edges = *padding_for(w, array.shape[x.axis], chunk.steps), between
        array = array if is_zero else chunk.filled(array, value)
        return lax.pad(array, value, with_size(config, x.axis, edges))

    if_empty = steps_if_empty(window, (before, after))
    return [windowed(x, window, node.output.aval, run, if_empty=if_empty, needs_zeros=is_zero)]


def slice_(node: Node, x: Signal) -> list[Signal]:
    starts, limits = node.params["start_indices"], node.params["limit_indices"]
    strides = node.params["strides"] or (1,) * len(starts)
    if node.output.shape[x.axis] == x.timing.size:
        return each_step(node, x)
    if not jax.export.is_symbolic_dim(node.output.shape[x.axis]):
        raise Unstreamable("it takes particular steps of the clip")

    def run(chunk: Chunk, array: Array, w: Window) -> Array:
        ends = with_size(starts, x.axis, 0), with_size(limits, x.axis, array.shape[x.axis])
        is_whole = ends[1] == array.shape and not any(starts[: x.axis] + starts[x.axis + 1 :])
        return array if is_whole and set(strides) == {1} else lax.slice(array, *ends, strides)

    window = Window(1, int(strides[x.axis]), before=-fixed_start(x, starts[x.axis]))
    return [windowed(x, window, node.output.aval, run)]


def reshape(node: Node, x: Signal) -> list[Signal]:
    """It may fold steps into the axes after them, or take steps out of those."""
    shape = node.output.shape
    axis = time_axis(shape)
    outer = math.prod(shape[:axis])
    if node.params["dimensions"] or outer != math.prod(x.step_shape[: x.axis]):
        raise Unstreamable("it mixes time with an axis before it. Transpose that axis first")
    old, new = math.prod(x.step_shape[x.axis :]), math.prod(shape[axis + 1 :])
    if old == new:
        return each_step(node, x)

    def run(chunk: Chunk, array: Array, w: Window) -> Array:
        start = old - 1 - w.before
        flat = array.reshape(outer, -1)[:, start : start + chunk.steps * new]
        return flat.reshape(with_size(shape, axis, chunk.steps))

    # Counted in elements, each new step is a window on the old ones.
    return [windowed(x, Window(old + new - 1, new, old, before=old - 1), node.output.aval, run)]


def reduce_window(node: Node, x: Signal) -> list[Signal]:
    p, axis = node.params, x.axis
    names = "window_dimensions", "window_strides", "base_dilation", "window_dilation"
    taps, stride, upsampling, dilation = (p[name][axis] for name in names)
    if jax.export.is_symbolic_dim(taps):
        raise Unstreamable("its window is the whole clip")
    before = fixed_start(x, p["padding"][axis][0])
    window = Window(int(taps), int(stride), int(upsampling), int(dilation), before)

    def run(chunk: Chunk, array: Array, w: Window) -> Array:
        padding = with_size(p["padding"], axis, padding_for(w, array.shape[axis], chunk.steps))
        array = chunk.filled(array, identity_of(node.name.rpartition("_")[2], array.dtype))
        return bind(node.eqn, [array], p | {"padding": padding})[0]

    if_empty = steps_if_empty(window, p["padding"][axis])
    return [windowed(x, window, node.output.aval, run, if_empty=if_empty)]


def identity_of(reduction: str, dtype: Any) -> Any:
    if reduction in ("sum", "prod"):
        return reduction == "prod"
    if jnp.issubdtype(dtype, jnp.floating):
        return np.inf if reduction == "min" else -np.inf
    limits: Any = (
        (False, True) if dtype == np.bool_ else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
    )
    return limits[reduction == "min"]
