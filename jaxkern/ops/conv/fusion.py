"""The one place that decides what runs inside a convolution's kernel, and what in a pass beside it.

Each kind of kernel says what it takes. Whatever it does not is split off here.
"""

from dataclasses import replace

from jax import Array

from jaxkern._core.platforms import Hardware
from jaxkern.ops.activations import activate
from jaxkern.ops.conv.kernels import anti_alias, dense, weight_gradient
from jaxkern.ops.conv.layer import Layer, Operands, WeightGradient
from jaxkern.ops.conv.separate import after_prologue, combine, with_activated
from jaxkern.ops.snake.resampling import masked


def call_layer(hardware: Hardware, operands: Operands, layer: Layer) -> list[Array]:
    operands = _with_fewer_residuals(operands, 1 if layer.activation else dense.MAX_RESIDUALS)
    if layer.snake and layer.snake.anti_alias:
        if hardware.is_hopper and anti_alias.takes(operands, layer):
            return anti_alias.call(hardware, operands, layer)
        activated = anti_alias.call_snake_alone(operands, layer.snake.log_scale)
        operands, layer = with_activated(operands, layer, activated)

    if operands.has_lengths and not dense.takes_lengths(operands, layer):
        operands, layer = after_prologue(operands, layer)
        y, *saved = dense.call(hardware, operands._replace(y_lengths=None), layer)
        return [masked(y, operands.y_lengths), *saved]
    if not _fuses_prologue(hardware, operands, layer):
        operands, layer = after_prologue(operands, layer)
    return dense.call(hardware, operands, layer)


def call_weight_gradient(
    hardware: Hardware, x: Array, g: Array, gradient: WeightGradient
) -> list[Array]:
    if not (hardware.is_hopper and weight_gradient.takes_input_activation(g, gradient)):
        x = activate(x, gradient.input_activation)
        gradient = replace(gradient, input_activation=None)
    return weight_gradient.call(hardware, x, g, gradient)


def _fuses_prologue(hardware: Hardware, operands: Operands, layer: Layer) -> bool:
    """The portable kernel would activate each element again for every tap and output."""
    if layer.slope and layer.slope.of_input:  # only forward mode has it
        return False
    if not layer.input_activation:
        return True
    return hardware.is_hopper and dense.takes_input_activation(operands, layer)


def _with_fewer_residuals(operands: Operands, most: int) -> Operands:
    if len(operands.residuals) <= most:
        return operands
    kept, (first, *rest) = operands.residuals[: most - 1], operands.residuals[most - 1 :]
    return operands._replace(residuals=(*kept, combine(first, tuple(rest), 1)))
