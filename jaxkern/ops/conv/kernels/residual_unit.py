"""The kernel for a layer, an activation and a layer of one tap: sm90/residual_unit.cu."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxkern._core.custom_call import call_target
from jaxkern._core.manifest import Target
from jaxkern._core.platforms import Hardware
from jaxkern.ops.conv.kernels.dense import arrange_operands
from jaxkern.ops.conv.kernels.layout import ALIGNMENT, unfolded_layout
from jaxkern.ops.conv.layer import Layer, Operands
from jaxkern.ops.conv.window import Window

TARGET = Target("residual_unit").full_name()

# What it keeps in registers and shared memory. See sm90/kernels.h.
MAX_SNAKE_CHANNELS, MAX_ELU_CHANNELS, MAX_OUTPUTS, MAX_RECEPTIVE_FIELD = 192, 128, 256, 128
# Below this, a layer on its own is folded into a wider one, which is faster.
MIN_CHANNELS = 64
# It has only large tiles, which must be mostly full, and keep this share of the GPU busy.
TILE_STEPS, MIN_FILL, MIN_BUSY = 256, 0.7, 0.5

Member = tuple[Operands, Layer]


def takes(first: Member, second: Member) -> bool:
    """The second's x is not looked at."""
    (operands, layer), (rest, last) = _with_middle_activation(first, second)
    (_, inputs, middle), outputs = operands.kernel.shape, rest.kernel.shape[2]
    before, between = layer.named_input_activation, last.named_input_activation
    if last.snake:
        has_activations = not before and middle <= MAX_SNAKE_CHANNELS
    else:
        is_elu = between is not None and between.name == "elu"
        keeps_zero = not layer.snake and (not before or before.keeps_zero)
        has_activations = is_elu and keeps_zero and middle <= MAX_ELU_CHANNELS
    return (
        has_activations
        and operands.kernel.dtype.itemsize == 2
        and all(count > 0 and count % ALIGNMENT == 0 for count in (inputs, middle, outputs))
        and outputs <= MAX_OUTPUTS
        and all(map(_is_plain, (layer, last)))
        and layer.window.reach <= MAX_RECEPTIVE_FIELD
        and (len(operands.residuals), layer.scale) == (0, 1)
        and replace(last.window, flipped=False) == Window(1)
        and (len(rest.residuals), last.length) == (1, layer.length)
    )


def pays(hardware: Hardware, first: Member, second: Member) -> bool:
    *clips, steps, outputs = second[0].residuals[0].shape
    if min(first[0].x.shape[-1], outputs) < MIN_CHANNELS:
        return False
    if not all(isinstance(size, int) for size in (*clips, steps)):
        return True
    tiles = math.ceil(steps / TILE_STEPS)
    is_busy = math.prod(clips) * tiles >= MIN_BUSY * hardware.multiprocessors
    return is_busy and steps >= MIN_FILL * TILE_STEPS * tiles


def call(first: Member, second: Member) -> list[Array]:
    (operands, layer), (rest, last) = _with_middle_activation(first, second)
    ends = [each for each in (operands.y_lengths, rest.x_lengths) if each is not None]
    operands = operands._replace(y_lengths=None)
    rest = rest._replace(x_lengths=jnp.minimum(ends[0], ends[-1]) if ends else None)
    *leading, steps, inputs = operands.x.shape
    x = operands.x.reshape(math.prod(leading), steps, inputs)

    def arrange(operands: Operands, layer: Layer, first: int) -> tuple[list[Array], dict[str, Any]]:
        layout = unfolded_layout(layer.window, *operands.kernel.shape[1:])
        arrays, attributes = arrange_operands(layout, operands, layer, x.shape[0], first + 1)
        attributes |= {"transposed": False, "has_snake": bool(layer.snake)}
        return [operands.kernel, *arrays], attributes

    of_first, attributes = arrange(operands, layer, 1)
    of_second, more = arrange(rest, last, 1 + len(of_first))
    attributes |= {f"second.{name}": value for name, value in more.items()}
    middle, outputs = rest.kernel.shape[1:]
    y = jax.ShapeDtypeStruct((x.shape[0], layer.length, outputs), x.dtype)
    results = call_target(
        TARGET, [y], x, *of_first, *of_second, middle_channels=middle, **attributes
    )
    return [results[0].reshape(*leading, *y.shape[1:])]


def _with_middle_activation(first: Member, second: Member) -> tuple[Member, Member]:
    """The kernel takes it as the second layer's, though it may have come as the first one's."""
    (operands, layer), (rest, last) = first, second
    if last.input_activation:
        return first, second
    return (operands, replace(layer, activation=None)), (
        rest,
        replace(last, input_activation=layer.activation),
    )


def _is_plain(layer: Layer) -> bool:
    is_anti_aliased = layer.snake and layer.snake.anti_alias
    return layer.window.period == layer.groups == 1 and not (layer.activation or is_anti_aliased)
