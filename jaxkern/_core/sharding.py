"""The explicit shardings of operands, and the types of results."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.core import ShapedArray

OutSharding = jax.NamedSharding | jax.P | None
Spec = list[Any]  # for each axis, the explicit mesh axes that shard it, or None


def spec_of(aval: ShapedArray) -> Spec:
    spec = list(aval.sharding.spec.partitions)
    return spec + [None] * (aval.ndim - len(spec))


def spec_like(aval: ShapedArray, shape: Sequence[Any]) -> Spec:
    """`aval`'s, on those axes of another shape that split evenly too."""

    def splits(size: Any, axes: Any) -> bool:
        return size % math.prod(aval.sharding.mesh.shape[a] for a in jax.tree.leaves(axes)) == 0

    return [axes if splits(n, axes) else None for n, axes in zip(shape, spec_of(aval), strict=True)]


def joint_spec(avals: Sequence[ShapedArray], whole: int | None = None) -> Spec:
    """The sharding that arrays of one rank broadcast to, with the axis `whole` left unsharded."""
    specs = map(spec_of, avals)
    return common_spec(
        [[None if n == whole else axes for n, axes in enumerate(s, -len(s))] for s in specs]
    )


def common_spec(specs: Sequence[Spec]) -> Spec:
    common = []
    for entries in zip(*specs, strict=True):
        if len(named := set(entries) - {None}) > 1:
            raise ValueError(f"operands are sharded differently on one axis: {entries}")
        common.append(next(iter(named), None))
    return common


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


def with_result_type(f: Callable[..., Any], result: ShapedArray, *operands: Any) -> Any:
    """Calls `f`, whose own rules for explicit sharding might refuse these operands."""
    avals = result, *map(jax.typeof, jax.tree.leaves(operands))
    if not any(any(spec_of(aval)) for aval in avals):
        return f(*operands)
    with jax.sharding.use_abstract_mesh(result.sharding.mesh):
        axes = result.sharding.mesh.explicit_axes
        return jax.sharding.auto_axes(f, axes=axes, out_sharding=result.sharding.spec)(*operands)


def gathered(x: Array, axis: int) -> Array:
    """`x` with that axis whole on every device, on an Explicit or an Auto mesh."""
    aval = jax.typeof(x)
    sharding, spec = aval.sharding, spec_of(aval)
    if spec[axis]:
        spec[axis] = None
        x = jax.reshard(x, sharding.update(spec=sharding.spec.update(partitions=spec)))
    if any(sharding.mesh.shape[name] > 1 for name in sharding.mesh.auto_axes):
        spec = [jax.P.UNCONSTRAINED] * x.ndim
        spec[axis] = None
        x = jax.lax.with_sharding_constraint(x, sharding.update(spec=jax.P(*spec)))
    return x
