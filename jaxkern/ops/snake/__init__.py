"""The Snake activation, plain and between an upsampling and a downsampling filter."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxkern._core.arguments import as_axis, as_flag, as_float, as_lengths
from jaxkern._core.broadcasting import spread_over_rows
from jaxkern._core.dispatch import integers, jitted, operand
from jaxkern._core.dtypes import weak_like
from jaxkern._core.primitive import Implementation
from jaxkern.ops.snake.arguments import as_parameter
from jaxkern.ops.snake.primitives import anti_alias_snake_op, filter_attributes, snake_op
from jaxkern.ops.snake.resampling import Resampler


@jitted(x=operand, alpha=operand, beta=operand, lengths=integers)
def anti_alias_snake(
    x: ArrayLike,
    alpha: ArrayLike,
    beta: ArrayLike | None = None,
    *,
    log_scale: bool = False,
    channel_axis: int = -1,
    lengths: ArrayLike | None = None,
    up_ratio: int = 2,
    down_ratio: int = 2,
    up_filter: ArrayLike | None = None,
    down_filter: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """BigVGAN's `Activation1d`: upsample, apply `snake`, downsample.

    Each filter repeats the end samples of its own input.

    Args:
        x: `[..., T, C]`, or `[..., C, T]` with `channel_axis=-2`.
        alpha, beta, log_scale: As for `snake`.
        channel_axis: One of the last two axes. The other is time.
        lengths: Integers of shape `x.shape[:-2]`. Each row gives what its first `length` samples
            would give alone, then zeros.
        up_ratio, down_ratio: The factors of resampling.
        up_filter, down_filter: Concrete 1-D arrays. None means `kaiser_sinc_filter(ratio)`.
        implementation: "ffi" for the kernel, "xla" for plain JAX, None for the kernel if any.

    Returns:
        An array of `x`'s dtype, with `ceil(T * up_ratio / down_ratio)` time steps.

    >>> x = jnp.full((1, 4, 2), jnp.pi / 2)
    >>> y = anti_alias_snake(x, jnp.array([1.0, 2.0]))
    >>> print(f"{y[0, 0, 0]:.3f} {y[0, 0, 1]:.3f}")
    2.571 1.571
    """
    given = x, alpha, beta
    x = as_float("x", x)
    if x.ndim < 2:
        raise ValueError(f"x needs a time axis and a channel axis, got shape {x.shape}")
    channels = as_axis("channel_axis", channel_axis, x.ndim)
    if channels < -2:
        raise ValueError(
            f"channel_axis must be one of the last two axes of x, got {channel_axis} for {x.shape}"
        )
    time = -3 - channels
    up = Resampler.checked("up", up_ratio, up_filter)
    down = Resampler.checked("down", down_ratio, down_filter)
    y = anti_alias_snake_op(
        x,
        *_parameters(x, alpha, beta, channels, time),
        *([] if lengths is None else [_row_lengths(lengths, x, time)]),
        axis=time,
        log_scale=as_flag("log_scale", log_scale),
        has_lengths=lengths is not None,
        **filter_attributes(up, down),
        implementation=implementation,
    )
    return weak_like(y, *given)


@jitted(x=operand, alpha=operand, beta=operand)
def snake(
    x: ArrayLike,
    alpha: ArrayLike,
    beta: ArrayLike | None = None,
    *,
    log_scale: bool = False,
    channel_axis: int = -1,
    implementation: Implementation = None,
) -> Array:
    """`x + sin(alpha * x)**2 / (beta + 1e-9)`, with parameters for each channel.

    Args:
        x: An array with `C` channels on `channel_axis`.
        alpha: The frequency of each channel, `[C]`, or a scalar for all. Axes of size 1 are
            ignored.
        beta: The inverse magnitude, likewise. None means `alpha`.
        log_scale: Whether `alpha` and `beta` are logarithms.
        channel_axis: Any axis of `x`.
        implementation: "ffi" for the kernel, "xla" for plain JAX, None for the kernel if any.

    Returns:
        An array of `x`'s shape and dtype.

    >>> print(f"{snake(jnp.array([jnp.pi / 2]), 1.0, 0.5)[0]:.3f}")
    3.571
    """
    given = x, alpha, beta
    x = as_float("x", x)
    channels = as_axis("channel_axis", channel_axis, x.ndim)
    signal = x[None] if x.ndim == 1 else x
    time = -2 if channels == -1 else -1  # the axis that the kernel sums gradients over
    y = snake_op(
        signal,
        *_parameters(signal, alpha, beta, channels, time),
        axis=time,
        log_scale=as_flag("log_scale", log_scale),
        implementation=implementation,
    )
    return weak_like(y.reshape(x.shape), *given)


def _parameters(
    x: Array, alpha: ArrayLike, beta: ArrayLike | None, channels: int, time: int
) -> list[Array]:
    def per_row(name: str, value: ArrayLike) -> Array:
        values = as_parameter(name, value, x, channels)
        return spread_over_rows(jnp.expand_dims(values, range(channels + 1, 0)), x, time)

    alphas = per_row("alpha", alpha)
    return [alphas, alphas if beta is None else per_row("beta", beta)]


def _row_lengths(lengths: ArrayLike, x: Array, time: int) -> Array:
    return spread_over_rows(as_lengths(lengths, x)[..., None, None], x, time)
