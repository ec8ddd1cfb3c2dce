"""Elementwise addition."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.interpreters import ad
from jax.typing import ArrayLike

from jaxkern._core.arguments import as_array
from jaxkern._core.broadcasting import broadcast_to, check_walk, sum_to
from jaxkern._core.custom_call import CustomCall
from jaxkern._core.derivatives import nonzero
from jaxkern._core.dispatch import jitted, operand
from jaxkern._core.dtypes import HALF_FLOATS, unless_kernel_float, unless_movable
from jaxkern._core.primitive import Implementation
from jaxkern._core.sharding import joint_spec, result_type
from jaxkern._core.single_call import SingleCallPrimitive, off_cpu


@jitted(x=operand, y=operand, linear=True)
def add(x: ArrayLike, y: ArrayLike, *, implementation: Implementation = None) -> Array:
    """`jnp.add`, broadcasting and promotion included. The kernel reuses a donated operand.

    Args:
        x: An array of floats or integers.
        y: Another, which broadcasts with `x`.
        implementation: "ffi" for the kernel, "xla" for plain JAX, None for the faster by a rule.

    >>> print(add(jnp.array([[10], [20]]), jnp.array([1, 2])))
    [[11 12]
     [21 22]]
    """
    arrays = as_array("x", x), as_array("y", y)
    try:
        rank = len(jnp.broadcast_shapes(*(array.shape for array in arrays)))
    except ValueError:
        raise ValueError(f"x {arrays[0].shape} and y {arrays[1].shape} do not broadcast") from None
    x, y = _promote(*arrays), _promote(*arrays[::-1])
    dtype = x.dtype
    is_integer = jnp.issubdtype(dtype, jnp.integer)
    (total,) = _add(
        lax.broadcast_to_rank(x, rank),
        lax.broadcast_to_rank(y, rank),
        implementation=implementation,
        uncovered=unless_movable(dtype) if is_integer else unless_kernel_float(dtype),
    )
    return total


def _promote(array: Array, other: Array) -> Array:
    """`array` in the dtype of the sum. Unlike `astype`, `where` can give a weak type."""
    if array.dtype == jnp.result_type(array, other):
        return array
    return jnp.where(True, array, jnp.zeros_like(other, shape=()))


def _formula(x: Array, y: Array) -> list[Array]:
    if x.shape != y.shape and x.dtype in HALF_FLOATS:  # so that gradients sum in float32
        return [(x.astype(jnp.float32) + y.astype(jnp.float32)).astype(x.dtype)]
    return [x + y]


def _results(x: ShapedArray, y: ShapedArray) -> list[ShapedArray]:
    shape, weak = jnp.broadcast_shapes(x.shape, y.shape), x.weak_type and y.weak_type
    return [result_type([x, y], shape, x.dtype, joint_spec([x, y]), weak_type=weak)]


def _plan(x: ShapedArray, y: ShapedArray) -> CustomCall:
    check_walk([x, y])
    shape = jnp.broadcast_shapes(x.shape, y.shape)
    return CustomCall(may_reuse=[index for index, aval in enumerate((x, y)) if aval.shape == shape])


def _pays(platform: str, x: ShapedArray, y: ShapedArray) -> bool:
    """Broadcasting breaks the kernel's 16-byte accesses, unless each row is a multiple of that."""
    if x.shape == y.shape:
        return off_cpu(platform)
    row = jnp.broadcast_shapes(x.shape, y.shape)[-1] * x.dtype.itemsize
    return off_cpu(platform) and (not isinstance(row, int) or row % 16 == 0)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    (total,) = _add.bind(*primals, **params)
    _, present = nonzero(tangents)
    if len(present) == 2:
        return [total], _add.bind(*present, **params)
    if not present or not jnp.issubdtype(total.dtype, jnp.floating):
        return [total], [ad.Zero(jax.typeof(total).to_tangent_aval())]
    # Through float32, because the transpose of this broadcast is a sum.
    wide = present[0] if present[0].shape == total.shape else present[0].astype(jnp.float32)
    return [total], [broadcast_to(wide, jax.typeof(total)).astype(total.dtype)]


def _transpose(cotangents: Sequence[Any], *operands: Any, **_: Any) -> list[Any]:
    (cotangent,) = cotangents
    return [
        sum_to(cotangent, term.aval)
        if ad.is_undefined_primal(term) and type(cotangent) is not ad.Zero
        else None
        for term in operands
    ]


_add = SingleCallPrimitive(
    "add", formula=_formula, results=_results, plan=_plan, pays=_pays, shared=(0, 1)
)
ad.primitive_jvps[_add] = _jvp
ad.primitive_transposes[_add] = _transpose
