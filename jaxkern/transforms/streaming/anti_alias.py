"""The rules for the anti-aliased Snake, whose filters repeat the ends of their own inputs."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxkern._core.broadcasting import spread_over_rows
from jaxkern.ops.conv.window import Window
from jaxkern.ops.snake.primitives import anti_alias_snake_op
from jaxkern.ops.snake.resampling import kaiser_sinc_filter
from jaxkern.transforms.accelerate.views import TIME, View
from jaxkern.transforms.graph import Node
from jaxkern.transforms.streaming.pointwise import rowwise
from jaxkern.transforms.streaming.run import Chunk
from jaxkern.transforms.streaming.signal import Signal, Span, windowed
from jaxkern.transforms.streaming.timeline import Unstreamable, time_axis

OnClip = Callable[[Array, Array], Array]  # of an array, and the steps of it that are real


def filters_window(up_ratio: int, up_taps: int, down_ratio: int, down_taps: int) -> Window:
    """The steps that the two filters join between them. See `Resampler`."""
    before = up_taps - 1 - (up_taps - up_ratio) // 2 + (down_taps - 1) // 2
    return Window(up_taps + down_taps - 1, down_ratio, up_ratio, before=before)


DEFAULT_WINDOW = filters_window(*[2, len(kaiser_sinc_filter())] * 2)


def with_own_edges(x: Signal, window: Window, aval: Any, f: OnClip) -> Signal:
    """A stage for an op that is told where the clip ends, but takes it to start with the array.

    So a clip that starts within the array is moved to its front, and the result is moved back.
    """
    axis = time_axis(aval.shape)
    cycle = window.stride // math.gcd(window.stride, window.upsampling)  # of the filters' phases

    def needs(span: Span) -> Span:
        lag, delay = span.before(window)
        return Span(lag + -lag % cycle, delay)

    def run(chunk: Chunk, array: Array, _: Window) -> Array:
        begin, end = chunk.bounds()
        shift = jnp.maximum(begin, 0)
        y = f(_take(array, shift, array.shape[x.axis], x.axis), end - shift)
        first = (chunk.source.lag - shift) * window.upsampling // window.stride - chunk.span.lag
        return _take(y, first, chunk.steps, axis)

    return windowed(x, window, aval, run, needs=needs)


def _take(array: Array, first: Array, steps: int, axis: int) -> Array:
    return jnp.take(array, first + jnp.arange(steps, dtype=jnp.int32), axis, mode="clip")


def in_our_layout(f: OnClip, x: View, y: View, rank: int) -> OnClip:
    """`f` takes the channels last, and a length for each clip. It keeps the number of steps."""

    def converted(array: Array, length: Array) -> Array:
        ours = x.holding(array).to_ours(array, rank)
        result = f(ours, jnp.broadcast_to(length, ours.shape[:TIME]))
        return y.resized(time_axis(y.value.shape), ours.shape[TIME]).from_ours(result)

    return converted


def ours(node: Node, x: Signal, *parameters: Any) -> list[Signal]:
    options = dict(node.params["attributes"])
    if options["axis"] + x.aval.ndim != x.axis:
        return rowwise(node, x, *parameters)
    if options["has_lengths"]:
        raise Unstreamable("it has lengths of its own. Give those to `step`")
    options |= {"has_lengths": True, "implementation": node.params["implementation"]}

    def f(array: Array, length: Array) -> Array:
        lengths = spread_over_rows(length, array, options["axis"])
        return anti_alias_snake_op(array, *parameters, lengths, **options)

    up, down = ((options[f"{way}_ratio"], len(options[f"{way}_filter"])) for way in ("up", "down"))
    return [with_own_edges(x, filters_window(*up, *down), node.output.aval, f)]


def theirs(node: Node, x: Signal, *parameters: Array) -> list[Signal]:
    """As `accelerate` has found it in plain JAX."""
    op: Any = node.op
    read = dict(zip(op.inputs[1:], parameters, strict=True)).__getitem__
    if x.axis != op.x.axis(TIME):
        raise Unstreamable("it filters along another axis than time")
    f = in_our_layout(lambda array, lengths: op.apply(array, read, lengths), op.x, op.y, op.rank)
    up, down = (
        len(kaiser_sinc_filter(op.ratio) if taps is None else taps)
        for taps in (op.up_filter, op.down_filter)
    )
    return [with_own_edges(x, filters_window(op.ratio, up, op.ratio, down), node.output.aval, f)]
