"""Checks and conversions that the public functions share."""

import operator
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike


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


def as_addend(name: str, value: ArrayLike, shape: tuple[Any, ...], dtype: Any) -> Array:
    """A bias or a residual for a result of that dtype."""
    array = as_array(name, value)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}")
    if jnp.issubdtype(dtype, jnp.inexact):
        fits = jnp.issubdtype(dtype, jnp.complexfloating) or not jnp.iscomplexobj(array)
    else:  # a wider integer would wrap around
        fits = np.can_cast(array.dtype, dtype)
    if not fits:
        raise TypeError(f"{name} of dtype {array.dtype} cannot be added to a result of {dtype}")
    return array


def as_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def as_integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    return int(value)


def as_count(name: str, value: Any) -> int:
    if as_integer(name, value) < 1:
        raise ValueError(f"{name} must be at least 1, got {value}")
    return int(value)


def as_number(name: str, value: Any) -> float:
    """A real constant that is not NaN."""
    is_constant = not isinstance(value, jax.core.Tracer | bool) and np.ndim(value) == 0
    if not is_constant or np.asarray(value).dtype.kind not in "iufV":
        raise TypeError(f"{name} must be a constant real number, got {value!r}")
    if np.isnan(number := float(value)):
        raise ValueError(f"{name} must not be NaN")
    return number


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


def check_implementation(value: Any) -> None:
    check_choice("implementation", value, (None, "ffi", "xla"))


def saturated(value: Any) -> Any:
    """Host integers that are too wide for JAX stop at its limits, rather than wrap around."""
    if any(isinstance(leaf, Array) for leaf in jax.tree.leaves(value)):
        return value
    if (host := np.asarray(value)).dtype.kind not in "iu" or jax.enable_x64.value:
        return value
    if host.itemsize < 8:
        return host
    least, most = (-(2**31), 2**31 - 1) if host.dtype.kind == "i" else (0, 2**32 - 1)
    return np.minimum(np.maximum(host, least), most)


def as_integers(name: str, value: ArrayLike) -> Array:
    """At least 32 bits wide."""
    array = as_array(name, saturated(value))
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must have an integer dtype, got {array.dtype}")
    return array if array.dtype.itemsize >= 4 else array.astype(jnp.int32)


def as_lengths(lengths: ArrayLike, x: Array, core_rank: int = 2) -> Array:
    """An int32 for each clip of x, which has that many axes."""
    lengths, shape = as_integers("lengths", lengths), x.shape[:-core_rank]
    if lengths.shape != shape:
        raise ValueError(f"lengths must have shape {shape} for x {x.shape}, got {lengths.shape}")
    return lengths if lengths.dtype == np.int32 else lengths.clip(0, 2**31 - 1).astype(np.int32)


def is_concrete(value: Any) -> bool:
    """Whether this process can read the value now."""
    if isinstance(value, jax.core.Tracer):
        return False
    return not isinstance(value, Array) or value.is_fully_addressable or value.is_fully_replicated
