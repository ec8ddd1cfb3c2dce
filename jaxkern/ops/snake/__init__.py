"""The Snake activation, plain and between an upsampling and a downsampling filter."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.typing import ArrayLike

from jaxkern._core.arguments import as_axis, as_flag, as_float, as_integers
from jaxkern._core.custom_call import CustomCall
from jaxkern._core.derivatives import Mask, nonlinear
from jaxkern._core.dispatch import integers, jitted, operand
from jaxkern._core.primitive import Implementation
from jaxkern._core.types import (
    arithmetic_dtype,
    joint_spec,
    result_type,
    spread_over_rows,
    unless_kernel_float,
    weak_like,
    with_result_type,
    with_size,
)
from jaxkern.ops.resampling import Resampler, hold_last, is_before, resample_with_margins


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
    given = x, alpha, alpha if beta is None else beta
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
    uncovered = unless_kernel_float(x.dtype)
    if any(r.ratio > 8 or len(r.taps) > 64 for r in (up, down)):
        uncovered = "ratios over 8 or filters over 64 taps"
    (y,) = _anti_alias_snake(
        x,
        *_parameters(x, alpha, beta, channels, time),
        *([] if lengths is None else [_row_lengths(lengths, x, time)]),
        axis=time,
        log_scale=as_flag("log_scale", log_scale),
        up=up,
        down=down,
        implementation=implementation,
        uncovered=uncovered,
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
    given = x, alpha, alpha if beta is None else beta
    x = as_float("x", x)
    channels = as_axis("channel_axis", channel_axis, x.ndim)
    signal = x[None] if x.ndim == 1 else x
    time = -2 if channels == -1 else -1  # the axis that the kernel sums gradients over
    (y,) = _snake(
        signal,
        *_parameters(signal, alpha, beta, channels, time),
        axis=time,
        log_scale=as_flag("log_scale", log_scale),
        implementation=implementation,
        uncovered=unless_kernel_float(x.dtype),
    )
    return weak_like(y.reshape(x.shape), *given)


def _parameters(
    x: Array, alpha: ArrayLike, beta: ArrayLike | None, channels: int, time: int
) -> list[Array]:
    def per_row(name: str, value: ArrayLike) -> Array:
        value = as_float(name, value).astype(arithmetic_dtype(x.dtype))
        values = value.squeeze(tuple(axis for axis, size in enumerate(value.shape) if size == 1))
        if values.shape not in ((), (x.shape[channels],)):
            raise ValueError(
                f"{name} must have shape ({x.shape[channels]},), a value for each channel on axis "
                f"{channels} of x; got {value.shape}"
            )
        return spread_over_rows(jnp.expand_dims(values, range(channels + 1, 0)), x, time)

    alphas = per_row("alpha", alpha)
    return [alphas, alphas if beta is None else per_row("beta", beta)]


def _row_lengths(lengths: ArrayLike, x: Array, time: int) -> Array:
    lengths = as_integers("lengths", lengths)
    if lengths.shape != x.shape[:-2]:
        raise ValueError(
            f"lengths must have shape {x.shape[:-2]} for x {x.shape}, got {lengths.shape}"
        )
    if lengths.dtype != np.int32:
        lengths = lengths.clip(0, 2**31 - 1).astype(np.int32)
    return spread_over_rows(lengths[..., None, None], x, time)


def _activate(u: Array, alpha: Array, beta: Array, log_scale: bool) -> Array:
    if log_scale:
        alpha, beta = jnp.exp(alpha), jnp.exp(beta)
    return u + 1 / (beta + 1e-9) * jnp.sin(alpha * u) ** 2


def _snake_formula(
    x: Array, alpha: Array, beta: Array, *, axis: int, log_scale: bool
) -> list[Array]:
    return [_activate(x.astype(alpha.dtype), alpha, beta, log_scale).astype(x.dtype)]


def _anti_alias_formula(*operands: Array, **params: Any) -> list[Array]:
    (result,) = _anti_alias_results(*map(jax.typeof, operands), **params)
    f: Any = partial(_resample_around_snake, **params)
    length, has_lengths = result.shape[params["axis"]], len(operands) == 4
    is_usual_length = not isinstance(length, int) or 0 < length < 2**30  # margins count in int32
    if is_usual_length and not has_lengths and params["up"].ratio == params["down"].ratio:
        # One form is faster forward, and the other under differentiation.
        differentiable, f = f, jax.custom_jvp(lambda *arrays: _forward_only(*arrays, **params))
        f.defjvp(lambda primals, tangents: jax.jvp(differentiable, primals, tangents))
    return [with_result_type(f, result, *operands)]


def _forward_only(
    x: Array,
    alpha: Array,
    beta: Array,
    *,
    axis: int,
    log_scale: bool,
    up: Resampler,
    down: Resampler,
) -> Array:
    activate = partial(_activate, alpha=alpha, beta=beta, log_scale=log_scale)
    return resample_with_margins(activate, x, up, down, axis).astype(x.dtype)


def _resample_around_snake(
    x: Array,
    alpha: Array,
    beta: Array,
    lengths: Array | None = None,
    *,
    axis: int,
    log_scale: bool,
    up: Resampler,
    down: Resampler,
) -> Array:
    if x.shape[axis] == 0:
        return x
    signal = x.astype(alpha.dtype)
    if lengths is not None:
        lengths = lengths.clip(0, x.shape[axis])
        (signal,) = hold_last([signal], lengths, axis)
    phases = [_activate(u, alpha, beta, log_scale) for u in up.upsample(signal, axis)]
    if lengths is not None:
        phases = hold_last(phases, lengths, axis)
    # XLA's CPU backend would otherwise recompute the activation for every tap.
    phases = lax.platform_dependent(phases, cpu=lax.optimization_barrier, default=lambda v: v)
    y = down.downsample(phases, axis)
    if lengths is not None:
        y = jnp.where(is_before(_output_length(lengths, up, down), y, axis), y, 0)
    return y.astype(x.dtype)


def _output_length(length: Any, up: Resampler, down: Resampler) -> Any:
    return length if up.ratio == down.ratio else -(-length * up.ratio // down.ratio)


def _anti_alias_results(
    x: ShapedArray, *_: Any, axis: int, up: Resampler, down: Resampler, **__: Any
) -> list[ShapedArray]:
    shape = with_size(x.shape, axis, _output_length(x.shape[axis], up, down))
    spec = joint_spec([x], None if up.ratio == down.ratio else axis)
    return [result_type([x], shape, x.dtype, spec)]


def _anti_alias_plan(
    *operands: ShapedArray, axis: int, log_scale: bool, up: Resampler, down: Resampler
) -> CustomCall:
    attributes = {
        "axis": axis,
        "log_scale": log_scale,
        "has_lengths": len(operands) == 4,
        "up_ratio": up.ratio,
        "down_ratio": down.ratio,
        "up_filter": np.array(up.taps, np.float32),
        "down_filter": np.array(down.taps, np.float32),
    }
    return CustomCall(attributes, axis, may_repeat=(1, 2), gathers=True)


def _partial_sums(x: ShapedArray, *_: Any, live: Mask, axis: int, **__: Any) -> list[ShapedArray]:
    """The parameter gradients need two floats for every 256 bytes of a row."""
    slots = x.shape[axis] * x.dtype.itemsize // 256 + 1
    return [ShapedArray(with_size(x.shape, axis, 2 * slots), np.float32)] if any(live[1:]) else []


_anti_alias_snake = nonlinear(
    "anti_alias_snake",
    formula=_anti_alias_formula,
    results=_anti_alias_results,
    plan=_anti_alias_plan,
    cotangent_workspaces=_partial_sums,
)
_snake = nonlinear(
    "snake",
    formula=_snake_formula,
    results=lambda x, *_, **__: [x.update(weak_type=False)],
    plan=lambda *_, **params: CustomCall(params, params["axis"], may_repeat=(1, 2), gathers=True),
    cotangent_workspaces=_partial_sums,
)
