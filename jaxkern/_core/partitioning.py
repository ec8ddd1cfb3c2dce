"""Shows a custom call to XLA's partitioner in a form that it can split.

There are two: `LastAxisWhole` for a call with no weights, and the shard axis of `auto_mesh`.
The second can split the channels too.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo
from jax.interpreters import mlir


def count_partitions(ctx: mlir.LoweringRuleContext) -> int:
    """The devices that XLA may split this equation over."""
    context: Any = ctx.module_context.axis_context
    if hasattr(context, "manual_axes"):
        sizes = context.mesh.shape
        return math.prod(sizes[name] for name in sizes if name not in context.manual_axes)
    return context.num_devices


def is_partitioned(ctx: mlir.LoweringRuleContext) -> bool:
    """If not, the equation sees one device's share."""
    return count_partitions(ctx) > 1


def unsharded_along(value: Any, axes: Collection[int]) -> ir.Value:
    """A sharding constraint that needs no mesh, since types have none if `in_shardings` brings it.

    Shardy puts the program's mesh in place of the empty one, and may split the axes marked "?".
    """
    if not jax.config.values.get("jax_use_shardy_partitioner", True):
        return value
    marks = ", ".join("{}" if axis in axes else "{?}" for axis in range(value.type.rank))
    return sdy.sharding_constraint(value, ir.Attribute.parse(f"#sdy.sharding<mesh<[]>, [{marks}]>"))


class LastAxisWhole:
    """XLA splits only leading axes, and never the last. So it is shown the whole axis last, or a
    new one of size 1, with the layout that leaves the bytes in place. On a GPU that is free."""

    def __init__(self, rank: int, axis: int | None) -> None:
        self.is_new = axis is None
        whole = rank if axis is None else rank + axis
        self.order = [*(i for i in range(rank) if i != whole), whole]
        self.inverse = np.argsort(self.order).tolist()
        self.layout = self.inverse[::-1]

    def type(self, aval: ShapedArray) -> ShapedArray:
        return ShapedArray(tuple((*aval.shape, 1)[i] for i in self.order), aval.dtype)

    def enter(self, value: Any) -> ir.Value:
        if self.is_new:
            return reshape(value, [*value.type.shape, 1])
        return stablehlo.transpose(value, self.order)

    def leave(self, value: Any) -> ir.Value:
        if self.is_new:
            return reshape(value, value.type.shape[:-1])
        return stablehlo.transpose(value, self.inverse)


def channel_shards_layout(aval: ShapedArray) -> list[int]:
    """From minor to major, for `[shards, channel shards, ..., channels]`. It leaves the bytes where
    they are in `[shards, ..., all channels]`."""
    return [aval.ndim - 1, 1, *range(aval.ndim - 2, 1, -1), 0]


def reshape(value: Any, shape: Sequence[int]) -> ir.Value:
    return stablehlo.reshape(ir.RankedTensorType.get(shape, value.type.element_type), value)


def partitioning_attributes(
    inputs: Sequence[ShapedArray], outputs: Sequence[ShapedArray], count: int
) -> dict[str, ir.Attribute]:
    """Lets the partitioner split all arrays alike along their first `count` axes, and no others."""
    if not (leading := inputs[0].shape[:count]):
        return {}
    # Whole axes share a factor if they have the same place and size.
    rest = sorted({pair for aval in (*inputs, *outputs) for pair in enumerate(aval.shape[count:])})
    # Shardy's factors are named i to z, then z_1, z_2, ...
    factors = [chr(ord("i") + n) if n < 18 else f"z_{n - 17}" for n in range(count + len(rest))]
    shared, whole = factors[:count], dict(zip(rest, factors[count:], strict=True))

    def describe(avals: Sequence[ShapedArray]) -> str:
        axes = ([*shared, *(whole[pair] for pair in enumerate(a.shape[count:]))] for a in avals)
        return ", ".join(f"[{', '.join(names)}]" for names in axes)

    pairs = zip(factors, (*leading, *(size for _, size in rest)), strict=True)
    sizes = ", ".join(f"{factor}={size}" for factor, size in pairs)
    replicated = f" need_replication={{{', '.join(whole.values())}}}" * bool(whole)
    rule = f"({describe(inputs)})->({describe(outputs)}) {{{sizes}}}{replicated}, custom"
    return {
        "mhlo.frontend_attributes": ir.DictAttr.get(
            {"num_batch_dims": ir.StringAttr.get(str(count))}
        ),
        "sdy.sharding_rule": ir.Attribute.parse(f"#sdy.op_sharding_rule<{rule}>"),
    }
