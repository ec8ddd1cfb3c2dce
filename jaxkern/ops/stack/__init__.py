"""Stacking arrays along a new axis, with conversion and accumulation."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxkern._core.arguments import as_array, as_axis, as_flag
from jaxkern._core.broadcasting import with_size
from jaxkern._core.dispatch import jitted, operand
from jaxkern._core.dtypes import KERNEL_FLOATS, unless_movable, weak_like
from jaxkern._core.primitive import Implementation
from jaxkern.ops.stack.primitives import stack_p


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
        implementation: "ffi" for the kernel, "xla" for plain JAX, None for the faster by a rule.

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
    (result,) = stack_p(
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
