"""The Snake activations in plain JAX."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray

from jaxkern._core.broadcasting import with_size
from jaxkern._core.sharding import joint_spec, result_type, with_result_type
from jaxkern.ops.snake.resampling import Resampler, hold_last, is_before, resample_with_margins

EPSILON = 1e-9


def _activate(u: Array, alpha: Array, beta: Array, log_scale: bool) -> Array:
    if log_scale:
        alpha, beta = jnp.exp(alpha), jnp.exp(beta)
    return u + 1 / (beta + EPSILON) * jnp.sin(alpha * u) ** 2


def snake_formula(x: Array, alpha: Array, beta: Array, *, axis: int, log_scale: bool) -> Array:
    return _activate(x.astype(alpha.dtype), alpha, beta, log_scale).astype(x.dtype)


def anti_alias_formula(*operands: Array, **params: Any) -> Array:
    result = anti_alias_result(
        jax.typeof(operands[0]), params["axis"], params["up"], params["down"]
    )
    f: Any = partial(_resample_around_snake, **params)
    length, has_lengths = result.shape[params["axis"]], len(operands) == 4
    is_usual_length = not isinstance(length, int) or 0 < length < 2**30  # margins count in int32
    if is_usual_length and not has_lengths and params["up"].ratio == params["down"].ratio:
        # One form is faster forward, and the other under differentiation.
        differentiable, f = f, jax.custom_jvp(lambda *arrays: _forward_only(*arrays, **params))
        f.defjvp(lambda primals, tangents: jax.jvp(differentiable, primals, tangents))
    return with_result_type(f, result, *operands)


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


def anti_alias_result(x: ShapedArray, axis: int, up: Resampler, down: Resampler) -> ShapedArray:
    shape = with_size(x.shape, axis, _output_length(x.shape[axis], up, down))
    spec = joint_spec([x], None if up.ratio == down.ratio else axis)
    return result_type([x], shape, x.dtype, spec)
