"""Shapes, and broadcasting that keeps explicit shardings."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray

from jaxkern._core.custom_call import Uncovered
from jaxkern._core.dtypes import HALF_FLOATS
from jaxkern._core.sharding import joint_spec, mesh_of, result_type, spec_of


def with_size(shape: Sequence[Any], axis: int, size: Any) -> tuple[Any, ...]:
    sizes = list(shape)
    sizes[axis] = size
    return tuple(sizes)


def broadcast_to(value: Array, result: ShapedArray) -> Array:
    """`value` with the shape and the explicit sharding of `result`."""
    if not any(spec_of(result)) and not any(spec_of(jax.typeof(value))):
        return jnp.broadcast_to(value, result.shape)
    # Broadcasting cannot change how an axis is sharded.
    kept = zip(value.shape, spec_of(result)[result.ndim - value.ndim :], strict=True)
    spec = jax.P(*(None if size == 1 else axes for size, axes in kept))
    sharding = result.sharding.update(mesh=mesh_of([result, jax.typeof(value)]))
    value = jax.reshard(value, sharding.update(spec=spec))
    return jnp.broadcast_to(value, result.shape, out_sharding=sharding)


def sum_to(value: Array, result: ShapedArray) -> Array:
    """The transpose of broadcasting from `result`'s shape. Floats sum in float32 or wider."""
    axes = tuple(axis for axis, size in enumerate(result.shape) if size != value.shape[axis])
    if axes:
        wide = np.float32 if value.dtype in HALF_FLOATS else value.dtype
        value = value.sum(axes, wide, keepdims=True).astype(value.dtype)
    return broadcast_to(value, result)


def spread_over_rows(value: Array, x: Array, axis: int) -> Array:
    """Broadcasts `value` to one element for each row of `x` along `axis`, sharded like the rows.

    A kernel then sees no operand that shards have in common, and JAX sums the gradient itself.
    """
    avals = [jax.typeof(x), jax.typeof(value)]
    shape, spec = with_size(x.shape, axis, 1), joint_spec(avals[:1], axis)
    return broadcast_to(value, result_type(avals, shape, value.dtype, spec))


def check_walk(avals: Sequence[ShapedArray], *, spare: int = 0) -> None:
    """Kernels merge neighbouring axes that broadcast alike, and have room for eight of those."""
    axes = zip(*(aval.shape for aval in avals), strict=True)
    patterns = [pattern for sizes in axes if not all(pattern := [size == 1 for size in sizes])]
    if len(list(groupby(patterns))) + spare > 8:
        raise Uncovered("for broadcasting that alternates between this many axes")
