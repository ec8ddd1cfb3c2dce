"""The gather primitive and its transpose, a deterministic scatter-add that sums in float32."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import ad

from jaxkern._core.broadcasting import broadcast_to, check_walk, with_size
from jaxkern._core.custom_call import CustomCall, Uncovered
from jaxkern._core.dtypes import HALF_FLOATS, KERNEL_FLOATS
from jaxkern._core.sharding import joint_spec, result_type, spec_of, with_result_type
from jaxkern._core.single_call import SingleCallPrimitive, off_cpu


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
    take = partial(jnp.take_along_axis, indices=indices, axis=axis, mode="clip" if clip else "fill")
    if isinstance(value, float | complex) and repr(value + 0j) != repr(complex(value)):
        # It has a -0.0, for which JAX's caches would give the program of 0.0, and the reverse.
        return jnp.where(take(jnp.ones_like(x, bool), fill_value=False), take(x), value)
    return take(x, fill_value=value)


def _gather_formula(
    x: Array, indices: Array, *, axis: int, clip: bool, fill: bytes | None
) -> list[Array]:
    take = partial(_take, axis=axis, clip=clip)
    result = _picks_type(jax.typeof(x), jax.typeof(indices), axis)
    if x.dtype not in HALF_FLOATS:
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


def _gather_pays(
    platform: str, _: ShapedArray, indices: ShapedArray, *, axis: int, **__: Any
) -> bool:
    """One pick from each row is too little work to repay a launch apart from its index's."""
    return off_cpu(platform) and indices.shape[axis] != 1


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

    def gather(x: Array) -> list[Array]:
        return _gather_formula(x, indices, **options)

    if jnp.issubdtype(table.dtype, jnp.inexact):
        return list(jax.vjp(gather, table)[1]([updates]))
    return list(jax.linear_transpose(gather, table)([updates]))


def _scatter_plan(updates: ShapedArray, indices: ShapedArray, **params: Any) -> CustomCall:
    if updates.dtype not in KERNEL_FLOATS:
        raise Uncovered(f"for {updates.dtype}")
    axis, table = params["axis"], _table_type(updates, **params)
    check_walk([table, indices], spare=2)
    attributes = {"axis": axis, "clip": params["clip"]}
    if _fits_tiles(updates, indices, **params):
        return CustomCall(attributes, axis)
    return CustomCall(attributes, axis, [_sorting_workspace(updates, indices, table, axis)])


def _scatter_pays(platform: str, updates: ShapedArray, indices: ShapedArray, **params: Any) -> bool:
    """The formula's sums are repeatable too on a CPU, and wherever no two updates can meet."""
    if platform == "cpu":
        return _fits_tiles(updates, indices, **params)
    may_meet = updates.shape[params["axis"]] != 1 or bool(params["summed"])
    return may_meet or updates.dtype in HALF_FLOATS


def _fits_tiles(updates: ShapedArray, indices: ShapedArray, **params: Any) -> bool:
    """A warp sums 4,096 elements of the table, and reads all the updates of their outer index."""
    if indices.shape != updates.shape or params["summed"]:
        return False
    axis, table = params["axis"], _table_type(updates, **params)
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
    (picks,) = gather_p.bind(*primals, fill=fill, **params)
    if not jnp.issubdtype(picks.dtype, jnp.inexact):
        return [picks], [ad.Zero(jax.typeof(picks).to_tangent_aval())]
    return [picks], gather_p.bind(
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
    (table,) = scatter_add_p.bind(
        updates, indices, axis=axis, length=shape[axis], summed=summed, **params
    )
    return [broadcast_to(table, x.aval), None]


def _scatter_jvp(
    primals: Sequence[Array], tangents: Sequence[Any], **params: Any
) -> tuple[Any, Any]:
    tangent = ad.instantiate_zeros(tangents[0])
    return scatter_add_p.bind(*primals, **params), scatter_add_p.bind(tangent, primals[1], **params)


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
    (picks,) = gather_p.bind(table, indices, fill=bytes(table.dtype.itemsize), **params)
    return [broadcast_to(picks, updates.aval), None]


gather_p = SingleCallPrimitive(
    "gather",
    formula=_gather_formula,
    results=lambda x, indices, axis, **_: [_picks_type(x, indices, axis)],
    plan=_gather_plan,
    pays=_gather_pays,
    shared=(0, 1),
)
ad.primitive_jvps[gather_p] = _gather_jvp
ad.primitive_transposes[gather_p] = _gather_transpose

scatter_add_p = SingleCallPrimitive(
    "scatter_add",
    formula=_scatter_formula,
    results=lambda updates, _, **params: [_table_type(updates, **params)],
    plan=_scatter_plan,
    pays=_scatter_pays,
    shared=(1,),
)
ad.primitive_jvps[scatter_add_p] = _scatter_jvp
ad.primitive_transposes[scatter_add_p] = _scatter_transpose
