"""The activations that the gated units, the products and the convolutions take by name."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxkern._core.arguments import as_number, check_choice
from jaxkern._core.dtypes import arithmetic_dtype, weak_like

ActivationLike = str | tuple[str, float]
Function = Callable[..., Array]

_FLAT = 1000  # from here on, GELU and SiLU equal ReLU exactly, even in float64


def _with_finite_slope(f: Function) -> Function:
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


JAX_ACTIVATIONS: dict[str, Function] = {
    "sigmoid": jax.nn.sigmoid,
    "gelu_erf": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "squared_relu": lambda z: jnp.square(jax.nn.relu(z)),
    "quick_gelu": _quick_gelu,
    "leaky_relu": jax.nn.leaky_relu,
    "elu": jax.nn.elu,
    "tanh": jnp.tanh,
}
ACTIVATIONS = {
    name: _with_finite_slope(f) if "gelu" in name or name == "silu" else f
    for name, f in JAX_ACTIVATIONS.items()
}


@jax.tree_util.register_static
@dataclass(frozen=True)
class Activation:
    """One of `ACTIVATIONS`, with its parameter if it has one."""

    name: str
    negative_slope: float | None = None

    @classmethod
    def checked(cls, value: Any, argument: str = "activation") -> "Activation":
        """From a name, or `("leaky_relu", slope)`."""
        if isinstance(value, Activation):
            return value
        if isinstance(value, tuple | list):
            if len(value) != 2 or not isinstance(value[0], str) or value[0] != "leaky_relu":
                raise ValueError(
                    f"{argument} must be a name or ('leaky_relu', slope), got {value!r}"
                )
            if math.isinf(slope := as_number("the slope of leaky_relu", value[1])):
                raise ValueError(f"the slope of leaky_relu must be finite, got {slope}")
            return cls("leaky_relu", slope)
        if isinstance(value, str) and value == "gelu":
            raise ValueError(
                f"{argument} 'gelu' is ambiguous: use 'gelu_erf', as torch does, or 'gelu_tanh'"
            )
        check_choice(argument, value, ACTIVATIONS)
        return cls(value, 0.01 if value == "leaky_relu" else None)

    def __call__(self, z: Array) -> Array:
        """In z's own dtype."""
        parameters = [] if self.negative_slope is None else [self.negative_slope]
        return ACTIVATIONS[self.name](z, *parameters)

    @property
    def argument(self) -> ActivationLike:
        """As the public functions take it."""
        return self.name if self.negative_slope is None else (self.name, self.negative_slope)

    @property
    def keeps_zero(self) -> bool:
        return self.name != "sigmoid"

    @property
    def is_piecewise_linear(self) -> bool:
        return self.name in ("relu", "leaky_relu")

    @property
    def has_slope_of_result(self) -> bool:
        """Whether its slope at its own result is that at its argument."""
        return self.name == "relu" or (self.negative_slope or 0) > 0


def as_activation(value: Any, argument: str = "activation") -> Activation | None:
    return None if value is None else Activation.checked(value, argument)


def attributes_of(activation: Activation | None, prefix: str = "") -> dict[str, Any]:
    """As `take_activation` in nonlinearity.h reads them."""
    attributes: dict[str, Any] = {f"{prefix}activation": activation.name if activation else "none"}
    if activation and activation.negative_slope is not None:
        attributes[f"{prefix}negative_slope"] = activation.negative_slope
    return attributes


def activate(z: Array, activation: Activation | None) -> Array:
    """Computes in float32 or wider, and rounds to z's dtype."""
    if activation is None:
        return z
    return activation(z.astype(arithmetic_dtype(z.dtype))).astype(z.dtype)


def times_slope(values: Array, activation: Activation, primal: Array) -> Array:
    """`values` times the activation's derivative at `primal`."""
    return jax.jvp(partial(activate, activation=activation), [primal], [values])[1]


def weak_after(activations: Iterable[Any], result: Array, *operands: Any) -> Array:
    """`weak_like`, for a result that has been through these. JAX's GELU is never weak."""
    named = (each for each in activations if isinstance(each, Activation))
    if not all(jax.eval_shape(JAX_ACTIVATIONS[each.name], 0.0).weak_type for each in named):
        return result
    return weak_like(result, *operands)
