"""From `snake_conv1d`'s arguments to the primitive's."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxkern._core.arguments import as_flag, as_float
from jaxkern._core.dispatch import jitted
from jaxkern._core.primitive import Implementation
from jaxkern.ops.conv.apply import convolve
from jaxkern.ops.conv.arguments import check_conv1d
from jaxkern.ops.conv.convolution import Convolution, Extras, Snake
from jaxkern.ops.snake.arguments import as_lengths, as_parameter
from jaxkern.ops.snake_conv.fusion import Fusion
from jaxkern.ops.snake_conv.primitive import snake_conv_p
from jaxkern.ops.snake_conv.separate import activate, combine

MOST_ADDENDS = 2  # that the kernels' epilogue takes
_ARRAYS: dict[str, Any] = dict.fromkeys(
    ["x", "alpha", "beta", "kernel", "lengths", "bias", "residual", "addends", "packed"],
    lambda _, value: value,  # its callers have converted them
)


@jitted(**_ARRAYS)
def snake_convolve(
    x: ArrayLike,
    alpha: ArrayLike,
    beta: ArrayLike | None,
    kernel: ArrayLike,
    *,
    anti_alias: bool,
    log_scale: bool,
    lengths: ArrayLike | None,
    bias: ArrayLike | None,
    residual: ArrayLike | None = None,
    addends: Sequence[Array] = (),
    scale: float = 1.0,
    packed: Array | None = None,
    precision: Any = None,
    implementation: Implementation,
    snake_implementation: Implementation,
    **conv1d_options: Any,
) -> Array:
    """`(snake_conv1d(...) + sum(addends)) * scale`, for addends of the result's shape.

    `packed` is from `pack_together`. The fused kernel then reads it in place of `kernel`.
    """
    x, kernel, options = check_conv1d(as_float("x", x), kernel, **conv1d_options)
    parameters = [
        jnp.broadcast_to(as_parameter(name, value, x, -1), x.shape[-1:])
        for name, value in [("alpha", alpha), ("beta", alpha if beta is None else beta)]
    ]
    snake = Snake(parameters[0], parameters[1], as_flag("log_scale", log_scale))
    if lengths is not None:
        _check_keeps_length(x, kernel, conv1d_options.get("padding", "SAME"), **options)
        lengths = as_lengths(lengths, x)
    if len(addends) > MOST_ADDENDS:
        addends = [addends[0], sum(addends[2:], addends[1])]
    addends = [addend.astype(jnp.result_type(x, kernel)) for addend in addends]
    packed = packed if kernel.dtype == x.dtype else None
    extras, anti_alias = Extras(snake, addends, scale, lengths), as_flag("anti_alias", anti_alias)

    def fused(*operands: Array, conv: Convolution, **choice: Any) -> Sequence[Array]:
        fusion, arrays = Fusion.of(conv, extras, anti_alias, packed, snake_implementation)
        return snake_conv_p(*operands, *arrays, fusion=fusion, **choice)

    # `convolve` may convert x or drop some of its steps, which must not come before the Snake. And
    # a kernel has no registers for both a Snake before its products and an activation after them.
    options |= {"precision": precision, "implementation": implementation}
    changes_x = x.dtype != jnp.result_type(x, kernel) or (anti_alias and options["stride"] > 1)
    if changes_x or options["activation"]:
        activated = activate(x, extras, anti_alias, snake_implementation)
        return combine(convolve(activated, kernel, bias, residual, **options), extras)
    return convolve(x, kernel, bias, residual, **options, operation=fused)


def _check_keeps_length(
    x: Array, kernel: Array, padding: Any, *, length: Any, stride: int, **_: Any
) -> None:
    if stride > 1 or length != x.shape[-2]:
        raise ValueError(
            f"lengths needs a convolution that keeps the length, but stride={stride} and "
            f"padding={padding!r} with {kernel.shape[0]} taps give {length} steps for {x.shape[-2]}"
        )
