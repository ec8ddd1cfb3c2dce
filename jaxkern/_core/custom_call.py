"""Emits a kernel as a custom call that XLA's partitioner can split."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jaxkern._core.library import target_name


@dataclass(frozen=True)
class CustomCall:
    """How one equation runs as a kernel.

    Attributes:
        attributes: What the binding reads. Python integers arrive as int64.
        axis: The one axis that the kernel needs whole, counted from the end, or None. Operands,
            results and workspaces have equal sizes on all other axes, which XLA may then shard.
        workspaces: Scratch buffers, passed after the results.
    """

    attributes: Mapping[str, Any] = field(default_factory=dict)
    axis: int | None = None
    workspaces: Sequence[ShapedArray] = ()


def is_partitioned(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether XLA will split this equation over devices, rather than see one device's share."""
    context: Any = ctx.module_context.axis_context
    if hasattr(context, "manual_axes"):
        return any(
            n > 1 for name, n in context.mesh.shape.items() if name not in context.manual_axes
        )
    return context.num_devices > 1


def emit(
    ctx: mlir.LoweringRuleContext, kernel: str, call: CustomCall, operands: Sequence[ir.Value]
) -> Sequence[ir.Value]:
    inputs: Sequence[Any] = ctx.avals_in
    outputs = [*ctx.avals_out, *call.workspaces]
    attributes = {k: np.int64(v) if type(v) is int else v for k, v in call.attributes.items()}
    options: dict[str, Any] = {}

    # A sharding rule cannot hold symbolic sizes. Without one, XLA replicates the call.
    static = all(isinstance(size, int) for aval in (*inputs, *outputs) for size in aval.shape)
    split = static and is_partitioned(ctx)

    # XLA splits only leading axes. So show it the whole axis last, with the layout that makes both
    # transposes free on a GPU.
    rotate = split and call.axis not in (None, -1)
    if rotate:
        assert call.axis is not None
        rank = inputs[0].ndim
        order = [i for i in range(rank) if i != rank + call.axis] + [rank + call.axis]
        inverse = np.argsort(order).tolist()
        operands = [stablehlo.transpose(value, order) for value in operands]
        inputs, outputs = (
            [ShapedArray(tuple(aval.shape[i] for i in order), aval.dtype) for aval in avals]
            for avals in (inputs, outputs)
        )
        options["operand_layouts"] = [inverse[::-1]] * len(inputs)
        options["result_layouts"] = [inverse[::-1]] * len(outputs)
        attributes["axis_shown_last"] = np.int64(call.axis)
    if split:
        options["extra_attributes"] = _partitioning(inputs, outputs, call.axis is not None)

    lowering = jax.ffi.ffi_lowering(target_name(kernel), **options)
    results: Any = lowering(
        ctx.replace(avals_in=inputs, avals_out=outputs), *operands, **attributes
    )
    results = list(results)[: len(ctx.avals_out)]
    return [stablehlo.transpose(value, inverse) for value in results] if rotate else results


def _partitioning(
    inputs: Sequence[ShapedArray], outputs: Sequence[ShapedArray], last_is_whole: bool
) -> dict[str, ir.Attribute]:
    """Lets the partitioner split all arrays alike along every axis, or along all but the last."""
    leading = inputs[0].shape[: -1 if last_is_whole else None]
    if not leading:
        return {}
    lasts = sorted({size for aval in (*inputs, *outputs) for size in aval.shape[len(leading) :]})
    # Shardy's factors are named i to z, then z_1, z_2, ...
    factors = [
        chr(ord("i") + n) if n < 18 else f"z_{n - 17}" for n in range(len(leading) + len(lasts))
    ]
    shared, whole = factors[: len(leading)], factors[len(leading) :]

    def describe(avals: Sequence[ShapedArray]) -> str:
        own = ([whole[lasts.index(size)] for size in aval.shape[len(leading) :]] for aval in avals)
        return ", ".join(f"[{', '.join(shared + last)}]" for last in own)

    sizes = ", ".join(f"{f}={size}" for f, size in zip(factors, (*leading, *lasts), strict=True))
    replicated = f" need_replication={{{', '.join(whole)}}}" if whole else ""
    rule = f"({describe(inputs)})->({describe(outputs)}) {{{sizes}}}{replicated}, custom"
    return {
        "mhlo.frontend_attributes": ir.DictAttr.get(
            {"num_batch_dims": ir.StringAttr.get(str(len(leading)))}
        ),
        "sdy.sharding_rule": ir.Attribute.parse(f"#sdy.op_sharding_rule<{rule}>"),
    }
