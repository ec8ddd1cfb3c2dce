"""Checks and conversions that the public functions share."""

import operator
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

KERNEL_FLOATS = tuple(map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16)))


def as_array(name: str, value: ArrayLike) -> Array:
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array, got {type(value).__name__}: {error}") from None


def as_float(name: str, value: ArrayLike) -> Array:
    """A real floating-point array. Integers and booleans promote, as they do in `jnp.sin`."""
    array = as_array(name, value)
    if jnp.issubdtype(array.dtype, jnp.floating):
        return array
    if jnp.issubdtype(array.dtype, jnp.integer) or array.dtype == bool:
        return array.astype(float if array.dtype.itemsize == 8 else jnp.float32)
    raise TypeError(f"{name} must be real, got dtype {array.dtype}")


def as_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def as_axis(name: str, axis: Any, rank: int) -> int:
    """The axis counted from the end, where `vmap`'s new leading axes leave it unchanged."""
    try:
        axis = operator.index(axis)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {axis!r}") from None
    if not -rank <= axis < rank:
        raise ValueError(f"{name}={axis} is out of range for an array of rank {rank}")
    return axis % rank - rank


def check_choice(name: str, value: Any, choices: Collection[str | None]) -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def arithmetic_dtype(dtype: DTypeLike) -> np.dtype:
    """What floats of this type are computed and summed in."""
    return np.dtype(np.float64 if np.dtype(dtype) == np.float64 else np.float32)


def with_size(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    sizes = list(shape)
    sizes[axis] = size
    return tuple(sizes)


def spread_over_rows(value: Array, x: Array, axis: int) -> Array:
    """Broadcasts `value` to one element for each row of `x` along `axis`, sharded like the rows.

    A kernel then sees no operand that shards have in common, and JAX sums the gradient itself.
    """
    shape = with_size(x.shape, axis, 1)
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec) and not any(jax.typeof(value).sharding.spec):
        return jnp.broadcast_to(value, shape)
    spec = list(sharding.spec)
    spec[axis] = None
    mesh = jax.typeof(value).sharding.mesh if sharding.mesh.empty else sharding.mesh
    return jnp.broadcast_to(value, shape, out_sharding=jax.NamedSharding(mesh, jax.P(*spec)))
