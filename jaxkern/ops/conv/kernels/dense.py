"""The kernel for any dense layer, and for its signal's gradient: sm90/forward.cu, or short.cu."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray

from jaxkern._core.custom_call import call_target
from jaxkern._core.manifest import Target
from jaxkern._core.parts import PartOf
from jaxkern.ops.activations import attributes_of
from jaxkern.ops.conv.folding import count_lines, pad_axis, resize
from jaxkern.ops.conv.kernels.layout import (
    ALIGNMENT,
    BOX,
    Layout,
    cheapest_layout,
    pad_to,
    product_cycles,
    round_up,
    unfolded_layout,
)
from jaxkern.ops.conv.layer import Layer, Operands
from jaxkern.ops.conv.window import Window

TARGET, SNAKE_TARGET = Target("conv1d").full_name(), Target("snake_conv1d").full_name()
BIAS_UNIT = 4  # it repeats a folded layer's bias by itself, if that has a multiple of this
SLICE_BYTES = SECTOR_BYTES = 32

# In cycles of one multiprocessor: for each tap of a box of 64 lines; then for each line.
TAP_CYCLES, STORED_BOX_CYCLES, LINE_CYCLES = 40, 2.7, 4
# With so many lines and multiply-adds, a layer takes ten times as long as a pass over its weights.
LONG_LINES, LONG_LAYER = 16384, 5 * 10**9
# Each tile of outputs activates x again. Past so many outputs, a pass of its own is faster. One
# tap's products hide less of a Snake.
MAX_SNAKE_OUTPUTS, MAX_SNAKE_OUTPUTS_OF_ONE_TAP, MAX_EXPONENTIAL_OUTPUTS = 512, 384, 256
# A ReLU costs only shared memory's bandwidth. That shows with so many inputs and outputs,
# unless the layer has so many taps for each load of x, and so many lines.
DEEP_INPUTS, WIDE_OUTPUTS, HIDING_TAPS, HIDING_LINES = 512, 1024, 3, 2048
NARROW_OUTPUTS = 16  # TMA is slow on weights with such short lines


def pays(window: Window, x: ShapedArray, y: ShapedArray) -> bool:
    """XLA runs a narrow layer with one tap as a product, with no copies to pad its channels."""
    channels = x.shape[-1], y.shape[-1]
    is_padded = any(count % ALIGNMENT for count in channels)
    is_narrow_product = window.taps == window.period == 1 and max(channels) <= 2 * BOX
    return y.size != 0 and not (is_padded and is_narrow_product)


def takes_lengths(operands: Operands, layer: Layer) -> bool:
    """They count lines, so the layer cannot be folded. With a period, that may cost copies. And a
    box of x must not run on into the next phase, which may hold NaN."""
    if layer.window.period == 1:
        return True
    layout = fastest_layout(operands, layer)
    return not layout.folding and (
        layer.window.stride == 1 or layout.inputs // layer.groups % BOX == 0
    )


def takes_input_activation(operands: Operands, layer: Layer) -> bool:
    """Whether it can apply x's activation, and is faster for it. It activates the padding too."""
    if (named := layer.named_input_activation) and not named.keeps_zero:
        return False
    window, (*steps, inputs) = layer.window, operands.x.shape
    inputs, lines = inputs // layer.groups, math.prod(steps)
    outputs = layer.outputs(operands.kernel) // layer.groups * window.upsampling
    if named and named.is_piecewise_linear:
        is_long = not isinstance(lines, int) or lines >= HIDING_LINES
        is_hidden = is_long and window.taps >= HIDING_TAPS * window.period
        return inputs < DEEP_INPUTS or outputs < WIDE_OUTPUTS or is_hidden
    if named:
        return outputs <= MAX_EXPONENTIAL_OUTPUTS
    # With lengths, a separate Snake would also need a pass to clear the padding.
    most = MAX_SNAKE_OUTPUTS if window.taps > 1 else MAX_SNAKE_OUTPUTS_OF_ONE_TAP
    return outputs <= most or operands.x_lengths is not None


def call(operands: Operands, layer: Layer) -> list[Array]:
    x, kernel = operands.x, operands.kernel
    layout = fastest_layout(operands, layer)
    if operands.has_lengths and layout.folding:
        layout = unfolded_layout(layer.window, x.shape[-1], layer.outputs(kernel))

    # Tensor cores read TF32 only along the sum.
    transposed = x.dtype == jnp.float32 or (layer.transposed and not layout.folding)
    transposed |= layout.outputs <= NARROW_OUTPUTS and layout.outputs != layer.outputs(kernel)
    weights = layout.arrange_kernel(layer.inputs_first(kernel))
    weights = weights.mT if transposed else weights
    if operands.packed is not None and not layout.folding and weights.size == kernel.size:
        weights = operands.packed
    attributes: dict[str, Any] = {"transposed": transposed}
    lines = math.prod(x.shape[:-2]) * layer.length // (layout.y_steps * layout.window.upsampling)
    if spare := _spare_columns(weights, lines, are_copied=weights.size != kernel.size):
        weights, attributes["spare"] = pad_axis(weights, 2, 0, spare), spare
    if layer.transposed and layer.scale == 1 and operands.bias is None and not operands.residuals:
        attributes["is_gradient"] = True  # for `backward_fusion`
    target = SNAKE_TARGET if layer.snake else TARGET
    return call_in_layout(target, layout, weights, operands, layer, **attributes)


def call_in_layout(
    target: str, layout: Layout, weights: Array, operands: Operands, layer: Layer, **attributes: Any
) -> list[Array]:
    """The `weights` take the kernel's place, as they are."""
    shape = (*operands.x.shape[:-2], layer.length, layer.outputs(operands.kernel))
    x = layout.arrange_x(operands.x)
    clips, lines = x.shape[0], count_lines(layer.length, layout.y_steps)
    others, more = arrange_operands(layout, operands, layer, clips, first=2)
    y = jax.ShapeDtypeStruct((clips, lines, layout.outputs), x.dtype)
    results = call_target(target, [y] * (1 + layer.save), x, weights, *others, **attributes, **more)
    trimmed = (pad_to(result, 2, layout.y_steps * shape[-1]) for result in results)
    return [resize(result, (clips, *shape[-2:])).reshape(shape) for result in trimmed]


def arrange_operands(
    layout: Layout, operands: Operands, layer: Layer, clips: Any, first: int
) -> tuple[list[Array], dict[str, Any]]:
    """Those after x and the weights, in binding.cc's order, and the layer's attributes.

    Args:
        first: The place in the call of the first of them.
    """
    outputs, arranged = layer.outputs(operands.kernel), []
    attributes = layout.attributes | layer.input_attributes | attributes_of(layer.activation)
    attributes |= {
        "bias": operands.bias is not None,
        "residual": bool(operands.residuals),
        "save": layer.save,
    }
    if operands.bias is not None:
        attributes["bias_part"] = PartOf(first)
    if operands.bias is not None and layout.y_steps > 1 and outputs % BIAS_UNIT == 0:
        arranged.append(operands.bias)
        attributes["bias_period"] = outputs
    elif operands.bias is not None:
        arranged.append(pad_to(jnp.tile(operands.bias, layout.y_steps), 0, layout.outputs))
    for index, residual in enumerate(operands.residuals):
        attributes[f"residual_part_{index}"] = PartOf(first + len(arranged))
        arranged.append(layout.arrange_y(residual))
    if len(operands.residuals) > 1 or layer.scale != 1:
        attributes |= {"addends": len(operands.residuals[1:]), "scale": layer.scale}
    if operands.y_lengths is not None:
        arranged.append(operands.y_lengths.reshape(clips))
        attributes["has_lengths"] = True
    if layer.snake:
        for name, parameter in ("alpha", operands.alpha), ("beta", operands.beta):
            attributes[f"{name}_part"] = PartOf(first + len(arranged))
            arranged.append(pad_to(jnp.tile(parameter, layout.x_steps), 0, layout.inputs))
    if operands.x_lengths is not None:
        arranged.append(operands.x_lengths.reshape(clips))
        attributes["has_input_lengths"] = True
    if layer.slope:
        arranged.append(layout.arrange_y(operands.primal))
        attributes |= attributes_of(layer.slope.activation, "slope_")
    return arranged, attributes


def fastest_layout(operands: Operands, layer: Layer) -> Layout:
    def cycles(layout: Layout) -> float:
        w = layout.window
        slices = max(math.ceil(layout.inputs * operands.x.dtype.itemsize / SLICE_BYTES), 2)
        tap = slices * product_cycles(round_up(layout.outputs, 32)) + TAP_CYCLES
        stored_boxes = w.upsampling * math.ceil(layout.outputs / BOX)
        return w.taps * tap / BOX + STORED_BOX_CYCLES * stored_boxes + LINE_CYCLES

    channels = operands.x.shape[-1], layer.outputs(operands.kernel)
    if layer.groups > 1:
        return Layout(None, layer.window, *channels, layer.groups)
    # Narrow phases are better folded or padded than left in a box that is mostly the next one's.
    unit = ALIGNMENT if channels[0] > 2 * BOX else BOX
    return cheapest_layout(unfolded_layout(layer.window, *channels, unit), *channels, cycles)


def _spare_columns(weights: Array, lines: Any, *, are_copied: bool) -> int:
    """The zeros to add to each line of the weights, for a result of so many lines in all.

    TMA is slow on lines that start in the middle of a sector, and each tile loads all the weights.
    But padding takes a pass over them, unless they `are_copied` anyway.
    """
    columns = weights.shape[-1]
    is_slow = columns > BOX and columns * weights.dtype.itemsize % SECTOR_BYTES
    long_lines = max(LONG_LINES, LONG_LAYER / (weights.size or 1))
    is_long = not isinstance(lines, int) or lines >= long_lines
    return -columns % BOX if is_slow and (is_long or are_copied) else 0
