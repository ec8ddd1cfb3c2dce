"""The parts of a layer around its sums, each as a pass of its own.

The formula is made of these. So is a layer that its kernel cannot take whole.
"""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxkern._core.dtypes import arithmetic_dtype
from jaxkern.ops.activations import activate, times_slope
from jaxkern.ops.conv.layer import Layer, Operands
from jaxkern.ops.snake import anti_alias_snake, snake
from jaxkern.ops.snake.resampling import masked


def after_prologue(operands: Operands, layer: Layer) -> tuple[Operands, Layer]:
    """Applies all that comes before the sums to x, and returns what is left of the layer."""
    x, lengths = operands.x, operands.x_lengths
    if form := layer.snake:
        parameters = operands.alpha, operands.beta
        options: dict[str, Any] = {
            "log_scale": form.log_scale,
            "implementation": form.implementation,
        }
        if form.anti_alias:
            x = anti_alias_snake(x, *parameters, lengths=lengths, **options)
        else:
            x = snake(masked(x, lengths), *parameters, **options)  # the Snake of zero is zero
    elif activation := layer.named_input_activation:
        x = activate(masked(x, lengths), activation)  # NaN in the padding must reach no gradient
        x = x if activation.keeps_zero else masked(x, lengths)
    else:
        x = masked(x, lengths)
    if layer.slope and layer.slope.of_input:
        x = times_slope(x, layer.slope.activation, operands.primal)
        operands, layer = operands._replace(primal=None), replace(layer, slope=None)
    return with_activated(operands, layer, x)


def with_activated(operands: Operands, layer: Layer, x: Array) -> tuple[Operands, Layer]:
    """The layer that is left once x has been through its activation and lengths."""
    rest = operands._replace(x=x, alpha=None, beta=None, x_lengths=None)
    return rest, replace(layer, input_activation=None)


def combine(y: Array, residuals: tuple[Array, ...], scale: float) -> Array:
    """`scale * (y + sum(residuals))` in y's dtype, rounded once."""
    if scale == 1 and len(residuals) <= 1:
        return y + residuals[0].astype(y.dtype) if residuals else y
    wide = arithmetic_dtype(y.dtype) if jnp.issubdtype(y.dtype, jnp.floating) else y.dtype
    total = sum((residual.astype(wide) for residual in residuals), y.astype(wide))
    return (total if scale == 1 else total * scale).astype(y.dtype)


def with_fewer_residuals(operands: Operands, most: int) -> Operands:
    if len(operands.residuals) <= most:
        return operands
    kept, (first, *rest) = operands.residuals[: most - 1], operands.residuals[most - 1 :]
    return operands._replace(residuals=(*kept, combine(first, tuple(rest), 1)))
