"""The one place that decides what runs inside a convolution's kernel, and what in a pass beside it.

Each kind of kernel says what it takes. Whatever it does not is split off here.
"""

from dataclasses import replace

from jax import Array

from jaxkern._core.platforms import Hardware
from jaxkern.ops.activations import activate
from jaxkern.ops.conv.kernels import anti_alias, dense, grouped, weight_gradient
from jaxkern.ops.conv.kernels.layout import MAX_RESIDUALS
from jaxkern.ops.conv.layer import Layer, Operands, WeightGradient
from jaxkern.ops.conv.separate import after_prologue, with_activated, with_fewer_residuals
from jaxkern.ops.snake.resampling import masked


def call_layer(hardware: Hardware, operands: Operands, layer: Layer) -> list[Array]:
    operands = with_fewer_residuals(operands, 1 if layer.activation else MAX_RESIDUALS)
    if layer.snake and layer.snake.anti_alias:
        if hardware.is_hopper and anti_alias.takes(operands, layer):
            return anti_alias.call(operands, layer)
        activated = anti_alias.call_snake_alone(operands, layer.snake.log_scale)
        operands, layer = with_activated(operands, layer, activated)

    if layer.groups > 1:
        return _call_in_blocks(hardware, operands, layer)
    return _call_dense(hardware, operands, layer)


def _call_in_blocks(hardware: Hardware, operands: Operands, layer: Layer) -> list[Array]:
    # A Snake's activators do not know which group a tile is in.
    if layer.snake or (layer.slope and layer.slope.of_input):
        operands, layer = after_prologue(operands, layer)
    blocks = grouped.Blocks.of_layer(operands, layer)
    return list(map(blocks.restore_y, _call_dense(hardware, *blocks.arrange(operands, layer))))


def _call_dense(hardware: Hardware, operands: Operands, layer: Layer) -> list[Array]:
    if anti_alias.can_pack(operands.kernel.shape, operands.kernel.dtype):  # in that kernel's order
        operands = operands._replace(packed=None)
    if operands.has_lengths and not dense.takes_lengths(operands, layer):
        operands, layer = after_prologue(operands, layer)
        y, *saved = dense.call(operands._replace(y_lengths=None), layer)
        return [masked(y, operands.y_lengths), *saved]
    if not _fuses_prologue(hardware, operands, layer):
        operands, layer = after_prologue(operands, layer)
    return dense.call(operands, layer)


def call_weight_gradient(
    hardware: Hardware, x: Array, g: Array, gradient: WeightGradient
) -> list[Array]:
    if not (hardware.is_hopper and weight_gradient.takes_input_activation(g, gradient)):
        x = activate(x, gradient.input_activation)
        gradient = replace(gradient, input_activation=None)
    if gradient.groups == 1:
        return weight_gradient.call(x, g, gradient)
    blocks = grouped.Blocks.of_gradient(x, g, gradient)
    gradient = replace(gradient, groups=blocks.count)
    sums, *of_bias = weight_gradient.call(blocks.arrange_x(x), blocks.arrange_y(g), gradient)
    return [blocks.restore_kernel(sums), *map(blocks.restore_y, of_bias)]


def _fuses_prologue(hardware: Hardware, operands: Operands, layer: Layer) -> bool:
    """The portable kernel would activate each element again for every tap and output."""
    if layer.slope and layer.slope.of_input:  # only forward mode has it
        return False
    if not layer.input_activation:
        return True
    return hardware.is_hopper and dense.takes_input_activation(operands, layer)
