"""The activations that the gated units and the matrix products take by name."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxkern._core.arguments import check_choice
from jaxkern._core.dtypes import arithmetic_dtype, weak_like

Activation = Callable[[Array], Array]

_FLAT = 1000  # from here on, GELU and SiLU equal ReLU exactly, even in float64


def _with_finite_slope(f: Activation) -> Activation:
    """JAX's own derivative multiplies a huge input, or its cube, by zero, and overflows to NaN."""

    def guarded(z: Array) -> Array:
        zero = jnp.zeros_like(z)
        is_flat = abs(z) > jnp.full_like(z, _FLAT)
        return lax.select(
            is_flat, lax.select(z > zero, z, zero * z), f(lax.select(is_flat, zero, z))
        )

    return guarded


def _quick_gelu(z: Array) -> Array:
    return z * jax.nn.sigmoid(1.702 * z)


JAX_ACTIVATIONS: dict[str, Activation] = {
    "sigmoid": jax.nn.sigmoid,
    "gelu_erf": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "squared_relu": lambda z: jnp.square(jax.nn.relu(z)),
    "quick_gelu": _quick_gelu,
}
ACTIVATIONS = {
    name: _with_finite_slope(f) if "gelu" in name or name == "silu" else f
    for name, f in JAX_ACTIVATIONS.items()
}


def activate(z: Array, activation: str | None) -> Array:
    """Computes in float32 or wider, and rounds to z's dtype."""
    if activation is None:
        return z
    return ACTIVATIONS[activation](z.astype(arithmetic_dtype(z.dtype))).astype(z.dtype)


def check_activation(name: str) -> None:
    if isinstance(name, str) and name == "gelu":
        raise ValueError(
            "activation 'gelu' is ambiguous: use 'gelu_erf', as torch does, or 'gelu_tanh'"
        )
    check_choice("activation", name, ACTIVATIONS)


def weak_after(activation: str | None, result: Array, *operands: Any) -> Array:
    """`weak_like`, for a result that has been through an activation. JAX's GELU is never weak."""
    if activation and not jax.eval_shape(JAX_ACTIVATIONS[activation], 0.0).weak_type:
        return result
    return weak_like(result, *operands)
