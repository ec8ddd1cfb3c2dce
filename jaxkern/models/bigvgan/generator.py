"""The generator as a pytree, and its random weights."""

import json
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxkern._core.arguments import as_float, as_integers
from jaxkern._core.dtypes import arithmetic_dtype
from jaxkern._core.primitive import Implementation
from jaxkern.models.bigvgan.config import Architecture, Config, as_json
from jaxkern.models.bigvgan.network import arrange, generate


@jax.tree_util.register_pytree_with_keys_class
@dataclass(eq=False, repr=False)
class Generator:
    """A pytree whose leaves are `params`. Get one from `load` or `init`.

    Attributes:
        config: The dict in `config.json`.
        params: Arrays with the checkpoint's names and layouts, and the weight norm folded.
    """

    config: dict[str, Any]
    params: dict[str, Array]

    def __call__(
        self,
        mel: ArrayLike,
        *,
        lengths: ArrayLike | None = None,
        implementation: Implementation = None,
    ) -> Array:
        """`[B, frames, mels]` to `[B, samples]`, in the weights' dtype.

        Args:
            mel: Log-mel frames, as `mel_spectrogram` makes them.
            lengths: `[B]` counts of frames. Each clip gives what it would alone, then zeros.
            implementation: That of the activations. "xla" applies to the convolutions too.
        """
        model = Architecture(self.config)
        params = {name: jnp.asarray(value) for name, value in self.params.items()}
        model.check(params)
        x = as_float("mel", mel).astype(params["conv_pre.weight"].dtype)
        if x.ndim != 3 or x.shape[2] != model.first.inputs:
            raise ValueError(f"mel must be [B, frames, {model.first.inputs}], got shape {x.shape}")
        counts = None if lengths is None else as_integers("lengths", lengths).clip(0, x.shape[1])
        if counts is not None and counts.shape != x.shape[:1]:
            raise ValueError(f"lengths must have shape {x.shape[:1]}, got {counts.shape}")
        return generate(model, arrange(model, params), x, counts, implementation)

    @property
    def context(self) -> int:
        """The frames on either side that reach one frame's samples."""
        return Architecture(self.config).context

    def __repr__(self) -> str:
        return f"Generator({len(self.params)} parameter arrays)"

    def tree_flatten_with_keys(self) -> tuple[Any, str]:
        config = json.dumps(self.config, sort_keys=True)
        return [(jax.tree_util.GetAttrKey("params"), self.params)], config

    @classmethod
    def tree_unflatten(cls, config: str, children: Any) -> "Generator":
        return cls(json.loads(config), *children)


def parameter_dtype(name: str, dtype: DTypeLike) -> np.dtype:
    """In half precision, alpha and beta stay float32."""
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be a floating-point type, got {dtype}")
    dtype = jnp.result_type(dtype)
    return arithmetic_dtype(dtype) if ".act." in name else dtype


def init(key: Array, config: Config, *, dtype: DTypeLike = jnp.float32) -> Generator:
    """A generator with torch's default random weights, and alpha and beta of 1.

    Args:
        key: A JAX random key.
        config: The dict in a `config.json`.
        dtype: Of the weights and the activations.
    """
    model = Architecture(config)
    shapes, params = model.shapes(), {}
    keys = jax.random.split(key, len(shapes))
    for (name, shape), own_key in zip(shapes.items(), keys, strict=True):
        if ".act." in name:
            value = jnp.full(shape, 0.0 if model.log_scale else 1.0)
        else:
            bound = math.prod(shapes[name.rpartition(".")[0] + ".weight"][1:]) ** -0.5
            value = jax.random.uniform(own_key, shape, minval=-bound, maxval=bound)
        params[name] = value.astype(parameter_dtype(name, dtype))
    return Generator(as_json(config), params)
