"""Runs a kernel that XLA cannot partition on each shard of an Explicit mesh."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.interpreters import mlir

from jaxkern._core.core_axes import Core, Weights, without
from jaxkern._core.custom_call import Uncovered
from jaxkern._core.sharding import Spec, common_spec, mesh_of, spec_of


def _mesh(ctx: Any) -> Any:
    return mesh_of([*ctx.avals_in, *ctx.avals_out])


def tells_shardings(ctx: Any) -> bool:
    """Whether the types say how the operands are sharded, as only an Explicit mesh's do."""
    mesh = _mesh(ctx)
    return bool(mesh.explicit_axes) and all(mesh.shape[name] == 1 for name in mesh.auto_axes)


def explicit_mesh(ctx: Any) -> Any:
    if not tells_shardings(ctx):
        raise Uncovered("for this call on an Auto mesh; use an Explicit mesh or shard_map")
    return _mesh(ctx)


def may_be_sharded(ctx: Any, core: Core, weights: Weights) -> bool:
    """Whether an operand of a partitioned equation may be sharded along a core axis."""
    return any(
        aval.shape[axis] != 1 and (spec_of(aval)[axis] or not tells_shardings(ctx))
        for aval in without(ctx.avals_in, weights.operands)
        for axis in core.axes(aval.ndim)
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
    core: Core,
    weights: Weights,
) -> Any:
    """Shards every operand and result alike, except along its core, where it has a size of 1, and
    if it is among `weights`. There an operand is broadcast, and a result is a sum."""
    rows = [*without(ctx.avals_in, weights.operands), *without(ctx.avals_out, weights.sums)]
    joint = common_spec([core.others(spec_of(aval)) for aval in rows])

    def spec(aval: Any) -> Spec:
        whole = [None] * len(core.axes(aval.ndim))
        full = [*joint[: core.before], *whole, *joint[core.before :]]
        return [None if n == 1 else axes for n, axes in zip(aval.shape, full, strict=True)]

    def specs(avals: Sequence[Any], unsharded: Collection[int]) -> list[Spec]:
        return [[] if index in unsharded else spec(aval) for index, aval in enumerate(avals)]

    inputs, outputs = specs(ctx.avals_in, weights.operands), specs(ctx.avals_out, weights.sums)
    sums = [
        tuple(name for name in jax.tree.leaves(joint) if name not in jax.tree.leaves(output))
        for output in outputs
    ]
    # A weight's gradient is summed in the dtype that `f` gives it.
    broadcast = without(list(zip(sums, ctx.avals_out, strict=True)), weights.sums)
    if any(axes and aval.dtype != "float32" for axes, aval in broadcast):
        raise Uncovered("for a sum across shards that is not in float32")

    def summed(*shards: Array) -> list[Array]:
        parts = zip(f(*shards), sums, ctx.avals_out, strict=True)
        return [(lax.psum(y, axes) if axes else y).astype(aval.dtype) for y, axes, aval in parts]

    return lower_per_shard(ctx, summed, operands, inputs, outputs)
