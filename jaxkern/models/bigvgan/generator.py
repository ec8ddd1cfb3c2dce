"""The generator: mel frames in, a waveform out, channels last throughout."""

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
from jaxkern.models.bigvgan.config import Activation, Architecture, Config, Convolution
from jaxkern.ops.conv import conv1d, conv_transpose1d
from jaxkern.ops.snake import anti_alias_snake
from jaxkern.ops.snake.resampling import is_before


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

        # A convolution must see zeros after each clip. An activation leaves those by itself.
        def masked(x: Array) -> Array:
            return x if counts is None else jnp.where(is_before(counts[:, None, None], x, -2), x, 0)

        def activate(x: Array, layer: Activation) -> Array:
            alpha, beta = params[f"{layer.name}.act.alpha"], params.get(f"{layer.name}.act.beta")
            return anti_alias_snake(
                x,
                alpha,
                beta,
                log_scale=model.log_scale,
                lengths=counts,
                implementation=implementation,
            )

        def convolve(x: Array, layer: Convolution, residual: Array | None = None) -> Array:
            weight = params[f"{layer.name}.weight"]
            options: dict[str, Any] = {
                "bias": params[f"{layer.name}.bias"] if layer.has_bias else None,
                # Only Hopper has kernels for these, and a generator takes "ffi" everywhere.
                "implementation": "xla" if implementation == "xla" else None,
            }
            if not layer.rate:
                return conv1d(x, weight.T, residual=residual, dilation=layer.dilation, **options)
            kernel, padding = weight.transpose(2, 0, 1), (layer.width - layer.rate) // 2
            return conv_transpose1d(x, kernel, stride=layer.rate, padding=padding, **options)

        x = convolve(masked(x), model.first)
        for up, blocks in model.stages:
            x = convolve(masked(x), up)
            if counts is not None and up.rate:
                counts = jnp.where(counts > 0, counts * up.rate + up.extra_steps, 0)
            outputs = []
            for block in blocks:
                y = x
                for branch in block:
                    residuals = [None] * (len(branch) - 1) + [y]
                    for (activation, layer), residual in zip(branch, residuals, strict=True):
                        y = convolve(activate(y, activation), layer, residual)
                outputs.append(y)
            x = sum(outputs[1:], outputs[0]) / len(outputs)
        x = masked(convolve(activate(x, model.last_activation), model.last))[..., 0]
        return jnp.tanh(x) if model.ends_in_tanh else x.clip(-1, 1)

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
    return Generator(json.loads(json.dumps(dict(config))), params)
