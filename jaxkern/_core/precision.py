"""The `precision` argument of products and convolutions."""

from typing import Any

import jax
from jax import lax


def resolve_precision(precision: Any) -> Any:
    """Reads JAX's default now, so that the derivatives get it too, wherever they are traced."""
    precision = precision or jax.default_matmul_precision.value or "default"
    return tuple(precision) if isinstance(precision, list) else precision


def unless_plain_precision(precision: Any) -> str | None:
    """Names the algorithm that it asks for, if any, for `uncovered=`."""
    is_algorithm = isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset) or (
        isinstance(precision, str) and precision in lax.DotAlgorithmPreset.__members__
    )
    return f"the algorithm {precision}" if is_algorithm else None


def is_highest(precision: Any) -> bool:
    """Whether either operand asks for all the precision of float32."""
    each = precision if isinstance(precision, tuple) else [precision]
    try:
        return lax.Precision.HIGHEST in list(map(lax.Precision, each))
    except ValueError:
        raise ValueError(f"precision must be one that JAX has, got {precision!r}") from None
