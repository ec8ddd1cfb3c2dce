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
from jaxkern.models.bigvgan.config import Activation, Architecture, Block, Config, Convolution
from jaxkern.ops.conv import conv1d, conv_transpose1d
from jaxkern.ops.snake_conv.apply import snake_convolve
from jaxkern.ops.snake_conv.separate import masked
from jaxkern.ops.snake_conv.weights import pack_together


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

        # Only Hopper has kernels for convolutions, and a generator takes "ffi" everywhere.
        conv_implementation: Implementation = "xla" if implementation == "xla" else None

        def weights(layer: Convolution) -> tuple[Array, dict[str, Any]]:
            bias = params[f"{layer.name}.bias"] if layer.has_bias else None
            options = {"bias": bias, "implementation": conv_implementation}
            weight = params[f"{layer.name}.weight"]
            return weight.transpose(2, 0, 1) if layer.rate else weight.T, options

        def activate_and_convolve(
            x: Array, activation: Activation, layer: Convolution, **epilogue: Any
        ) -> Array:
            kernel, options = weights(layer)
            name = f"{activation.name}.act"
            return snake_convolve(
                x, params[f"{name}.alpha"], params.get(f"{name}.beta"), kernel, anti_alias=True,
                log_scale=model.log_scale, lengths=counts, dilation=layer.dilation,
                snake_implementation=implementation, **options, **epilogue,
            )  # fmt: skip

        def run_block(x: Array, block: Block, **last_epilogue: Any) -> Array:
            names = [f"{layer.name}.weight" for branch in block for _, layer in branch]
            packed = iter(pack_together([params[name] for name in names]))
            for branch in block:
                y = x
                for pair in branch[:-1]:
                    y = activate_and_convolve(y, *pair, packed=next(packed))
                epilogue = {"residual": x, **(last_epilogue if branch is block[-1] else {})}
                x = activate_and_convolve(y, *branch[-1], packed=next(packed), **epilogue)
            return x

        # A convolution must see zeros after each clip. One that follows a Snake leaves those.
        kernel, options = weights(model.first)
        x = masked(conv1d(masked(x, counts), kernel, **options), counts)
        for up, blocks in model.stages:
            kernel, options = weights(up)
            rate = up.rate or 1
            x = conv_transpose1d(x, kernel, stride=rate, padding=(up.width - rate) // 2, **options)
            if counts is not None:
                counts = jnp.where(counts > 0, counts * rate + up.extra_steps, 0)
            # The last convolution of all takes the mean of the blocks, so its block must have one.
            *others, last = sorted(blocks, key=bool)
            addends = [run_block(x, block) for block in others]
            mean = {"addends": addends, "scale": 1 / len(blocks)}
            x = run_block(x, last, **mean) if last else masked(x, counts)
        x = activate_and_convolve(x, model.last_activation, model.last)[..., 0]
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
