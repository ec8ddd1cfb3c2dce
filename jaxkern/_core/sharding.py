"""The explicit shardings of operands, and the types of results."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.core import ShapedArray

Spec = list[Any]  # for each axis, the explicit mesh axes that shard it, or None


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
