"""Emits a kernel as a custom call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import batching, mlir

from jaxkern._core import routes
from jaxkern._core.core_axes import Core
from jaxkern._core.origins import before_repeating, before_reshapes, is_donated
from jaxkern._core.overlap import apart, apart_from
from jaxkern._core.partitioning import (
    LastAxisWhole,
    channel_shards_layout,
    is_partitioned,
    partitioning_attributes,
    reshape,
)
from jaxkern._core.parts import PartOf, before_slicing
from jaxkern._core.sharding import result_type


class Uncovered(Exception):
    """Raised at lowering by a call that has no kernel. It completes "there is no kernel ..."."""


@dataclass(frozen=True)
class CustomCall:
    """How one equation runs as a kernel.

    Attributes:
        attributes: What the binding reads. Python integers arrive as int64, floats as float32,
            and tuples as arrays of those. It gets a `PartOf` only if that operand is a slice.
        axis: The last axis that the kernel needs whole, counted from the end, or None.
        span: How many adjacent axes of the first operand it needs whole.
        gathers: Whether the kernel is worth gathering those axes for, if they are sharded.
        workspaces: Scratch buffers, passed after the results.
        may_reuse: Operands whose buffer the first result takes if the caller donated it. The kernel
            must read each of their elements only to write the same element of the result.
        should_reuse: An operand whose buffer it takes unless the caller is known to keep it. The
            binding must accept both in any shape.
        updates: Pairs of an operand and a result that always share a buffer.
        may_repeat: Operands that the binding also takes with a size of 1 on their leading axes,
            if it is the same axes for all.
        has_shard_axis: Whether every array has one more axis in front, which XLA may split. The
            binding runs once for each index along it.
        has_channel_shards: Whether a second axis that XLA may split follows that one. In memory it
            comes just before the last axis, and the binding sees the two as one.
    """

    attributes: Mapping[str, Any] = field(default_factory=dict)
    axis: int | None = None
    workspaces: Sequence[ShapedArray] = ()
    may_reuse: Sequence[int] = ()
    should_reuse: int | None = None
    updates: Sequence[tuple[int, int]] = ()
    may_repeat: Sequence[int] = ()
    gathers: bool = False
    span: int = 1
    has_shard_axis: bool = False
    has_channel_shards: bool = False

    def core(self, first: ShapedArray) -> Core:
        return Core.of(first.ndim, self.axis, self.span)

    def is_splittable(self, ctx: mlir.LoweringRuleContext) -> bool:
        """XLA cuts all arrays of a call alike, so they must agree on every axis but `axis`."""
        avals: Sequence[Any] = [*ctx.avals_in, *ctx.avals_out, *self.workspaces]
        others = {
            (aval.ndim, *(n for i, n in enumerate(aval.shape, -aval.ndim) if i != self.axis))
            for aval in avals
        }
        return len(others) == 1 and self.span <= 1 and (self.axis is None or avals[0].ndim > 0)


def emit(
    ctx: mlir.LoweringRuleContext, target: str, call: CustomCall, operands: Sequence[ir.Value]
) -> Sequence[ir.Value]:
    routes.note_kernel(target)
    operands = list(operands)
    inputs: list[Any] = list(ctx.avals_in)
    outputs = [*ctx.avals_out, *call.workspaces]
    parts = {name: each for name, each in call.attributes.items() if type(each) is PartOf}
    attributes = _typed({name: call.attributes[name] for name in call.attributes.keys() - parts})
    options: dict[str, Any] = {}

    # A sharding rule cannot hold symbolic sizes. Without one, XLA replicates the call.
    static = all(isinstance(size, int) for aval in (*inputs, *outputs) for size in aval.shape)
    needs_view = static and is_partitioned(ctx) and not call.has_shard_axis
    view = LastAxisWhole(inputs[0].ndim, call.axis) if needs_view else None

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
            operands[index] = reshape(source, shape)
            inputs[index] = ShapedArray(shape, inputs[index].dtype)

    for name, (index,) in parts.items() if static and not is_partitioned(ctx) else ():
        if found := before_slicing(operands[index], inputs[index].dtype.itemsize):
            operands[index], attributes[name] = found[0], np.array(found[1], np.int64)
            inputs[index] = ShapedArray(found[0].type.shape, inputs[index].dtype)

    if view:
        operands = [view.enter(value) for value in operands]
        inputs, outputs = ([view.type(aval) for aval in avals] for avals in (inputs, outputs))
        options["operand_layouts"] = [view.layout] * len(inputs)
        options["result_layouts"] = [view.layout] * len(outputs)
        options["extra_attributes"] = partitioning_attributes(inputs, outputs, inputs[0].ndim - 1)
        attributes["axis_shown_last"] = np.int64(call.axis or -1)
    if call.has_shard_axis:
        count = 1 + call.has_channel_shards
        options["extra_attributes"] = partitioning_attributes(inputs, outputs, count)
        attributes["has_shard_axis"] = True
    if call.has_channel_shards:
        options["operand_layouts"] = list(map(channel_shards_layout, inputs))
        options["result_layouts"] = list(map(channel_shards_layout, outputs))
        attributes["has_channel_shards"] = True

    if reused:
        options["operand_output_aliases"] = {reused[0]: 0}
        operands = apart_from(operands, reused[0], call.may_reuse)
    elif call.updates:
        options["operand_output_aliases"] = dict(call.updates)

    lowering = jax.ffi.ffi_lowering(target, **options)
    results: Any = lowering(
        ctx.replace(avals_in=inputs, avals_out=outputs), *operands, **attributes
    )
    results = [apart(value) for value in list(results)[: len(ctx.avals_out)]]
    if view:
        return [view.leave(value) for value in results]
    if outputs[0].shape != ctx.avals_out[0].shape:
        results[0] = reshape(results[0], ctx.avals_out[0].shape)
    return results


def call_target(
    target: str,
    types: Sequence[Any],
    /,
    *operands: Array,
    updates: Any = (),
    channel_shards: int = 1,
    **attributes: Any,
) -> list[Array]:
    """`emit` for an op that rearranges its operands in JAX first. Only a lowering may call it.

    `updates` are a `CustomCall`'s, in a tuple.

    Under `vmap`, the mapped axis becomes the call's shard axis. Only then may there be several
    `channel_shards`: the equal parts of every array's last axis, which XLA may split too.
    """

    def bind(operands: Sequence[Array], types: Sequence[Any]) -> list[Array]:
        return call_p.bind(
            *operands,
            target=target,
            types=tuple(jax.ShapeDtypeStruct(each.shape, each.dtype) for each in types),
            attributes=tuple(attributes.items()),
            updates=updates,
            has_shard_axis=False,
            has_channel_shards=channel_shards > 1,
        )

    def cut(array: Array) -> Array:
        *others, channels = array.shape
        return jnp.moveaxis(
            array.reshape(*others, channel_shards, channels // channel_shards), -2, 0
        )

    if channel_shards == 1:
        return bind(operands, types)
    results = bind(list(map(cut, operands)), [jax.eval_shape(cut, each) for each in types])
    return [lax.collapse(jnp.moveaxis(result, 0, -2), -2) for result in results]


def _call_results(*avals: ShapedArray, types: Sequence[Any], **_: Any) -> list[ShapedArray]:
    return [result_type(avals, each.shape, each.dtype, [None] * each.ndim) for each in types]


def _add_shard_axis(
    vmap: Any, operands: Sequence[Array], dims: Sequence[int | None], **params: Any
) -> tuple[Sequence[Array], list[int]]:
    assert not params["has_shard_axis"]
    operands = [
        batching.bdim_at_front(*pair, vmap.size) for pair in zip(operands, dims, strict=True)
    ]
    types = tuple(each.update(shape=(vmap.size, *each.shape)) for each in params["types"])
    params |= {"types": types, "has_shard_axis": True}
    return call_p.bind(*operands, **params), [0] * len(types)


def _lower_call(
    ctx: mlir.LoweringRuleContext,
    *operands: Any,
    target: str,
    attributes: Any,
    types: Any,
    **options: Any,
) -> Sequence[ir.Value]:
    return emit(ctx, target, CustomCall(dict(attributes), **options), operands)


def _typed(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Whether or not x64 is on."""
    types: dict[type, Any] = {int: np.int64, float: np.float32}

    def typed(value: Any) -> Any:
        if type(value) is tuple:
            return np.array(value, types[float if float in map(type, value) else int])
        return types[type(value)](value) if type(value) in types else value

    return {name: typed(value) for name, value in attributes.items()}


call_p = Primitive("call_target")
call_p.multiple_results = True
call_p.def_abstract_eval(_call_results)
batching.fancy_primitive_batchers[call_p] = _add_shard_axis
mlir.register_lowering(call_p, _lower_call, cacheable=False)
