"""Runs a kernel that XLA cannot partition on each shard of an Explicit mesh."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.interpreters import mlir

from jaxkern._core.custom_call import Uncovered
from jaxkern._core.types import Spec, joint_spec, mesh_of, spec_of


def _mesh(ctx: Any) -> Any:
    return mesh_of([*ctx.avals_in, *ctx.avals_out])


def _tells_shardings(mesh: Any) -> bool:
    return bool(mesh.explicit_axes) and all(mesh.shape[name] == 1 for name in mesh.auto_axes)


def explicit_mesh(ctx: Any) -> Any:
    """The equation's mesh. Only an Explicit one tells how the operands are sharded."""
    if not _tells_shardings(mesh := _mesh(ctx)):
        raise Uncovered("for this call on an Auto mesh; use an Explicit mesh or shard_map")
    return mesh


def may_be_sharded(ctx: Any, axis: int | None) -> bool:
    """Whether an operand of a partitioned equation may be sharded along that axis."""
    return axis is not None and any(
        aval.shape[axis] != 1 and (spec_of(aval)[axis] or not _tells_shardings(_mesh(ctx)))
        for aval in ctx.avals_in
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
    ctx: Any, f: Callable[..., Sequence[Array]], operands: Sequence[Any], whole: int | None
) -> Any:
    """Shards every operand and result alike, except along `whole` and where it has a size of 1.
    There an operand is broadcast, and a result is a sum."""
    joint = joint_spec([*ctx.avals_in, *ctx.avals_out], whole)
    inputs, outputs = (
        [[None if n == 1 else axes for n, axes in zip(a.shape, joint, strict=True)] for a in avals]
        for avals in (ctx.avals_in, ctx.avals_out)
    )
    sums = [
        tuple(jax.tree.leaves([axes for axes, own in zip(joint, spec, strict=True) if not own]))
        for spec in outputs
    ]
    if any(axes and a.dtype != "float32" for axes, a in zip(sums, ctx.avals_out, strict=True)):
        raise Uncovered("for a sum across shards that is not in float32")

    def summed(*shards: Array) -> list[Array]:
        return [lax.psum(y, axes) if axes else y for y, axes in zip(f(*shards), sums, strict=True)]

    return lower_per_shard(ctx, summed, operands, inputs, outputs)
