"""Runs a kernel that XLA cannot partition on each shard of an Explicit mesh."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array, lax
from jax.interpreters import mlir

from jaxkern._core.custom_call import Uncovered
from jaxkern._core.sharding import Spec, joint_spec, mesh_of, spec_of


class Weights(NamedTuple):
    """The arrays of a call that belong to all rows at once. They may have any rank.

    Attributes:
        operands: Those that every row reads, and that the kernel needs whole.
        sums: The results that add up all rows, such as those operands' cotangents.
    """

    operands: Collection[int] = ()
    sums: Collection[int] = ()


def _rows(avals: Sequence[Any], weights: Collection[int]) -> list[Any]:
    return [aval for index, aval in enumerate(avals) if index not in weights]


def _mesh(ctx: Any) -> Any:
    return mesh_of([*ctx.avals_in, *ctx.avals_out])


def _tells_shardings(mesh: Any) -> bool:
    return bool(mesh.explicit_axes) and all(mesh.shape[name] == 1 for name in mesh.auto_axes)


def explicit_mesh(ctx: Any) -> Any:
    """The equation's mesh. Only an Explicit one tells how the operands are sharded."""
    if not _tells_shardings(mesh := _mesh(ctx)):
        raise Uncovered("for this call on an Auto mesh; use an Explicit mesh or shard_map")
    return mesh


def may_be_sharded(ctx: Any, axis: int | None, weights: Weights) -> bool:
    """Whether an operand of a partitioned equation may be sharded along that axis."""
    return axis is not None and any(
        aval.shape[axis] != 1 and (spec_of(aval)[axis] or not _tells_shardings(_mesh(ctx)))
        for aval in _rows(ctx.avals_in, weights.operands)
    )


def lower_per_shard(
    ctx: mlir.LoweringRuleContext,
    f: Callable[..., Sequence[Array]],
    operands: Sequence[Any],
    in_specs: Sequence[Spec],
    out_specs: Sequence[Spec],
) -> Any:
    """Lowers `shard_map(f)`, resharding the operands and results to fit."""
    mesh = explicit_mesh(ctx)
    inputs, outputs = ([jax.P(*spec) for spec in specs] for specs in (in_specs, out_specs))

    def per_shard(*arrays: Array) -> list[Array]:
        with jax.sharding.use_abstract_mesh(mesh):
            mapped = jax.shard_map(
                lambda *shards: list(f(*shards)),
                in_specs=tuple(inputs),
                out_specs=outputs,
                axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
                check_vma=False,
            )
            results = mapped(*jax.reshard(list(arrays), inputs))
            return jax.reshard(results, [aval.sharding.spec for aval in ctx.avals_out])

    return mlir.lower_fun(per_shard, multiple_results=True)(ctx, *operands)


def lower_broadcasting(
    ctx: Any,
    f: Callable[..., Sequence[Array]],
    operands: Sequence[Any],
    whole: int | None,
    weights: Weights,
) -> Any:
    """Shards every operand and result alike, except along `whole`, where it has a size of 1, and if
    it is among `weights`. There an operand is broadcast, and a result is a sum."""
    rows = [*_rows(ctx.avals_in, weights.operands), *_rows(ctx.avals_out, weights.sums)]
    joint = joint_spec(rows, whole)

    def specs(avals: Sequence[Any], unsharded: Collection[int]) -> list[Spec]:
        return [
            []
            if index in unsharded
            else [None if n == 1 else axes for n, axes in zip(aval.shape, joint, strict=True)]
            for index, aval in enumerate(avals)
        ]

    inputs, outputs = specs(ctx.avals_in, weights.operands), specs(ctx.avals_out, weights.sums)
    sums = [
        tuple(name for name in jax.tree.leaves(joint) if name not in jax.tree.leaves(spec))
        for spec in outputs
    ]
    if any(axes and a.dtype != "float32" for axes, a in zip(sums, ctx.avals_out, strict=True)):
        raise Uncovered("for a sum across shards that is not in float32")

    def summed(*shards: Array) -> list[Array]:
        return [lax.psum(y, axes) if axes else y for y, axes in zip(f(*shards), sums, strict=True)]

    return lower_per_shard(ctx, summed, operands, inputs, outputs)
