"""Gathering along an axis. Its transpose is a deterministic scatter-add that sums in float32."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.interpreters import ad
from jax.typing import ArrayLike

from jaxkern._core.arguments import as_array, as_axis, as_integers, check_choice
from jaxkern._core.custom_call import CustomCall, Uncovered
from jaxkern._core.primitive import Implementation, Kernel
from jaxkern._core.types import (
    KERNEL_FLOATS,
    broadcast_to,
    check_walk,
    joint_spec,
    result_type,
    spec_of,
    unless_whole_bytes,
    with_result_type,
    with_size,
)


def take_along_axis(
    x: ArrayLike,
    indices: ArrayLike,
    axis: int | None,
    *,
    mode: str = "fill",
    fill_value: complex | None = None,
    implementation: Implementation = None,
) -> Array:
    """NumPy's `take_along_axis`: `result[..., j, ...] = x[..., indices[..., j, ...], ...]`.

    Args:
        x: An array of any dtype.
        indices: Integers of the same rank; negative ones count from the end. On the other axes, a
            size of 1 in either array broadcasts, without a copy.
        axis: The axis to index. None flattens `x` first.
        mode: For an index out of range, "fill" gives `fill_value` and no gradient; "clip" clamps.
        fill_value: A constant. None means NaN, the least signed or greatest unsigned, or True.
        implementation: "ffi" for the kernel, "xla" for plain JAX, None for the kernel if any.

    >>> print(take_along_axis(jnp.array([10.0, 20.0, 30.0]), jnp.array([-1, 3, -4]), 0))
    [30. nan nan]
    """
    if axis is None:
        x, axis = as_array("x", x).ravel(), 0
    x, indices, axis = _check(x, indices, axis)
    sizes = zip(with_size(x.shape, axis, 1), indices.shape, strict=True)
    if not all(a == b or 1 in (a, b) for a, b in sizes):
        raise ValueError(
            f"indices {indices.shape} must broadcast with x {x.shape} on every axis but {axis}"
        )
    check_choice("mode", mode, ("fill", "clip"))
    if mode == "clip" and x.shape[axis] == 0 and indices.shape[axis] != 0:
        raise ValueError(f"mode='clip' has nothing to clip to on axis {axis} of x {x.shape}")
    (picks,) = _gather(
        x,
        indices,
        axis=axis,
        clip=mode == "clip",
        fill=_fill_bytes(fill_value, x.dtype),
        implementation=implementation,
        uncovered=unless_whole_bytes(x.dtype),
    )
    return picks


def gather(
    x: ArrayLike,
    indices: ArrayLike,
    axis: int,
    *,
    mode: str = "fill",
    fill_value: complex | None = None,
    implementation: Implementation = None,
) -> Array:
    """`torch.gather`: as `take_along_axis`, but nothing broadcasts.

    The result has the shape of `indices`, which on the other axes may not be larger than `x`.

    >>> print(gather(jnp.array([[1, 2], [3, 4]]), jnp.array([[1, 0, 1]]), 1))
    [[2 1 2]]
    """
    x, indices, axis = _check(x, indices, axis)
    extent = with_size(indices.shape, axis, x.shape[axis])
    if extent != x.shape:
        if any(wanted > size for wanted, size in zip(extent, x.shape, strict=True)):
            raise ValueError(
                f"indices {indices.shape} may exceed x {x.shape} only on axis {axis}; "
                "take_along_axis broadcasts"
            )
        x = lax.slice(x, [0] * x.ndim, extent)
    return take_along_axis(
        x, indices, axis, mode=mode, fill_value=fill_value, implementation=implementation
    )


def _check(x: ArrayLike, indices: ArrayLike, axis: int) -> tuple[Array, Array, int]:
    x, indices = as_array("x", x), as_integers("indices", indices)
    if indices.ndim != x.ndim:
        raise ValueError(f"indices must have the rank of x {x.shape}, got shape {indices.shape}")
    return x, indices, as_axis("axis", axis, x.ndim)


def _fill_bytes(value: Any, dtype: Any) -> bytes | None:
    """The element for an index out of range, in a form that compares equal even if it is NaN."""
    if jnp.issubdtype(dtype, jax.dtypes.extended):
        if value is not None:
            raise ValueError(f"fill_value must be None for dtype {dtype}")
        return None
    inexact = jnp.issubdtype(dtype, jnp.inexact)
    if value is None and jnp.issubdtype(dtype, jnp.integer):
        value = jnp.iinfo(dtype).min or jnp.iinfo(dtype).max
    elif value is None:
        value = np.nan if inexact else True
    if isinstance(value, jax.core.Tracer | str) or np.ndim(value) != 0:
        raise TypeError(f"fill_value must be a constant scalar, got {value!r}")
    with np.errstate(all="ignore"):
        element = np.asarray(value).astype(dtype)
    if not inexact and element.item() != value:
        raise ValueError(f"fill_value={value!r} is not a value of x's dtype {dtype}")
    return element.tobytes()


def _take(x: Array, indices: Array, *, axis: int, clip: bool, fill: bytes | None) -> Array:
    value = None if fill is None else np.frombuffer(fill, x.dtype)[0].item()
    if x.shape[axis] == 0:
        return jnp.full(
            _picks_type(jax.typeof(x), jax.typeof(indices), axis).shape, value or 0, x.dtype
        )
    if indices.dtype != np.int32 and not (
        isinstance(x.shape[axis], int) and x.shape[axis] >= 2**31 - 1
    ):
        # JAX would narrow them by wrapping around.
        lowest = max(jnp.iinfo(indices.dtype).min, -(2**31))
        indices = indices.clip(lowest, 2**31 - 1).astype(np.int32)
    return jnp.take_along_axis(x, indices, axis, "clip" if clip else "fill", value)


def _gather_formula(
    x: Array, indices: Array, *, axis: int, clip: bool, fill: bytes | None
) -> list[Array]:
    take = partial(_take, axis=axis, clip=clip)
    result = _picks_type(jax.typeof(x), jax.typeof(indices), axis)
    if x.dtype not in KERNEL_FLOATS[1:]:
        return [with_result_type(partial(take, fill=fill), result, x, indices)]

    @jax.custom_jvp
    def take_half(x: Array, indices: Array) -> Array:
        return with_result_type(partial(take, fill=fill), result, x, indices)

    @take_half.defjvp
    def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
        # Through float32, because the transpose is a sum.
        wide = tangents[0].astype(jnp.float32)
        tangent = with_result_type(partial(take, fill=bytes(4)), result, wide, primals[1])
        return take_half(*primals), tangent.astype(result.dtype)

    return [take_half(x, indices)]


def _picks_type(x: ShapedArray, indices: ShapedArray, axis: int) -> ShapedArray:
    shape = jnp.broadcast_shapes(with_size(x.shape, axis, 1), indices.shape)
    spec = with_size(joint_spec([x, indices], axis), axis, spec_of(indices)[axis])
    return result_type([x, indices], shape, x.dtype, list(spec))


def _gather_plan(
    x: ShapedArray, indices: ShapedArray, *, axis: int, clip: bool, fill: bytes
) -> CustomCall:
    check_walk([x, indices], spare=2)
    words = np.frombuffer(fill * (16 // len(fill)), np.int64)
    return CustomCall({"axis": axis, "clip": clip, "fill": words}, axis)


# `scatter_add` sums updates into a table of `length` along `axis`, and of size 1 along `summed`.


def _table_type(
    updates: ShapedArray, *, axis: int, length: int, summed: Sequence[int], **_: Any
) -> ShapedArray:
    shape, spec = list(with_size(updates.shape, axis, length)), joint_spec([updates], axis)
    for a in summed:
        shape[a], spec[a] = 1, None
    return result_type([updates], shape, updates.dtype, spec)


def _scatter_formula(updates: Array, indices: Array, **params: Any) -> list[Array]:
    table = broadcast_to(
        jnp.zeros_like(updates, shape=()), _table_type(jax.typeof(updates), **params)
    )
    options = {
        "axis": params["axis"],
        "clip": params["clip"],
        "fill": bytes(updates.dtype.itemsize),
    }
    return list(jax.vjp(lambda x: _gather_formula(x, indices, **options), table)[1]([updates]))


def _scatter_plan(updates: ShapedArray, indices: ShapedArray, **params: Any) -> CustomCall:
    if updates.dtype not in KERNEL_FLOATS:
        raise Uncovered(f"for {updates.dtype}")
    axis, table = params["axis"], _table_type(updates, **params)
    check_walk([table, indices], spare=2)
    attributes = {"axis": axis, "clip": params["clip"]}
    if (
        indices.shape == updates.shape
        and not params["summed"]
        and _fits_tiles(updates, table, axis)
    ):
        return CustomCall(attributes, axis)
    return CustomCall(attributes, axis, [_sorting_workspace(updates, indices, table, axis)])


def _fits_tiles(updates: ShapedArray, table: ShapedArray, axis: int) -> bool:
    """A warp sums 4,096 elements of the table, and reads all the updates of their outer index."""
    picks, size = math.prod(updates.shape[axis:]), math.prod(table.shape[axis:])
    if not (isinstance(picks, int) and isinstance(size, int)):
        return False
    return picks <= 16384 and picks * -(-size // 4096) <= 4 * (picks + size)


def _sorting_workspace(
    updates: ShapedArray, indices: ShapedArray, table: ShapedArray, axis: int
) -> ShapedArray:
    width: Any = 1
    for a in range(-1, axis, -1):
        if indices.shape[a] != 1 or table.shape[a] != updates.shape[a] or table.shape[a] == 0:
            break
        width *= table.shape[a]
    lines, table_lines = updates.size // width, table.size // width
    if any(isinstance(count, int) and count >= 2**32 - 1 for count in (lines, table_lines)):
        raise Uncovered("for 2**32 indices or destinations")
    starts = table_lines // 32 if isinstance(width, int) and width < 32 else table_lines
    # Keys and lines twice over and the sort's own scratch; the runs' starts; the sums of 32.
    size = 18 * lines + 2**16 + 4 * starts + 4 * (updates.size // 31)
    return ShapedArray((size,), np.uint8)


def _gather_jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, fill: bytes, **params: Any
) -> tuple[Any, Any]:
    (picks,) = _gather.bind(*primals, fill=fill, **params)
    if not jnp.issubdtype(picks.dtype, jnp.inexact):
        return [picks], [ad.Zero(jax.typeof(picks).to_tangent_aval())]
    return [picks], _gather.bind(
        ad.instantiate_zeros(tangents[0]), primals[1], fill=bytes(len(fill)), **params
    )


def _gather_transpose(
    cotangents: Sequence[Any], x: Any, indices: Array, *, axis: int, fill: bytes, **params: Any
) -> list[Any]:
    (updates,) = cotangents
    if type(updates) is ad.Zero:
        return [None, None]
    shape = x.aval.shape
    summed = tuple(a for a in range(-len(shape), 0) if a != axis and shape[a] != updates.shape[a])
    (table,) = _scatter_add.bind(
        updates, indices, axis=axis, length=shape[axis], summed=summed, **params
    )
    return [broadcast_to(table, x.aval), None]


def _scatter_jvp(
    primals: Sequence[Array], tangents: Sequence[Any], **params: Any
) -> tuple[Any, Any]:
    tangent = ad.instantiate_zeros(tangents[0])
    return _scatter_add.bind(*primals, **params), _scatter_add.bind(tangent, primals[1], **params)


def _scatter_transpose(
    cotangents: Sequence[Any],
    updates: Any,
    indices: Array,
    *,
    length: int,
    summed: Any,
    **params: Any,
) -> list[Any]:
    (table,) = cotangents
    if type(table) is ad.Zero:
        return [None, None]
    (picks,) = _gather.bind(table, indices, fill=bytes(table.dtype.itemsize), **params)
    return [broadcast_to(picks, updates.aval), None]


_gather = Kernel(
    "gather",
    formula=_gather_formula,
    results=lambda x, indices, axis, **_: [_picks_type(x, indices, axis)],
    plan=_gather_plan,
    shared=(0, 1),
)
ad.primitive_jvps[_gather] = _gather_jvp
ad.primitive_transposes[_gather] = _gather_transpose

_scatter_add = Kernel(
    "scatter_add",
    formula=_scatter_formula,
    results=lambda updates, _, **params: [_table_type(updates, **params)],
    plan=_scatter_plan,
    shared=(1,),
)
ad.primitive_jvps[_scatter_add] = _scatter_jvp
ad.primitive_transposes[_scatter_add] = _scatter_transpose
