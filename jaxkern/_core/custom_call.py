"""Emits a kernel as a custom call that XLA's partitioner can split."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jaxkern._core.library import target_name
from jaxkern._core.origins import before_repeating, before_reshapes, is_donated
from jaxkern._core.overlap import apart, apart_from


class Uncovered(Exception):
    """Raised at lowering by a call that has no kernel. It completes "there is no kernel ..."."""


@dataclass(frozen=True)
class CustomCall:
    """How one equation runs as a kernel.

    Attributes:
        attributes: What the binding reads. Python integers arrive as int64.
        axis: The one axis that the kernel needs whole, counted from the end, or None.
        gathers: Whether the kernel is worth gathering that axis for, if it is sharded.
        workspaces: Scratch buffers, passed after the results.
        may_reuse: Operands whose buffer the first result takes if the caller donated it. The kernel
            must read each of their elements only to write the same element of the result.
        should_reuse: An operand whose buffer it takes unless the caller is known to keep it. The
            binding must accept both in any shape.
        may_repeat: Operands that the binding also takes with a size of 1 on their leading axes,
            if it is the same axes for all.
    """

    attributes: Mapping[str, Any] = field(default_factory=dict)
    axis: int | None = None
    workspaces: Sequence[ShapedArray] = ()
    may_reuse: Sequence[int] = ()
    should_reuse: int | None = None
    may_repeat: Sequence[int] = ()
    gathers: bool = False

    def is_splittable(self, ctx: mlir.LoweringRuleContext) -> bool:
        """XLA cuts all arrays of a call alike, so they must agree on every axis but `axis`."""
        avals: Sequence[Any] = [*ctx.avals_in, *ctx.avals_out, *self.workspaces]
        others = {
            (aval.ndim, *(n for i, n in enumerate(aval.shape, -aval.ndim) if i != self.axis))
            for aval in avals
        }
        return len(others) == 1 and (self.axis is None or avals[0].ndim > 0)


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
    operands = list(operands)
    inputs: list[Any] = list(ctx.avals_in)
    outputs = [*ctx.avals_out, *call.workspaces]
    attributes = {k: np.int64(v) if type(v) is int else v for k, v in call.attributes.items()}
    options: dict[str, Any] = {}

    # A sharding rule cannot hold symbolic sizes. Without one, XLA replicates the call.
    static = all(isinstance(size, int) for aval in (*inputs, *outputs) for size in aval.shape)
    view = _LastAxisWhole(inputs[0].ndim, call.axis) if static and is_partitioned(ctx) else None

    reused = [index for index in call.may_reuse if is_donated(operands[index])]
    if (index := call.should_reuse) is not None:
        buffer = before_reshapes(operands[index])
        if is_donated(buffer) is not False:
            reused.append(index)
            if static and not view:  # XLA would copy the buffer at a reshape on either side
                operands[index] = buffer
                inputs[index] = outputs[0] = ShapedArray(buffer.type.shape, inputs[index].dtype)

    sources = [before_repeating(operands[index]) for index in call.may_repeat]
    if not view and all(sources) and len({source[1] for source in sources if source}) == 1:
        for index, (source, shape) in zip(call.may_repeat, filter(None, sources), strict=True):
            operands[index] = _reshape(source, shape)
            inputs[index] = ShapedArray(shape, inputs[index].dtype)

    if view:
        operands = [view.enter(value) for value in operands]
        inputs, outputs = ([view.type(aval) for aval in avals] for avals in (inputs, outputs))
        options["operand_layouts"] = [view.layout] * len(inputs)
        options["result_layouts"] = [view.layout] * len(outputs)
        options["extra_attributes"] = _partitioning(inputs, outputs)
        attributes["axis_shown_last"] = np.int64(call.axis or -1)

    if reused:
        options["operand_output_aliases"] = {reused[0]: 0}
        operands = apart_from(operands, reused[0], call.may_reuse)

    lowering = jax.ffi.ffi_lowering(target_name(kernel), **options)
    results: Any = lowering(
        ctx.replace(avals_in=inputs, avals_out=outputs), *operands, **attributes
    )
    results = [apart(value) for value in list(results)[: len(ctx.avals_out)]]
    if view:
        return [view.leave(value) for value in results]
    if outputs[0].shape != ctx.avals_out[0].shape:
        results[0] = _reshape(results[0], ctx.avals_out[0].shape)
    return results


def call_target(
    kernel: str, types: Sequence[Any], *operands: Array, **attributes: Any
) -> list[Array]:
    """The same call from traced code, for an op that rearranges its operands in JAX first."""
    results = jax.ffi.ffi_call(target_name(kernel), types)(*operands, **attributes)
    return [lax.optimization_barrier(result) for result in results]  # as `apart` does


class _LastAxisWhole:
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
            return _reshape(value, [*value.type.shape, 1])
        return stablehlo.transpose(value, self.order)

    def leave(self, value: Any) -> ir.Value:
        if self.is_new:
            return _reshape(value, value.type.shape[:-1])
        return stablehlo.transpose(value, self.inverse)


def _reshape(value: Any, shape: Sequence[int]) -> ir.Value:
    return stablehlo.reshape(ir.RankedTensorType.get(shape, value.type.element_type), value)


def _partitioning(
    inputs: Sequence[ShapedArray], outputs: Sequence[ShapedArray]
) -> dict[str, ir.Attribute]:
    """Lets the partitioner split all arrays alike along every axis but the last."""
    leading = inputs[0].shape[:-1]
    if not leading:
        return {}
    lasts = sorted({aval.shape[-1] for aval in (*inputs, *outputs)})
    # Shardy's factors are named i to z, then z_1, z_2, ...
    factors = [
        chr(ord("i") + n) if n < 18 else f"z_{n - 17}" for n in range(len(leading) + len(lasts))
    ]
    shared, whole = factors[: len(leading)], factors[len(leading) :]

    def describe(avals: Sequence[ShapedArray]) -> str:
        axes = ([*shared, whole[lasts.index(aval.shape[-1])]] for aval in avals)
        return ", ".join(f"[{', '.join(names)}]" for names in axes)

    sizes = ", ".join(f"{f}={size}" for f, size in zip(factors, (*leading, *lasts), strict=True))
    rule = (
        f"({describe(inputs)})->({describe(outputs)}) {{{sizes}}} "
        f"need_replication={{{', '.join(whole)}}}, custom"
    )
    return {
        "mhlo.frontend_attributes": ir.DictAttr.get(
            {"num_batch_dims": ir.StringAttr.get(str(len(leading)))}
        ),
        "sdy.sharding_rule": ir.Attribute.parse(f"#sdy.op_sharding_rule<{rule}>"),
    }
