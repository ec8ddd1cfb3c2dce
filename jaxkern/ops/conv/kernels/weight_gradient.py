"""The kernel for the gradients of a dense layer's weights and bias: sm90/weight_gradient.cu."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import min_dim

from jaxkern._core.custom_call import call_target
from jaxkern._core.manifest import Target
from jaxkern.ops.activations import attributes_of
from jaxkern.ops.conv.folding import count_lines
from jaxkern.ops.conv.kernels.layout import (
    BOX,
    CACHE_LINE,
    Layout,
    cheapest_layout,
    product_cycles,
    round_up,
    unfolded_layout,
)
from jaxkern.ops.conv.layer import WeightGradient
from jaxkern.ops.conv.window import Window

TARGET = Target("conv1d_weight_gradient").full_name()
SLICE_STEPS = 16  # that one product sums
TILE_SLOTS = 4  # a slot is a box of inputs at one tap

# It needs a set of sums for each split of time. A split is never shorter than this, and the tiles
# round each set up to at most TILE_ROWS and TILE_COLUMNS more.
MIN_SPLIT, MAX_PARTIAL_SUMS, TILE_ROWS, TILE_COLUMNS = 128, 20 << 20, 512, 192
# Each tile activates x again. Past so many outputs, a pass of its own is faster.
MAX_RECTIFIED_OUTPUTS, MAX_EXPONENTIAL_OUTPUTS = 512, 64


def takes_input_activation(g: Array, gradient: WeightGradient) -> bool:
    """Whether it can apply x's activation, and is faster for it. It activates the padding too."""
    activation = gradient.input_activation
    if not activation or not activation.keeps_zero:
        return False
    most = MAX_RECTIFIED_OUTPUTS if activation.is_piecewise_linear else MAX_EXPONENTIAL_OUTPUTS
    return g.shape[-1] // gradient.groups * gradient.window.upsampling <= most


def call(x: Array, g: Array, gradient: WeightGradient) -> list[Array]:
    window, channels, groups = gradient.window, (x.shape[-1], g.shape[-1]), gradient.groups
    kernel_shape = window.taps, channels[0] // groups, channels[1]
    layout = (
        Layout(None, window, *channels, groups)
        if groups > 1
        else _fastest_layout(window, *channels)
    )
    x, g, window = layout.arrange_x(x), layout.arrange_y(g), layout.window

    # A weight that is folded into several places gets a term from each.
    dtype = jnp.float32 if layout.folding and layout.folding.periods > 1 else gradient.dtype
    types = [
        jax.ShapeDtypeStruct((window.taps, layout.inputs // groups, layout.outputs), dtype),
        *[jax.ShapeDtypeStruct((window.upsampling, layout.outputs), jnp.float32)] * gradient.bias,
        jax.ShapeDtypeStruct((_workspace(x, g, window),), jnp.float32),
    ]
    attributes = layout.attributes
    if gradient.input_activation:
        attributes |= attributes_of(gradient.input_activation, "input_")
    sums, *of_bias, _ = call_target(TARGET, types, x, g, **attributes, bias=gradient.bias)

    unfold = jax.linear_transpose(layout.arrange_kernel, jnp.zeros_like(sums, shape=kernel_shape))
    steps, outputs = layout.y_steps, kernel_shape[2]
    phases = [b[:, : steps * outputs].reshape(window.upsampling * steps, outputs) for b in of_bias]
    return [unfold(sums)[0].astype(gradient.dtype), *(each.sum(0) for each in phases)]


def _fastest_layout(window: Window, inputs: int, outputs: int) -> Layout:
    def cycles(layout: Layout) -> float:
        with_bias = layout.window.taps * math.ceil(layout.inputs / BOX) + 1
        columns = max(round_up(layout.outputs, 32), BOX)
        return max(with_bias, TILE_SLOTS) * product_cycles(columns) / SLICE_STEPS

    return cheapest_layout(unfolded_layout(window, inputs, outputs), inputs, outputs, cycles)


def _workspace(x: Array, g: Array, window: Window) -> Any:
    """In floats, and whole cache lines. The kernel decides how much of it to use."""
    rows = window.taps * (x.shape[2] + BOX) + TILE_ROWS * window.upsampling
    splits = g.shape[0] * count_lines(g.shape[1], MIN_SPLIT * window.upsampling)
    floats = min_dim(rows * (g.shape[2] + TILE_COLUMNS) * splits, MAX_PARTIAL_SUMS)
    return count_lines(floats, CACHE_LINE) * CACHE_LINE
