"""The stack primitive and its transpose."""

from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.interpreters import ad

from jaxkern._core.broadcasting import broadcast_to, with_size
from jaxkern._core.custom_call import CustomCall
from jaxkern._core.derivatives import nonzero
from jaxkern._core.dtypes import KERNEL_FLOATS
from jaxkern._core.primitive import Implementation
from jaxkern._core.sharding import joint_spec, result_type, with_result_type
from jaxkern._core.single_call import SingleCallPrimitive, off_cpu

# `stack` puts its operands at `slots` along `axis`, of `count` in all, and zeros elsewhere. Unless
# `out` is "absent", one more operand follows, to "overwrite" or to "add" to.


def _stack_formula(*operands: Array, **params: Any) -> list[Array]:
    (result,) = _stack_results(*map(jax.typeof, operands), **params)
    return [with_result_type(partial(_stack, **params), result, *operands)]


def _stack(
    *operands: Array, axis: int, count: int, slots: Sequence[int], dtype: Any, out: str
) -> Array:
    wide = np.float32 if out == "add" and dtype in KERNEL_FLOATS else dtype
    parts = {
        slot: part if part.dtype == wide else part.astype(wide)
        for slot, part in zip(slots, operands, strict=False)
    }
    filled = [
        parts[slot] if slot in parts else jnp.zeros_like(parts[slots[0]]) for slot in range(count)
    ]
    stacked = jnp.concatenate(filled, axis)
    return (operands[-1].astype(wide) + stacked).astype(dtype) if out == "add" else stacked


def _stack_results(
    *operands: ShapedArray, axis: int, count: int, dtype: Any, **_: Any
) -> list[ShapedArray]:
    shape = with_size(operands[0].shape, axis, count)
    weak = all(aval.weak_type and aval.dtype == dtype for aval in operands)
    return [result_type(operands, shape, dtype, joint_spec(operands), weak_type=weak)]


def _stack_plan(
    *_: ShapedArray, axis: int, count: int, slots: Sequence[int], out: str, **__: Any
) -> CustomCall:
    attributes = {"axis": axis, "count": count, "slots": np.array(slots, np.int64), "out": out}
    return CustomCall(attributes, axis, should_reuse=None if out == "absent" else len(slots))


def _stack_jvp(
    primals: Sequence[Array],
    tangents: Sequence[Any],
    *,
    slots: Sequence[int],
    out: str,
    **params: Any,
) -> tuple[Any, Any]:
    (result,) = stack_p.bind(*primals, slots=slots, out=out, **params)
    live, parts = nonzero(tangents[: len(slots)])
    _, addend = nonzero(tangents[len(slots) :] if out == "add" else [])
    if not jnp.issubdtype(result.dtype, jnp.inexact) or not (parts or addend):
        return [result], [ad.Zero(jax.typeof(result).to_tangent_aval())]
    if not parts:
        return [result], [broadcast_to(addend[0], jax.typeof(result))]
    slots, out = tuple(compress(slots, live)), "add" if addend else "absent"
    return [result], stack_p.bind(*parts, *addend, slots=slots, out=out, **params)


def _stack_transpose(
    cotangents: Sequence[Any],
    *operands: Any,
    axis: int,
    slots: Sequence[int],
    out: str,
    implementation: Implementation,
    **_: Any,
) -> list[Any]:
    (cotangent,) = cotangents
    results: list[Any] = [None] * len(operands)
    if type(cotangent) is ad.Zero:
        return results
    if out == "add" and ad.is_undefined_primal(operands[-1]):
        results[-1] = broadcast_to(cotangent, operands[-1].aval)
    wanted = [n for n in range(len(slots)) if ad.is_undefined_primal(operands[n])]
    if not jnp.issubdtype(cotangent.dtype, jnp.inexact):  # from `linear_transpose`
        for n in wanted:
            results[n] = lax.index_in_dim(cotangent, slots[n], axis)
    elif wanted:
        parts = unstack_p.bind(
            cotangent,
            axis=axis,
            slots=tuple(slots[n] for n in wanted),
            dtypes=tuple(operands[n].aval.dtype for n in wanted),
            implementation=implementation,
        )
        for n, part in zip(wanted, parts, strict=True):
            results[n] = broadcast_to(part, operands[n].aval)
    return results


def _unstack_formula(
    stacked: Array, *, axis: int, slots: Sequence[int], dtypes: Sequence[Any]
) -> list[Array]:
    (part,) = _unstack_results(jax.typeof(stacked), axis=axis, dtypes=[stacked.dtype])
    take = partial(lax.index_in_dim, axis=axis)
    return [
        with_result_type(partial(take, index=slot), part, stacked).astype(dtype)
        for slot, dtype in zip(slots, dtypes, strict=True)
    ]


def _unstack_results(
    stacked: ShapedArray, *, axis: int, dtypes: Sequence[Any], **_: Any
) -> list[ShapedArray]:
    shape, spec = with_size(stacked.shape, axis, 1), joint_spec([stacked], axis)
    return [result_type([stacked], shape, dtype, spec) for dtype in dtypes]


def _unstack_plan(
    stacked: ShapedArray, *, axis: int, slots: Sequence[int], **__: Any
) -> CustomCall:
    return CustomCall(
        {"axis": axis, "count": stacked.shape[axis], "slots": np.array(slots, np.int64)}, axis
    )


def _unstack_transpose(
    cotangents: Sequence[Any],
    stacked: Any,
    *,
    axis: int,
    slots: Sequence[int],
    implementation: Implementation,
    **_: Any,
) -> list[Any]:
    live, parts = nonzero(cotangents)
    if not parts:
        return [None]
    return stack_p.bind(
        *parts,
        axis=axis,
        count=stacked.aval.shape[axis],
        slots=tuple(compress(slots, live)),
        dtype=stacked.aval.dtype,
        out="absent",
        implementation=implementation,
    )


stack_p = SingleCallPrimitive(
    "stack", formula=_stack_formula, results=_stack_results, plan=_stack_plan, pays=off_cpu
)
ad.primitive_jvps[stack_p] = _stack_jvp
ad.primitive_transposes[stack_p] = _stack_transpose

unstack_p = SingleCallPrimitive(
    "unstack", formula=_unstack_formula, results=_unstack_results, plan=_unstack_plan, pays=off_cpu
)
ad.deflinear2(unstack_p, _unstack_transpose)
