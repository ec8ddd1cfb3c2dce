"""A Snake activation and the convolution that follows it, as one op."""

from jax import Array, lax
from jax.typing import ArrayLike

from jaxkern._core.dispatch import integers, jitted, operand
from jaxkern._core.primitive import Implementation
from jaxkern.ops.activations import weak_after
from jaxkern.ops.conv.arguments import Padding
from jaxkern.ops.snake_conv.apply import snake_convolve


@jitted(
    x=operand,
    alpha=operand,
    beta=lambda name, value: None if value is None else operand(name, value),
    kernel=operand,
    lengths=integers,
    bias=operand,
    residual=operand,
)
def snake_conv1d(
    x: ArrayLike,
    alpha: ArrayLike,
    beta: ArrayLike | None,
    kernel: ArrayLike,
    *,
    anti_alias: bool = False,
    log_scale: bool = False,
    lengths: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    activation: str | None = None,
    residual: ArrayLike | None = None,
    stride: int = 1,
    dilation: int = 1,
    padding: str | Padding = "SAME",
    groups: int = 1,
    precision: lax.PrecisionLike = None,
    implementation: Implementation = None,
) -> Array:
    """`conv1d(snake(x, alpha, beta), kernel, ...)`, in one kernel wherever that is faster than two.

    The activated signal is rounded to `x`'s dtype, and padded with zeros after the activation.

    Args:
        x: `[..., T, in]`.
        alpha, beta, log_scale: As for `snake`. `beta` may be None, which means `alpha`.
        kernel: `[taps, in / groups, out]`.
        anti_alias: Whether the activation is `anti_alias_snake`, with its default filters.
        lengths: Integers of shape `x.shape[:-2]`. Each row gives what its first `length` steps
            would give alone, then zeros. The convolution must keep the length.
        bias, activation, residual, stride, dilation, padding, groups, precision: As for `conv1d`.
        implementation: "ffi" for the kernels, "xla" for plain JAX, None for the faster by a rule.

    >>> import jax.numpy as jnp
    >>> x, kernel = jnp.full((3, 1), jnp.pi / 2), jnp.ones((3, 1, 1))
    >>> print(*(f"{y:.2f}" for y in snake_conv1d(x, 1.0, None, kernel)[:, 0]))
    5.14 7.71 5.14
    """
    y = snake_convolve(
        x, alpha, beta, kernel, anti_alias=anti_alias, log_scale=log_scale, lengths=lengths,
        bias=bias, residual=residual, precision=precision, implementation=implementation,
        snake_implementation=implementation, activation=activation, stride=stride,
        dilation=dilation, padding=padding, groups=groups,
    )  # fmt: skip
    return weak_after(activation, y, x, alpha, beta, kernel, bias, residual)
