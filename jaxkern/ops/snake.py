"""The Snake activation between an upsampling and a downsampling filter."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.typing import ArrayLike

from jaxkern._core.arguments import as_axis, as_flag, as_float
from jaxkern._core.custom_call import CustomCall
from jaxkern._core.derivatives import Mask, nonlinear
from jaxkern._core.primitive import Implementation
from jaxkern._core.types import arithmetic_dtype, spread_over_rows, unless_kernel_float, with_size
from jaxkern.ops.resampling import downsample, kaiser_sinc_filter, upsample

_TAPS = tuple(kaiser_sinc_filter().tolist())


def anti_alias_snake(
    x: ArrayLike,
    alpha: ArrayLike,
    beta: ArrayLike | None = None,
    *,
    log_scale: bool = False,
    channel_axis: int = -1,
    implementation: Implementation = None,
) -> Array:
    """BigVGAN's `Activation1d`: upsample by 2, apply Snake, downsample by 2.

    Snake is `u + sin(alpha * u)**2 / (beta + 1e-9)`. Both filters are 12-tap Kaiser-windowed
    sincs, and each repeats the end samples of its own input.

    Args:
        x: `[..., T, C]`, or `[..., C, T]` with `channel_axis=-2`.
        alpha: The frequency of each channel, `[C]`, or a scalar for all.
        beta: The inverse magnitude, likewise. None means `alpha`.
        log_scale: Whether `alpha` and `beta` are logarithms.
        channel_axis: One of the last two axes. The other is time.
        implementation: "ffi" for the kernel, "xla" for plain JAX, None for the kernel if any.

    Returns:
        An array of `x`'s shape and dtype.

    >>> x = jnp.full((1, 4, 2), jnp.pi / 2)
    >>> y = anti_alias_snake(x, jnp.array([1.0, 2.0]))
    >>> print(f"{y[0, 0, 0]:.3f} {y[0, 0, 1]:.3f}")
    2.571 1.571
    """
    x = as_float("x", x)
    if x.ndim < 2:
        raise ValueError(f"x needs a time axis and a channel axis, got shape {x.shape}")
    channels = as_axis("channel_axis", channel_axis, x.ndim)
    if channels < -2:
        raise ValueError(
            f"channel_axis must be one of the last two axes of x, got {channel_axis} for {x.shape}"
        )
    time = -3 - channels
    alpha = _per_row("alpha", alpha, x, channels, time)
    beta = alpha if beta is None else _per_row("beta", beta, x, channels, time)
    (y,) = _anti_alias_snake(
        x,
        alpha,
        beta,
        axis=time,
        log_scale=as_flag("log_scale", log_scale),
        implementation=implementation,
        uncovered=unless_kernel_float(x.dtype),
    )
    return y


def _per_row(name: str, parameter: ArrayLike, x: Array, channels: int, time: int) -> Array:
    parameter = as_float(name, parameter).astype(arithmetic_dtype(x.dtype))
    if parameter.shape not in ((), (x.shape[channels],)):
        raise ValueError(
            f"{name} must have shape ({x.shape[channels]},), a value for each channel on axis "
            f"{channels} of x {x.shape}; got {parameter.shape}"
        )
    if parameter.ndim:
        parameter = jnp.expand_dims(parameter, range(channels + 1, 0))
    return spread_over_rows(parameter, x, time)


def _formula(x: Array, alpha: Array, beta: Array, *, axis: int, log_scale: bool) -> list[Array]:
    """The polyphase form, as shifted slices: ten times faster than depthwise convolutions."""
    if x.shape[axis] == 0:
        return [x]
    if log_scale:
        alpha, beta = jnp.exp(alpha), jnp.exp(beta)
    magnitude = 1 / (beta + 1e-9)
    phases = upsample(x.astype(alpha.dtype), _TAPS, 2, axis)
    phases = [u + magnitude * jnp.sin(alpha * u) ** 2 for u in phases]
    # XLA's CPU backend would otherwise recompute the activation for every tap.
    phases = lax.platform_dependent(phases, cpu=lax.optimization_barrier, default=lambda v: v)
    return [downsample(phases, _TAPS, axis).astype(x.dtype)]


def _plan(*_: ShapedArray, axis: int, log_scale: bool) -> CustomCall:
    taps = np.array(_TAPS, np.float32)
    return CustomCall(
        {"axis": axis, "log_scale": log_scale, "up_filter": taps, "down_filter": taps}, axis
    )


def _partial_sums(x: ShapedArray, *_: Any, live: Mask, axis: int, **__: Any) -> list[ShapedArray]:
    """The parameter gradients need two floats for every 256 bytes of a row."""
    slots = x.shape[axis] * x.dtype.itemsize // 256 + 1
    return [ShapedArray(with_size(x.shape, axis, 2 * slots), np.float32)] if any(live[1:]) else []


_anti_alias_snake = nonlinear(
    "anti_alias_snake",
    formula=_formula,
    results=lambda x, *_, **__: [x.update(weak_type=False)],
    plan=_plan,
    cotangent_workspaces=_partial_sums,
)
