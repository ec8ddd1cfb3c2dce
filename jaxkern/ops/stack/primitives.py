"""Stacking arrays along a new axis, with conversion and accumulation."""

import math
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
from jax.typing import ArrayLike, DTypeLike

from jaxkern._core.arguments import as_array, as_axis, as_flag
from jaxkern._core.custom_call import CustomCall
from jaxkern._core.derivatives import nonzero
from jaxkern._core.dispatch import jitted, operand
from jaxkern._core.primitive import Implementation, Kernel
from jaxkern._core.types import (
    KERNEL_FLOATS,
    broadcast_to,
    joint_spec,
    result_type,
    unless_movable,
    weak_like,
    with_result_type,
    with_size,
)


def _sequence(name: str, arrays: Any) -> Any:
    """One array, or else a list of them."""
    is_array = isinstance(arrays, Array | np.ndarray) and arrays.ndim > 0
    try:
        items = arrays if is_array else list(arrays)
    except TypeError:
        raise TypeError(
            f"{name} must be a sequence of arrays, got {type(arrays).__name__}"
        ) from None
    if (arrays.shape[0] if is_array else len(items)) == 0:
        raise ValueError(f"{name} is empty; stack needs at least one array")
    if is_array:
        return operand(name, arrays)
    return [operand(f"{name}[{index}]", item) for index, item in enumerate(items)]


@jitted(arrays=_sequence, out=operand, linear=True)
def stack(
    arrays: Sequence[ArrayLike] | ArrayLike,
    axis: int = 0,
    *,
    dtype: DTypeLike | None = None,
    out: ArrayLike | None = None,
    accumulate: bool = False,
    implementation: Implementation = None,
) -> Array:
    """`jnp.stack`, optionally into the buffer of `out` or on top of its values.

    Args:
        arrays: Arrays of one shape and any dtypes, or one array of rows.
        axis: Where the new axis goes in the result.
        dtype: The result's dtype. By default `out`'s, or else the arrays' promoted dtype.
        out: An array with as many elements as the stack, which gives the result its shape and
            dtype. It is not modified. If it is donated, the kernel reuses its buffer.
        accumulate: Whether to return `out + stacked`.
        implementation: "ffi" for the kernel, "xla" for plain JAX, None for the kernel if any.

    >>> stack([jnp.uint8(200), jnp.int8(-1)])
    Array([200,  -1], dtype=int16)
    >>> print(stack([jnp.zeros(2), jnp.ones(2)], 1, out=jnp.full(4, 10.0), accumulate=True))
    [10. 11. 10. 11.]
    """
    parts, axis, shape = _as_parts(arrays, axis)
    if implementation is None and out is None and not isinstance(arrays, list):
        implementation = "xla"  # a kernel could only copy it
    if as_flag("accumulate", accumulate) and out is None:
        raise ValueError("accumulate=True needs out=, the array to add to")
    if is_chosen := dtype is not None:
        dtype = jnp.result_type(dtype)
    if out is not None:
        out = as_array("out", out)
        if out.size != math.prod(shape):
            raise ValueError(
                f"out must have the {math.prod(shape)} elements of {shape}, got shape {out.shape}"
            )
        if dtype is not None and dtype != out.dtype:
            raise ValueError(f"dtype={dtype} disagrees with out's dtype {out.dtype}")
        dtype = out.dtype
    if dtype is None:
        dtype = jnp.result_type(*parts)
    elif is_chosen and jax.typeof(parts[0]).weak_type:  # a chosen dtype is never weak
        parts[0] = parts[0].astype(parts[0].dtype)

    def prepare(part: Array) -> Array:
        converts = _kernel_converts(part.dtype) and _kernel_converts(dtype)
        return part if converts or part.dtype == dtype else part.astype(dtype)

    cannot_add = accumulate and not _kernel_converts(dtype)
    (result,) = _stack(
        *map(prepare, parts),
        *([] if out is None else [out.reshape(with_size(parts[0].shape, axis, len(parts)))]),
        axis=axis,
        count=len(parts),
        slots=tuple(range(len(parts))),
        dtype=dtype,
        out="absent" if out is None else "add" if accumulate else "overwrite",
        implementation=implementation,
        uncovered=f"accumulating {dtype}" if cannot_add else unless_movable(dtype),
    )
    if out is None:
        return result.reshape(shape)
    result = result.reshape(out.shape)
    return result if is_chosen else weak_like(result, out, *parts)


def _as_parts(arrays: Any, axis: int) -> tuple[list[Array], int, tuple[int, ...]]:
    """Parts with a size of 1 on the axis to join them along, that axis, and the stack's shape."""
    parts = arrays if isinstance(arrays, list) else None
    first = as_array("arrays", parts[0] if parts else arrays)
    axis = as_axis("axis", axis, first.ndim + bool(parts))
    if not parts:  # its rows are stacked already, so the program need not grow with their number
        whole = jnp.moveaxis(first, 0, axis)
        return [lax.expand_dims(whole, [0])], -1 - whole.ndim, whole.shape
    for index, part in enumerate(parts):
        if jnp.shape(part) != first.shape:
            raise ValueError(
                f"arrays[{index}] has shape {jnp.shape(part)}, but arrays[0] has {first.shape}"
            )
    parts = [lax.expand_dims(part, [axis]) for part in parts]
    return parts, axis, with_size(parts[0].shape, axis, len(parts))


def _kernel_converts(dtype: Any) -> bool:
    """The kernel moves the bits of other types, such as float8 and complex, but no more."""
    return dtype in (*KERNEL_FLOATS, np.float64) or getattr(dtype, "kind", "") in ("b", "i", "u")


# `stack` puts its operands at `slots` along `axis`, of `count` in all, and zeros elsewhere. Unless
# `out` is "absent", one more operand follows, to "overwrite" or to "add" to.


def _stack_formula(
    *operands: Array, axis: int, count: int, slots: Sequence[int], dtype: Any, out: str
) -> list[Array]:
    wide = np.float32 if out == "add" and dtype in KERNEL_FLOATS else dtype
    parts = {
        slot: part if part.dtype == wide else part.astype(wide)
        for slot, part in zip(slots, operands, strict=False)
    }
    filled = [
        parts[slot] if slot in parts else jnp.zeros_like(parts[slots[0]]) for slot in range(count)
    ]
    stacked = jnp.concatenate(filled, axis)
    return [(operands[-1].astype(wide) + stacked).astype(dtype) if out == "add" else stacked]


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
    (result,) = _stack.bind(*primals, slots=slots, out=out, **params)
    live, parts = nonzero(tangents[: len(slots)])
    _, addend = nonzero(tangents[len(slots) :] if out == "add" else [])
    if not jnp.issubdtype(result.dtype, jnp.inexact) or not (parts or addend):
        return [result], [ad.Zero(jax.typeof(result).to_tangent_aval())]
    if not parts:
        return [result], [broadcast_to(addend[0], jax.typeof(result))]
    slots, out = tuple(compress(slots, live)), "add" if addend else "absent"
    return [result], _stack.bind(*parts, *addend, slots=slots, out=out, **params)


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
        parts = _unstack.bind(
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
    return _stack.bind(
        *parts,
        axis=axis,
        count=stacked.aval.shape[axis],
        slots=tuple(compress(slots, live)),
        dtype=stacked.aval.dtype,
        out="absent",
        implementation=implementation,
    )


_stack = Kernel("stack", formula=_stack_formula, results=_stack_results, plan=_stack_plan)
ad.primitive_jvps[_stack] = _stack_jvp
ad.primitive_transposes[_stack] = _stack_transpose

_unstack = Kernel("unstack", formula=_unstack_formula, results=_unstack_results, plan=_unstack_plan)
ad.deflinear2(_unstack, _unstack_transpose)
