"""Finds the arrays of a program that hold one constant, such as a slope or `jnp.sqrt(2 / pi)`."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxkern._core.arguments import is_concrete

_FOLDED: dict[str, Callable[..., float]] = {
    "convert_element_type": float,
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    "div": lambda a, b: a / b if b else math.nan,
    "sqrt": lambda a: math.sqrt(a) if a >= 0 else math.nan,
}


def scalar_of(array: Any) -> float | None:
    is_number = isinstance(array, int | float) or (
        getattr(array, "shape", None) == ()
        and hasattr(array, "__array__")
        and _is_real(array.dtype)
    )
    return _finite(float(array)) if is_number and is_concrete(array) else None


def fold_scalars(eqn: JaxprEqn, operands: Sequence[float | None]) -> float | None:
    """The equation's one result, rounded to its floating dtype."""
    if eqn.primitive.name in ("broadcast_in_dim", "pvary", "reshape", "reshard"):
        return operands[0]
    if None in operands or not (fold := _FOLDED.get(eqn.primitive.name)):
        return None
    result: Any = eqn.outvars[0].aval
    if not jnp.issubdtype(result.dtype, jnp.floating):
        return None
    with np.errstate(over="ignore"):
        return _finite(float(np.asarray(fold(*operands)).astype(result.dtype)))


def _is_real(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.integer)


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None
