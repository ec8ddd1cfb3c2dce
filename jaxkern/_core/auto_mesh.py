"""Runs a kernel that has weights on an Auto mesh, where nothing tells how arrays are sharded.

XLA splits a custom call only along leading axes that all of its arrays have. So the rows are cut
into equal shards along a new first axis, and the weights are broadcast along it. Under data
parallelism each device then holds one shard, with one copy of the weights. A sum over the rows
comes out once for each shard, and adding those up is the all-reduce.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxkern._core.core_axes import Core, Weights, without
from jaxkern._core.custom_call import Uncovered
from jaxkern._core.explicit_mesh import tells_shardings
from jaxkern._core.partitioning import count_partitions
from jaxkern._core.primitive import Context, lower_function
from jaxkern._core.sharding import spec_of

# If the rows turn out not to be sharded, one device holds every copy of the weights.
MAX_COPIED_BYTES = 1 << 30


def is_auto(ctx: Any) -> bool:
    """Whether XLA alone decides how this equation's arrays are sharded."""
    avals = [*ctx.avals_in, *ctx.avals_out]
    return not tells_shardings(ctx) and not any(any(spec_of(aval)) for aval in avals)


def lower_with_shard_axis(
    ctx: Context,
    call: Callable[..., Sequence[Array]],
    operands: Sequence[Any],
    core: Core,
    weights: Weights,
    may_choose: bool,
    splits_channels: bool = False,
) -> Any:
    """Maps `call` over the shards.

    Args:
        may_choose: Allows it to refuse where the formula is safer.
        splits_channels: Whether `call` gives XLA that other way to split the work.
    """
    inputs: Any = ctx.avals_in
    outputs: Any = ctx.avals_out
    if not all(isinstance(size, int) for aval in (*inputs, *outputs) for size in aval.shape):
        raise Uncovered("for symbolic shapes on an Auto mesh; use an Explicit mesh or shard_map")
    rows = [*without(inputs, weights.operands), *without(outputs, weights.sums)]
    axis, shards = _find_shards(rows, core, count_partitions(ctx))
    common = [*(inputs[n] for n in weights.operands), *(outputs[n] for n in weights.sums)]
    copied = shards * sum(aval.size * aval.dtype.itemsize for aval in common)
    # Rows that cannot be split are a sign that the mesh is there for another axis.
    if may_choose and ((shards == 1 and not splits_channels) or copied > MAX_COPIED_BYTES):
        raise Uncovered("that is sure not to gather an operand")

    def cut(index: int, array: Array) -> Array:
        if index in weights.operands:
            return array
        if shards == 1:
            return array[None]
        return array.reshape(
            *array.shape[:axis], shards, array.shape[axis] // shards, *array.shape[axis + 1 :]
        )

    def join(index: int, result: Array, aval: Any) -> Array:
        if index in weights.sums:
            return result.sum(0).astype(aval.dtype)
        return jnp.moveaxis(result, 0, axis).reshape(aval.shape)

    def mapped(*arrays: Array) -> list[Array]:
        axes = tuple(None if n in weights.operands else axis for n in range(len(arrays)))
        results = jax.vmap(call, axes)(*map(cut, range(len(arrays)), arrays))
        return list(map(join, range(len(results)), results, outputs))

    return lower_function(ctx, mapped, operands)


def _find_shards(rows: Sequence[Any], core: Core, devices: int) -> tuple[int, int]:
    """The first leading axis that splits at all, which is taken for the batch, and its shards."""
    counts = (math.gcd(devices, *(aval.shape[n] for aval in rows)) for n in range(core.before))
    return next(((axis, count) for axis, count in enumerate(counts) if count > 1), (0, 1))
