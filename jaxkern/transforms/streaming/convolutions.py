"""The rules for convolutions. Each of `accelerate`'s fused layers runs as it is, on a window."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkern._core.broadcasting import with_size
from jaxkern.ops.activations import activate
from jaxkern.ops.conv.guarded import lax_convolution
from jaxkern.ops.conv.kernels import dense
from jaxkern.ops.conv.kernels.layout import BOX
from jaxkern.ops.conv.separate import combine
from jaxkern.ops.conv.snake import Snake
from jaxkern.ops.conv.window import Window
from jaxkern.ops.history import MAX_FILTER_TAPS, can_filter, filter_history, join_history
from jaxkern.ops.history.window_snake import REACH, window_snake
from jaxkern.transforms.accelerate.convolution import OURS, Convolution
from jaxkern.transforms.accelerate.views import TIME, View
from jaxkern.transforms.graph import Node, Value
from jaxkern.transforms.streaming.anti_alias import DEFAULT_WINDOW
from jaxkern.transforms.streaming.pointwise import each_step, pointwise
from jaxkern.transforms.streaming.resizing import fixed_start, padding_for, steps_if_empty
from jaxkern.transforms.streaming.run import Chunk
from jaxkern.transforms.streaming.signal import Memory, Signal, Span, Stage, windowed
from jaxkern.transforms.streaming.timeline import Unstreamable, time_axis


@dataclass(frozen=True)
class _Sums:
    """A layer without its residuals and its scale, and the arrays of its weights."""

    layer: Convolution
    node: Node
    weights: Mapping[Value, Any]

    def __call__(self, x: Array, steps: int, **changes: Any) -> Array:
        layer = self.layer
        layer = replace(layer, x=layer.x.holding(x), y=_resized(layer.y, steps), **changes)
        return layer([self.weights.get(value, value.known) for value in layer.inputs], self.node)[0]

    @property
    def aval(self) -> Any:
        return self.layer.y.value.aval

    @property
    def prologue(self) -> Any:
        return self.layer.prologue and self.layer.prologue.argument(self.weights.__getitem__)

    def changed(self, **changes: Any) -> "_Sums":
        return replace(self, layer=replace(self.layer, **changes))


def convolution(node: Node, *operands: Any) -> list[Signal]:
    layer: Any = node.op
    given = dict(zip(layer.inputs, operands, strict=True))
    if any(isinstance(given.get(each), Signal) for each in (*layer.weights(), layer.bias)):
        raise Unstreamable("its weights, lengths or segments change along time")
    x, sums = given[layer.x.value], _Sums(replace(layer, residuals=(), scale=1.0), node, given)
    if not isinstance(x, Signal):
        raise Unstreamable("it pads an array to the clip's length")
    if x.axis != layer.x.axis(TIME):
        (y,) = pointwise(lambda steps, array: [sums(array, steps)], [x], [sums.aval])
    elif not layer.is_plain:
        raise Unstreamable("it has lengths of its own. Give those to `step`")
    else:
        window = replace(layer.window, before=fixed_start(x, layer.window.before))
        y = _along_time(x, sums.changed(window=window))
    if not layer.residuals and layer.scale == 1:
        return [y]

    def add_residuals(steps: int, y: Array, *residuals: Array) -> list[Array]:
        for view, array in zip(layer.residuals, residuals, strict=True):
            y += _resized(layer.y, steps).from_ours(view.holding(array).to_ours(array, layer.rank))
        return [_scaled(y, layer.scale)]

    return pointwise(
        add_residuals, [y, *(given[each.value] for each in layer.residuals)], [sums.aval]
    )


def _scaled(y: Array, scale: float) -> Array:
    """In a form that `accelerate` fuses again, unless that would round the factor."""
    if scale == 1:
        return y
    if math.isclose(np.asarray(scale, y.dtype).item(), scale, rel_tol=1e-7):
        return y * scale
    if math.isclose(np.asarray(1 / scale, y.dtype).item(), 1 / scale, rel_tol=1e-7):
        return y / (1 / scale)
    return combine(y, (), scale)


def _along_time(x: Signal, sums: _Sums) -> Signal:
    layer, prologue = sums.layer, sums.prologue
    if isinstance(prologue, Snake) and prologue.anti_alias:
        return _after_anti_aliased(x, sums.changed(prologue=None), prologue)
    if prologue and not isinstance(prologue, Snake) and not prologue.keeps_zero:
        (x,) = pointwise(lambda _, array: [activate(array, prologue)], [x], [x.aval])
        sums = sums.changed(prologue=None)

    w = layer.window
    timing = x.timing.after(w, sums.aval.shape[time_axis(sums.aval.shape)])
    kept = Span(timing.lag, timing.delay).before(w).lag - x.timing.lag
    options = {"is_finite": True, "if_empty": _steps_if_empty(layer, x, timing.size)}
    if kept > 0 and math.prod(layer.x.shape(layer.rank)[:TIME]) == 1 and not x.generate:
        if _is_decoding_step(sums, kept):
            return _keeping(x, sums, kept, _filter, options)
        if isinstance(sums.prologue, Snake) and _has_snake_apart(layer):
            return _keeping(x, sums, kept, _after_snake, options)

    needs = partial(_in_whole_lines, layer) if kept > 0 else lambda span: span.before(w)
    # A narrow layer multiplies some neighbouring steps by zeros, so those must not be NaN.
    is_one_step = (w.taps, w.before, timing.size) == (1, 0, x.timing.size)
    is_finite = bool(x.stage and x.stage.is_finite)
    is_wide = min(layer.kernel.shape(3)[1:]) > 2 * BOX
    needs_zeros = not (is_one_step and (is_finite or is_wide))
    options["is_finite"] = needs_zeros or is_finite
    return windowed(
        x, w, sums.aval, lambda chunk, array, w: sums(array, chunk.steps, window=w), needs=needs,
        needs_zeros=needs_zeros, takes_more=True, **options,
    )  # fmt: skip


def _in_whole_lines(layer: Convolution, span: Span) -> Span:
    """What the layer reads for that span. Its kernel may fold several steps into a line, and would
    copy a window that does not fill the last."""
    line = dense.fastest_layout(*layer.types()).x_steps if layer.has_dense_kernel else 1
    lag, delay = span.before(layer.window)
    return Span(lag + (delay - lag) % line, delay)


def _steps_if_empty(layer: Convolution, x: Signal, size: Any) -> int | None:
    if layer.window.upsampling > 1 and layer.origin.eqn.primitive.name in OURS:
        return 0
    return steps_if_empty(layer.window, padding_for(layer.window, x.timing.size, size))


def _keeping(x: Signal, sums: _Sums, kept: int, f: Any, options: dict[str, Any]) -> Signal:
    """A stage that keeps x's history itself, and runs `f(sums, chunk, steps of x, window)`."""
    layer = sums.layer

    def run(chunk: Chunk, array: Array, w: Window) -> Array:
        steps = layer.x.holding(array).to_ours(array, layer.rank).reshape(-1, channels)
        return f(sums, chunk, steps, replace(w, before=w.before - kept * w.upsampling))

    channels = layer.x.shape(layer.rank)[-1]
    return windowed(
        x, layer.window, sums.aval, run, memory=Memory(kept, channels, x.aval.dtype),
        needs=lambda span: Span(x.timing.lag, span.before(layer.window).delay), **options,
    )  # fmt: skip


def _on_steps(sums: _Sums, steps: Array, count: int, window: Window) -> Array:
    """The layer on `[steps, channels]`, which are in our layout."""
    signal = jnp.expand_dims(steps, range(sums.layer.rank - 2))
    ours = sums.changed(x=View.of(Value(jax.typeof(signal))))
    return ours(signal, count, window=window)


def _has_snake_apart(layer: Convolution) -> bool:
    """If its Snake would have a pass of its own, that pass can join the history too."""
    outputs = layer.kernel.shape(3)[2] * layer.window.upsampling
    is_exact = layer.has_our_derivative and layer.implementation != "xla"
    return (
        is_exact
        and not layer.is_depthwise
        and (layer.groups > 1 or outputs > dense.MAX_SNAKE_OUTPUTS)
    )


def _after_snake(sums: _Sums, chunk: Chunk, x: Array, w: Window) -> Array:
    window = chunk.in_slot(join_history, x, snake=sums.prologue)
    return _on_steps(sums.changed(prologue=None), window, chunk.steps, w)


def _is_decoding_step(sums: _Sums, kept: int) -> bool:
    """Whether it is a short depthwise layer, which one kernel runs straight from the state."""
    layer, w = sums.layer, sums.layer.window
    return (
        layer.is_depthwise
        and layer.kernel.shape(3)[2] == layer.groups
        and (w.period, w.dilation, w.taps) == (1, 1, kept + 1)
        and w.taps <= MAX_FILTER_TAPS
        and not layer.prologue
        and layer.has_our_derivative
        and layer.implementation != "xla"
    )


def _filter(sums: _Sums, chunk: Chunk, x: Array, w: Window) -> Array:
    layer = sums.layer
    if not (can_filter(x, chunk.slot) and chunk.steps == len(x)):
        return _on_steps(sums, chunk.in_slot(join_history, x), chunk.steps, w)
    kernel = layer.kernel.to_ours(sums.weights[layer.kernel.value], 3)
    bias = layer.bias and layer.as_vector(sums.weights[layer.bias])
    kernel = jnp.flip(kernel, 0) if w.flipped else kernel
    y = chunk.in_slot(filter_history, x, kernel, bias, activation=layer.activation)
    return _resized(layer.y, len(y)).from_ours(jnp.expand_dims(y, range(layer.rank - 2)))


def _after_anti_aliased(x: Signal, sums: _Sums, snake: Snake) -> Signal:
    """Only x has a history. The Snake runs again on the steps that the convolution reaches back to,
    which takes less than keeping those too."""
    layer, w = sums.layer, sums.layer.window

    def needs(span: Span) -> Span:
        lag, delay = _in_whole_lines(layer, span)
        return Span(lag + REACH, delay - REACH)

    def run(chunk: Chunk, array: Array) -> list[Array]:
        lag, delay = _in_whole_lines(layer, chunk.span)
        ours = layer.x.holding(array).to_ours(array, layer.rank)
        steps = range(chunk.source.lag - lag, ours.shape[TIME] + chunk.source.delay - delay)
        clock, reading = chunk.readings()
        activated = window_snake(
            ours, jnp.broadcast_to(clock, (*ours.shape[:TIME], len(clock))), snake,
            reading=reading, steps=steps, implementation=layer.implementation,
        )  # fmt: skip
        window = replace(w, before=chunk.span.lag * w.stride + w.before - lag * w.upsampling)
        on_ours = sums.changed(x=View.of(Value(jax.typeof(activated))))
        return [on_ours(activated, chunk.steps, window=window)]

    size = sums.aval.shape[time_axis(sums.aval.shape)]
    timing = x.timing.after(DEFAULT_WINDOW, x.timing.size).after(w, size)
    timing = timing.unless_empty(x.timing, _steps_if_empty(layer, x, size))
    stage = Stage([x], run, needs, takes_more=True, is_finite=True)
    return stage.results(timing, sums.aval)[0]


def _resized(view: View, steps: int) -> View:
    return view.resized(time_axis(view.value.shape), steps)


def any_convolution(node: Node, x: Any, kernel: Any) -> list[Signal]:
    """One of lax's that has no kernel, such as a 2-D one."""
    p, spatial = node.params, node.params["dimension_numbers"].lhs_spec[2:]
    if isinstance(kernel, Signal):
        raise Unstreamable("its kernel is a signal")
    if x.axis not in spatial:
        return each_step(node, x, kernel)
    n = spatial.index(x.axis)
    stride, upsampling, dilation = (
        int(p[name][n]) for name in ("window_strides", "lhs_dilation", "rhs_dilation")
    )
    taps = kernel.shape[p["dimension_numbers"].rhs_spec[2 + n]]
    window = Window(taps, stride, upsampling, dilation, fixed_start(x, p["padding"][n][0]))

    def run(chunk: Chunk, array: Array, w: Window) -> Array:
        padding = with_size(p["padding"], n, padding_for(w, array.shape[x.axis], chunk.steps))
        return lax_convolution(
            array, kernel, p["window_strides"], padding, p["lhs_dilation"], p["rhs_dilation"],
            p["dimension_numbers"], p["feature_group_count"], p["batch_group_count"],
            p["precision"] or lax.Precision.DEFAULT, p["preferred_element_type"],
        )  # fmt: skip

    if_empty = steps_if_empty(window, p["padding"][n])
    return [windowed(x, window, node.output.aval, run, if_empty=if_empty, needs_zeros=True)]
