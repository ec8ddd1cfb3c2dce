"""Runs a kernel that XLA cannot partition on each shard of an Explicit mesh."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.interpreters import mlir

from jaxkern._core.custom_call import CustomCall, Uncovered
from jaxkern._core.types import Spec, joint_spec, mesh_of


def lower_per_shard(
    ctx: mlir.LoweringRuleContext,
    call: CustomCall,
    bind: Callable[..., Sequence[Array]],
    operands: Sequence[Any],
) -> Any:
    """Lowers `shard_map(bind)`. Only an Explicit mesh tells how the operands are sharded."""
    avals: Sequence[Any] = [*ctx.avals_in, *ctx.avals_out]
    mesh = mesh_of(avals)
    if mesh.empty or any(mesh.shape[name] > 1 for name in mesh.auto_axes):
        raise Uncovered("for this call on an Auto mesh; use an Explicit mesh or shard_map")

    specs = _broadcast_specs(ctx, call)
    inputs, outputs = ([jax.P(*spec) for spec in part] for part in specs)

    def per_shard(*arrays: Array) -> list[Array]:
        with jax.sharding.use_abstract_mesh(mesh):
            mapped = jax.shard_map(
                lambda *shards: list(bind(*shards)),
                in_specs=tuple(inputs),
                out_specs=outputs,
                axis_names=set(mesh.explicit_axes),
                check_vma=False,
            )
            results = mapped(*jax.reshard(list(arrays), inputs))
            return jax.reshard(results, [aval.sharding.spec for aval in ctx.avals_out])

    return mlir.lower_fun(per_shard, multiple_results=True)(ctx, *operands)


def _broadcast_specs(ctx: Any, call: CustomCall) -> tuple[list[Spec], list[Spec]]:
    """Every array is sharded alike, except along `call.axis` and where it broadcasts."""
    joint = joint_spec([*ctx.avals_in, *ctx.avals_out], call.axis)
    inputs, outputs = (
        [[None if n == 1 else axes for n, axes in zip(a.shape, joint, strict=True)] for a in avals]
        for avals in (ctx.avals_in, ctx.avals_out)
    )
    if any(spec != joint for spec in outputs):
        raise Uncovered("for a sum across shards")
    return inputs, outputs
