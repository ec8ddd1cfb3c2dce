"""Gathering along an axis: the public functions and their checks."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxkern._core.arguments import as_array, as_axis, as_flag, as_integers, check_choice
from jaxkern._core.broadcasting import with_size
from jaxkern._core.dispatch import integers, jitted, operand
from jaxkern._core.dtypes import unless_movable, weak_like
from jaxkern._core.primitive import Implementation
from jaxkern._core.sharding import OutSharding
from jaxkern.ops.gather.primitives import gather_p

Mode = str | lax.GatherScatterMode | None

# What each of `jnp.take_along_axis`'s modes does with an index out of range.
_MODES: dict[str | None, str] = {
    **dict.fromkeys([None, "fill", "drop", "one_hot"], "fill"),
    **dict.fromkeys(["clip", "promise_in_bounds"], "clip"),
}


@jitted(x=operand, indices=integers)
def take_along_axis(
    x: ArrayLike,
    indices: ArrayLike,
    axis: int | None = -1,
    mode: Mode = None,
    fill_value: complex | None = None,
    *,
    wrap_negative_indices: bool | None = True,
    out_sharding: OutSharding = None,
    implementation: Implementation = None,
) -> Array:
    """`jnp.take_along_axis`: `result[..., j, ...] = x[..., indices[..., j, ...], ...]`.

    Args:
        x: An array of any dtype.
        indices: Integers of the same rank. On the other axes, a size of 1 in either array
            broadcasts, without a copy.
        axis: The axis to index. None flattens `x` first.
        mode: For an index out of range, None and "fill" give `fill_value` and no gradient, and
            "clip" clamps. JAX's other modes work too.
        fill_value: A constant. None means NaN, the least signed or greatest unsigned, or True.
        wrap_negative_indices: Whether those count from the end. If False, they are out of range.
        out_sharding: The result's sharding on an Explicit mesh.
        implementation: "ffi" for the kernel, "xla" for plain JAX, None for the faster by a rule.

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
    if isinstance(mode, lax.GatherScatterMode):
        mode = mode.name.lower().removesuffix("_or_drop")
    check_choice("mode", mode, _MODES)
    mode, fill_value = _MODES[mode], 0 if mode == "one_hot" else fill_value
    wraps = wrap_negative_indices is None or as_flag("wrap_negative_indices", wrap_negative_indices)
    if not wraps and jnp.issubdtype(indices.dtype, jnp.signedinteger):
        indices = jnp.where(indices < 0, jnp.iinfo(indices.dtype).min, indices)
    is_empty = 0 in (*with_size(x.shape, axis, 1), *indices.shape)
    if mode == "clip" and x.shape[axis] == 0 and not is_empty:
        raise ValueError(f"mode='clip' has nothing to clip to on axis {axis} of x {x.shape}")
    (picks,) = gather_p(
        x,
        indices,
        axis=axis,
        clip=mode == "clip",
        fill=_fill_bytes(fill_value, x.dtype),
        implementation=implementation,
        uncovered=unless_movable(x.dtype),
    )
    return weak_like(picks if out_sharding is None else jax.reshard(picks, out_sharding), x)


@jitted(x=operand, indices=integers)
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


def take(
    x: ArrayLike,
    indices: ArrayLike,
    axis: int | None = None,
    out: None = None,
    mode: str | None = None,
    unique_indices: bool = False,
    indices_are_sorted: bool = False,
    fill_value: complex | None = None,
    *,
    out_sharding: OutSharding = None,
    implementation: Implementation = None,
) -> Array:
    """`jnp.take`, such as for embeddings, with `take_along_axis`'s exact and repeatable gradient.

    Args:
        x: An array of any dtype.
        indices: Integers of any shape, which takes the place of `axis` in the result's.
        axis: The axis to index. None flattens `x` first.
        out: As in JAX, it must be None.
        mode: None and "fill" are as for `take_along_axis`. "clip" clamps, and as in NumPy takes a
            negative index to 0. "wrap" takes each index modulo the axis's size.
        unique_indices, indices_are_sorted: JAX's hints. The result does not rely on them.
        fill_value, out_sharding, implementation: As for `take_along_axis`.

    >>> print(take(jnp.array([[1, 2], [3, 4], [5, 6]]), jnp.array([2, 0]), axis=0))
    [[5 6]
     [1 2]]
    """
    if out is not None or (isinstance(mode, str) and mode == "raise"):
        raise NotImplementedError("as in jnp.take, neither out nor mode='raise' is supported")
    check_choice("mode", mode, (None, "fill", "clip", "wrap"))
    if mode == "wrap" and _are_numpy_integers(indices):
        # They may be 64-bit hashes, which JAX would narrow before it wraps them.
        x = as_array("x", x)
        size = x.size if axis is None else x.shape[as_axis("axis", axis, x.ndim)]
        indices = np.asarray(indices) % np.uint32(size) if _is_small_count(size) else indices
    return _take(x, indices, axis, mode, fill_value, out_sharding, implementation)


def _are_numpy_integers(indices: Any) -> bool:
    has_jax_array = any(isinstance(leaf, Array) for leaf in jax.tree.leaves(indices))
    return not has_jax_array and np.asarray(indices).dtype.kind in "iu"


def _is_small_count(size: Any) -> bool:
    return isinstance(size, int) and 0 < size < 2**32


@jitted(x=operand, indices=integers)
def _take(
    x: ArrayLike,
    indices: ArrayLike,
    axis: int | None,
    mode: str | None,
    fill_value: complex | None,
    out_sharding: OutSharding,
    implementation: Implementation,
) -> Array:
    x, indices = as_array("x", x), as_integers("indices", indices)
    if axis is None:
        x, axis = x.ravel(), 0
    axis = as_axis("axis", axis, x.ndim)
    if x.shape[axis] == 0 and indices.size != 0:
        raise IndexError(f"cannot take from axis {axis} of x {x.shape}, which is empty")
    if mode == "wrap":
        indices, mode = indices % x.shape[axis], "fill"
    indices = jnp.maximum(indices, 0) if mode == "clip" else indices

    # The last axis of the indices takes the place of x's, and x broadcasts along their others.
    before, rank = x.ndim + axis, max(indices.ndim, 1)
    table = jnp.expand_dims(x, range(before, before + rank - 1))
    others = [*range(before), *range(before + indices.ndim, table.ndim)]
    picks = take_along_axis(
        table, jnp.expand_dims(indices, others), axis, mode=mode, fill_value=fill_value,
        implementation=implementation,
    )  # fmt: skip
    picks = picks if indices.ndim else picks.squeeze(axis)
    return picks if out_sharding is None else jax.reshard(picks, out_sharding)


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
