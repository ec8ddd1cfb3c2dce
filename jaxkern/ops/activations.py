"""The activations that the gated units and the matrix products take by name."""

from collections.abc import Callable
from functools import partial

import jax
from jax import Array

from jaxkern._core.arguments import check_choice

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "sigmoid": jax.nn.sigmoid,
    "gelu_erf": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
}


def check_activation(name: str) -> None:
    if isinstance(name, str) and name == "gelu":
        raise ValueError(
            "activation 'gelu' is ambiguous: use 'gelu_erf', as torch does, or 'gelu_tanh'"
        )
    check_choice("activation", name, ACTIVATIONS)
