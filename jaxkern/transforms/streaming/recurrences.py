"""The rules for what looks back without limit, or far: scans, cumulative sums, and attention."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun

from jaxkern._core.dtypes import HALF_FLOATS
from jaxkern.ops.attention.ring import ring_attention
from jaxkern.transforms.graph import Node, bind
from jaxkern.transforms.streaming.pointwise import each_step
from jaxkern.transforms.streaming.resizing import identity_of
from jaxkern.transforms.streaming.run import Chunk
from jaxkern.transforms.streaming.signal import Memory, Signal, Stage, aligned
from jaxkern.transforms.streaming.timeline import Unstreamable


def split_scan_operands(node: Node, operands: Sequence[Any]) -> list[Sequence[Any]]:
    """Its constants, its carries, and what it scans over. JAX's versions count those in different
    ways, but only the last have one more axis outside the body."""
    body = node.params["jaxpr"]
    whole, carried = (
        sum(len(value.shape) == aval.ndim for value, aval in zip(values, avals, strict=True))
        for values, avals in ((node.inputs, body.in_avals), (node.outputs, body.out_avals))
    )
    return [operands[: whole - carried], operands[whole - carried : whole], operands[whole:]]


def scan_over_time(node: Node, *operands: Any) -> list[Any]:
    constants, first, xs = split_scan_operands(node, operands)
    carried = len(first)
    if node.params["reverse"]:
        raise Unstreamable("it runs backwards from the clip's end")
    if any(isinstance(each, Signal) for each in (*constants, *first)):
        raise Unstreamable("each of its steps sees a whole signal")
    if not xs:
        raise Unstreamable("it scans over no signal. Give it `jnp.arange(T)`")
    body = jaxpr_as_fun(node.params["jaxpr"])

    def run(chunk: Chunk, *arrays: Array) -> Sequence[Array]:
        def step(carries: Any, entry: Any) -> Any:
            """The next chunk goes on from the `kept` carry."""
            (carry, kept), (index, arrays) = carries, entry
            results = body(*constants, *choose(index <= begin, first, carry), *arrays)
            carry = results[:carried]
            return (carry, choose(index < advance, carry, kept)), results[carried:]

        begin, advance = chunk.bounds()[0], chunk.advance
        entries = jnp.arange(chunk.steps, dtype=jnp.int32), arrays
        carries = (list(chunk.carries),) * 2
        (_, chunk.carries), ys = lax.scan(step, carries, entries, unroll=node.params["unroll"])
        return ys

    def choose(condition: Array, *carries: Sequence[Array]) -> list[Array]:
        return [jnp.where(condition, one, other) for one, other in zip(*carries, strict=True)]

    avals = [value.aval for value in node.outputs]
    ys = Stage(xs, run, carries=avals[:carried]).results(aligned(xs), *avals[carried:])
    return [*[Unstreamable("its last carry comes only at the clip's end")] * carried, *ys]


def cumulative(node: Node, x: Signal) -> list[Signal]:
    if node.params["axis"] != x.axis:
        return each_step(node, x)
    if node.params["reverse"]:
        raise Unstreamable("it runs backwards from the clip's end")
    dtype = jnp.dtype(jnp.float32) if x.aval.dtype in HALF_FLOATS else x.aval.dtype
    nothing = identity_of(node.name.removeprefix("cum"), x.aval.dtype)

    def run(chunk: Chunk, array: Array) -> list[Array]:
        has_begun = chunk.bounds()[0] < 0
        carry = jnp.where(has_begun, chunk.carries[0], jnp.asarray(nothing, dtype))
        steps = jnp.concatenate([carry, chunk.filled(array, nothing).astype(dtype)], x.axis)
        (totals,) = bind(node.eqn, [steps], node.params)
        chunk.carries = [lax.dynamic_index_in_dim(totals, chunk.advance, x.axis)]
        return [lax.slice_in_dim(totals, 1, None, axis=x.axis).astype(array.dtype)]

    stage = Stage([x], run, carries=[jax.ShapeDtypeStruct(x.shape(1), dtype)])
    return stage.results(x.timing, node.output.aval)


def attention(node: Node, *qkv: Signal) -> list[Signal]:
    """Any leading axes count as more heads."""
    q, k, _ = qkv
    if q.axis < q.aval.ndim - 3:
        return each_step(node, *qkv)
    if q.axis > q.aval.ndim - 3:
        raise Unstreamable("its heads or their elements are the steps of the clip")

    def run(chunk: Chunk, *arrays: Array) -> list[Array]:
        shape = chunk.steps, -1, q.aval.shape[-1]
        heads = (x.as_steps(array).reshape(shape) for x, array in zip(qkv, arrays, strict=True))
        return [q.from_steps(chunk.in_slot(ring_attention, *heads, scale=node.params["scale"]))]

    memory = Memory(node.params["window"] - 1, 2 * k.width, k.aval.dtype)
    return Stage(qkv, run, memory=memory).results(aligned(qkv), node.output.aval)
