"""Turns a convolution into one that the Hopper kernels take, and calls them."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import min_dim

from jaxkern._core.custom_call import call_target
from jaxkern._core.manifest import Target
from jaxkern.ops.conv.choice import (
    CHUNK_STEPS,
    TILE_COLUMNS,
    TILE_STEPS,
    Layout,
    forward_layout,
    packed_periods,
    spare_columns,
    unfolded_layout,
    weight_gradient_layout,
)
from jaxkern.ops.conv.convolution import Convolution, Extras, WeightGradient, Window
from jaxkern.ops.conv.folding import count_lines, pad_axis, resize, to_lines

# The weights' gradient needs a set of sums for each split of time. A split is never shorter than
# this, and the tiles round each set up to at most TILE_ROWS and TILE_COLUMNS more.
MIN_SPLIT, MAX_PARTIAL_SUMS, TILE_ROWS = 128, 20 << 20, 512
CACHE_LINE = 32  # in floats: each piece of the workspace starts on one
NO_EXTRAS = Extras()


def call_convolution(
    *operands: Array, target: Target, conv: Convolution, extras: Extras = NO_EXTRAS
) -> list[Array]:
    x, kernel, _, _ = conv.split(operands)
    sizes = conv.window, x.shape[-1], conv.outputs(kernel)
    has_lengths = extras.lengths is not None  # which count the lines of each clip
    layout = unfolded_layout(*sizes) if has_lengths else forward_layout(*sizes, x.dtype)

    # Tensor cores read TF32 only along the sum.
    transposed = x.dtype == jnp.float32 or (conv.transposed and not layout.folding)
    weights = _arrange_kernel(conv.inputs_first(kernel), layout)
    weights = weights.mT if transposed else weights
    attributes: dict[str, Any] = {"transposed": transposed}
    lines = math.prod(x.shape[:-2]) * conv.length // (layout.y_steps * layout.window.upsampling)
    if spare := spare_columns(weights, lines, are_copied=weights.size != kernel.size):
        weights, attributes["spare"] = pad_axis(weights, 2, 0, spare), spare
    return call_in_layout(
        target, layout, weights, operands, conv, extras, not has_lengths, **attributes
    )


def call_in_layout(
    target: Target,
    layout: Layout,
    weights: Array,
    operands: Sequence[Array],
    conv: Convolution,
    extras: Extras,
    may_pack: bool,
    **attributes: Any,
) -> list[Array]:
    """Arranges all but the `weights`, which take the kernel's place among the operands."""
    x, kernel, bias, residual = conv.split(operands)
    shape = (*x.shape[:-2], conv.length, conv.outputs(kernel))
    x = _arrange(x, layout.x_steps, layout.inputs)

    # Each phase of y must have as many lines as the others.
    window, clips = layout.window, x.shape[0]
    lines = count_lines(conv.length, layout.y_steps * window.upsampling) * window.upsampling
    y_shape = clips, lines, layout.outputs
    if periods := may_pack and packed_periods(window, x.shape[1], y_shape, TILE_STEPS):
        x, lines = _pack(x, periods * window.stride), periods * window.upsampling
        y_shape = 1, clips * lines, layout.outputs

    arranged = [x, weights]
    if bias is not None:
        arranged.append(_pad_to(jnp.tile(bias, layout.y_steps), 0, layout.outputs))
    for addend in jax.tree.leaves([residual, extras.addends]):
        addend = _arrange(addend, layout.y_steps, layout.outputs)
        arranged.append(_pad_to(addend, 1, lines).reshape(y_shape))
    if extras.lengths is not None:
        arranged.append(extras.lengths.reshape(clips))
        attributes["has_lengths"] = True
    if extras.addends or extras.scale != 1:
        attributes |= {"addends": len(extras.addends), "scale": extras.scale}
    if extras.snake:
        *parameters, attributes["log_scale"] = extras.snake
        arranged += [_pad_to(jnp.tile(p, layout.x_steps), 0, layout.inputs) for p in parameters]

    results = call_target(
        target,
        [jax.ShapeDtypeStruct(y_shape, x.dtype)] * (1 + conv.save),
        *arranged,
        **_attributes(window),
        **attributes,
        bias=conv.bias,
        activation=conv.activation or "none",
        residual=conv.residual,
        save=conv.save,
    )
    unpacked = (result.reshape(clips, lines, layout.outputs) for result in results)
    trimmed = (_pad_to(result, 2, layout.y_steps * shape[-1]) for result in unpacked)
    return [resize(result, (clips, *shape[-2:])).reshape(shape) for result in trimmed]


def call_weight_gradient(
    x: Array, g: Array, *, target: Target, gradient: WeightGradient
) -> list[Array]:
    kernel_shape = gradient.window.taps, x.shape[-1], g.shape[-1]
    layout = weight_gradient_layout(gradient.window, *kernel_shape[1:])
    x, g = _arrange(x, layout.x_steps, layout.inputs), _arrange(g, layout.y_steps, layout.outputs)
    window = layout.window
    if periods := packed_periods(window, x.shape[1], g.shape, CHUNK_STEPS):
        x, g = _pack(x, periods * window.stride), _pack(g, periods * window.upsampling)

    # A weight that is folded into several places gets a term from each.
    dtype = jnp.float32 if layout.folding and layout.folding.periods > 1 else gradient.dtype
    types = [
        jax.ShapeDtypeStruct((window.taps, layout.inputs, layout.outputs), dtype),
        *[jax.ShapeDtypeStruct((window.upsampling, layout.outputs), jnp.float32)] * gradient.bias,
        jax.ShapeDtypeStruct((_workspace(x, g, window),), jnp.float32),
    ]
    sums, *of_bias, _ = call_target(target, types, x, g, **_attributes(window), bias=gradient.bias)

    unfold = jax.linear_transpose(
        lambda kernel: _arrange_kernel(kernel, layout), jnp.zeros_like(sums, shape=kernel_shape)
    )
    steps, outputs = layout.y_steps, kernel_shape[2]
    phases = [b[:, : steps * outputs].reshape(window.upsampling * steps, outputs) for b in of_bias]
    return [unfold(sums)[0].astype(gradient.dtype), *(each.sum(0) for each in phases)]


def _arrange(signal: Array, steps: int, channels: int) -> Array:
    clips = signal.reshape(math.prod(signal.shape[:-2]), *signal.shape[-2:])
    return _pad_to(to_lines(clips, steps), 2, channels)


def _pack(clips: Array, lines: int) -> Array:
    return _pad_to(clips, 1, lines).reshape(1, clips.shape[0] * lines, clips.shape[2])


def _arrange_kernel(kernel: Array, layout: Layout) -> Array:
    kernel = layout.folding.kernel(kernel) if layout.folding else kernel
    return _pad_to(_pad_to(kernel, 1, layout.inputs), 2, layout.outputs)


def _pad_to(array: Array, axis: int, size: Any) -> Array:
    return pad_axis(array, axis, 0, size - array.shape[axis])


def _attributes(window: Window) -> dict[str, Any]:
    return {name: value for name, value in vars(window).items() if name != "taps"}


def _workspace(x: Array, g: Array, window: Window) -> Any:
    """In floats. The kernel decides how much of the room for partial sums to use."""
    rows = window.taps * (x.shape[2] + 64) + TILE_ROWS * window.upsampling
    splits = g.shape[0] * count_lines(g.shape[1], MIN_SPLIT * window.upsampling)
    floats = min_dim(rows * (g.shape[2] + TILE_COLUMNS) * splits, MAX_PARTIAL_SUMS)
    if x.dtype == jnp.float32:  # see sm90/high_and_low.h
        floats += x.size + g.size + 2 * CACHE_LINE
    return floats
