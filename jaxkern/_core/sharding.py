"""Shapes, dtypes and explicit shardings of operands and results."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.typing import DTypeLike

from jaxkern._core.custom_call import Uncovered

HALF_FLOATS = (np.dtype(jnp.bfloat16), np.dtype(jnp.float16))
KERNEL_FLOATS = (np.dtype(jnp.float32), *HALF_FLOATS)

_MOVABLE = {
    *("bool", "bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *(f"float8_{kind}" for kind in ("e3m4", "e4m3", "e4m3fn", "e4m3fnuz", "e4m3b11fnuz")),
    *(f"float8_{kind}" for kind in ("e5m2", "e5m2fnuz", "e5m3fnu", "e8m0fnu")),
}

Spec = list[Any]  # for each axis, the explicit mesh axes that shard it, or None


def arithmetic_dtype(dtype: DTypeLike) -> np.dtype:
    """What floats of this type are computed and summed in."""
    return np.dtype(np.float64 if np.dtype(dtype) == np.float64 else np.float32)


def unless_kernel_float(dtype: DTypeLike) -> str | None:
    """The dtype's name if kernels cannot compute in it, for `uncovered=`."""
    return None if dtype in KERNEL_FLOATS else str(dtype)


def unless_movable(dtype: Any) -> str | None:
    """The dtype's name if kernels cannot even move it: PRNG keys, types that XLA packs, and any
    that are newer than the library."""
    name = str(dtype)
    return None if name in _MOVABLE else name


def weak_like(result: Array, *operands: Any) -> Array:
    """`result`, weakly typed if all of `operands` are, as with `jnp`'s functions."""
    if not all(jax.typeof(operand).weak_type for operand in operands):
        return result
    return lax.convert_element_type_p.bind(
        result, new_dtype=result.dtype, weak_type=True, sharding=None
    )


def with_size(shape: Sequence[Any], axis: int, size: Any) -> tuple[Any, ...]:
    sizes = list(shape)
    sizes[axis] = size
    return tuple(sizes)


def spec_of(aval: ShapedArray) -> Spec:
    spec = list(aval.sharding.spec.partitions)
    return spec + [None] * (aval.ndim - len(spec))


def joint_spec(avals: Sequence[ShapedArray], whole: int | None = None) -> Spec:
    """The sharding that arrays of one rank broadcast to, with the axis `whole` left unsharded."""
    spec = []
    for axis, entries in enumerate(zip(*map(spec_of, avals), strict=True), -avals[0].ndim):
        named = set() if axis == whole else set(entries) - {None}
        if len(named) > 1:
            raise ValueError(f"operands are sharded differently on axis {axis}: {entries}")
        spec.append(next(iter(named), None))
    return spec


def mesh_of(avals: Sequence[ShapedArray]) -> Any:
    meshes = [aval.sharding.mesh for aval in avals]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def result_type(
    operands: Sequence[ShapedArray],
    shape: Sequence[int],
    dtype: Any,
    spec: Spec,
    *,
    weak_type: bool = False,
) -> ShapedArray:
    """An array on the operands' mesh that varies as they do inside `shard_map`."""
    sharding = jax.NamedSharding(mesh_of(operands), jax.P(*spec))
    return operands[0].update(
        shape=tuple(shape), dtype=dtype, weak_type=weak_type, sharding=sharding
    )


def with_result_type(f: Callable[..., Array], result: ShapedArray, *operands: Any) -> Array:
    """Calls `f`, whose own rules for explicit sharding might refuse these operands."""
    avals = result, *map(jax.typeof, jax.tree.leaves(operands))
    if not any(any(spec_of(aval)) for aval in avals):
        return f(*operands)
    with jax.sharding.use_abstract_mesh(result.sharding.mesh):
        axes = result.sharding.mesh.explicit_axes
        return jax.sharding.auto_axes(f, axes=axes, out_sharding=result.sharding.spec)(*operands)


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
