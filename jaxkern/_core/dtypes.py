"""Which dtypes the kernels take, what they compute in, and weak types."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

HALF_FLOATS = (np.dtype(jnp.bfloat16), np.dtype(jnp.float16))
KERNEL_FLOATS = (np.dtype(jnp.float32), *HALF_FLOATS)

_MOVABLE = {
    *("bool", "bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *(f"float8_{kind}" for kind in ("e3m4", "e4m3", "e4m3fn", "e4m3fnuz", "e4m3b11fnuz")),
    *(f"float8_{kind}" for kind in ("e5m2", "e5m2fnuz", "e5m3fnu", "e8m0fnu")),
}


def arithmetic_dtype(dtype: DTypeLike) -> np.dtype:
    """What floats of this type are computed and summed in."""
    return np.dtype(np.float64 if np.dtype(dtype) == np.float64 else np.float32)


def bias_dtype(biases: Iterable[Array], weights: Any, result: Any) -> Any:
    """Kernels take biases in the weights' dtype, or else in the one that they compute in."""
    if not jnp.issubdtype(result, jnp.floating):
        return result
    return weights if all(bias.dtype == weights for bias in biases) else arithmetic_dtype(result)


def unless_kernel_float(dtype: DTypeLike) -> str | None:
    """The dtype's name if kernels cannot compute in it, for `uncovered=`."""
    return None if dtype in KERNEL_FLOATS else str(dtype)


def unless_movable(dtype: Any) -> str | None:
    """The dtype's name if kernels cannot even move it: PRNG keys, types that XLA packs, and any
    that are newer than the library."""
    name = str(dtype)
    return None if name in _MOVABLE else name


def weak_like(result: Array, *operands: Any) -> Array:
    """`result`, weakly typed if every array in the trees `operands` is, as in `jnp`."""
    if not all(jax.typeof(array).weak_type for array in jax.tree.leaves(operands)):
        return result
    return lax.convert_element_type_p.bind(
        result, new_dtype=result.dtype, weak_type=True, sharding=None
    )
