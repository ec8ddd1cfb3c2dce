"""`snake_conv1d` as the ops that it stands for, which give it its formula and its derivatives."""

import jax.numpy as jnp
from jax import Array

from jaxkern._core.dtypes import arithmetic_dtype
from jaxkern._core.primitive import Implementation
from jaxkern.ops.conv.convolution import Extras
from jaxkern.ops.conv.primitive import conv_p
from jaxkern.ops.snake import anti_alias_snake, snake
from jaxkern.ops.snake.resampling import is_before
from jaxkern.ops.snake_conv.fusion import Fusion


def separately(*operands: Array, fusion: Fusion, implementation: Implementation) -> list[Array]:
    """`implementation` is the convolution's."""
    (x, *others), extras = fusion.split(operands)
    x = activate(x, extras, fusion.anti_alias, fusion.snake_implementation)
    (y,) = conv_p(x, *others, conv=fusion.conv, implementation=implementation)
    return [combine(y, extras)]


def activate(x: Array, extras: Extras, anti_alias: bool, implementation: Implementation) -> Array:
    assert extras.snake
    alpha, beta, log_scale = extras.snake
    if anti_alias:
        return anti_alias_snake(
            x, alpha, beta, log_scale=log_scale, lengths=extras.lengths,
            implementation=implementation,
        )  # fmt: skip
    x = masked(x, extras.lengths)  # the Snake of zero is zero
    return snake(x, alpha, beta, log_scale=log_scale, implementation=implementation)


def combine(y: Array, extras: Extras) -> Array:
    if extras.addends or extras.scale != 1:
        total = sum(extras.addends, y.astype(arithmetic_dtype(y.dtype)))
        y = (total * extras.scale).astype(y.dtype)
    return masked(y, extras.lengths)


def masked(x: Array, lengths: Array | None) -> Array:
    """`[..., T, C]`, with zeros after each clip's length."""
    return x if lengths is None else jnp.where(is_before(lengths[..., None, None], x, -2), x, 0)
