"""The generator as a pytree, and its random weights."""

import json
import math
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxkern import anti_alias_snake
from jaxkern._core.arguments import as_float, as_integers, check_implementation
from jaxkern._core.dtypes import arithmetic_dtype
from jaxkern._core.primitive import Implementation
from jaxkern.models.bigvgan.config import Architecture, Config, as_builtin, as_json
from jaxkern.models.bigvgan.network import generate
from jaxkern.models.bigvgan.weights import arrange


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
        dtype: DTypeLike | None = None,
        implementation: Implementation = None,
    ) -> Array:
        """`[B, frames, mels]` to `[B, samples]`.

        If the config has several `out_channels`, those are a third axis.

        Args:
            mel: Log-mel frames, as `mel_spectrogram` makes them.
            lengths: `[B]` counts of frames. Each clip gives what it would alone, then zeros.
            dtype: That of the arithmetic and the result, by default the weights'. To fine-tune in
                bfloat16, keep the weights in float32 and give it here. Gradients have the weights'.
            implementation: That of the activations. "xla" applies to the convolutions too.
        """
        model = Architecture(self.config)
        params = {name: jnp.asarray(value) for name, value in self.params.items()}
        model.check(params)
        if dtype is not None:
            params = {name: p.astype(parameter_dtype(name, dtype)) for name, p in params.items()}
        x = as_float("mel", mel).astype(params["conv_pre.weight"].dtype)
        check_route(implementation, x.dtype)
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
        config = json.dumps(self.config, sort_keys=True, default=as_builtin)
        return [(jax.tree_util.GetAttrKey("params"), self.params)], config

    @classmethod
    def tree_unflatten(cls, config: str, children: Any) -> "Generator":
        return cls(json.loads(config), *children)


def check_route(implementation: Implementation, dtype: DTypeLike) -> None:
    """With "ffi", raises unless the activations have their kernel on the default device."""
    check_implementation(implementation)
    if implementation == "ffi":
        probe = jax.jit(partial(anti_alias_snake, alpha=1.0, implementation="ffi"))
        probe.lower(jax.ShapeDtypeStruct((1, 1, 1), dtype))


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
    names, config = Architecture(config).shapes(), as_json(config)
    params = _draw(key, json.dumps(config), parameter_dtype("weight", dtype))
    return Generator(config, {name: params[name] for name in names})


@partial(jax.jit, static_argnums=(1, 2))
def _draw(key: Array, config: str, dtype: DTypeLike) -> dict[str, Array]:
    """Each size of draw is a kernel to compile, so parameters of about one size share the largest.
    The start of a long draw is what a short one would give."""
    model = Architecture(json.loads(config))
    shapes, params, groups = model.shapes(), {}, defaultdict(list)
    keys = jax.random.split(key, len(shapes))
    for index, (name, shape) in enumerate(shapes.items()):
        if ".act." in name:
            params[name] = jnp.full(shape, not model.log_scale, parameter_dtype(name, dtype))
        else:
            fan_in = math.prod(shapes[name.rpartition(".")[0] + ".weight"][1:])
            size = math.prod(shape)
            groups[max(size.bit_length(), 14) // 2].append((name, index, size, fan_in**-0.5))

    def uniform(key: Array, bound: Array, size: int) -> Array:
        return jax.random.uniform(key, (size,), minval=-bound, maxval=bound).astype(dtype)

    for group in groups.values():
        names, indices, sizes, bounds = zip(*group, strict=True)
        rows = jax.vmap(partial(uniform, size=max(sizes)))(
            keys[np.array(indices)], jnp.array(bounds)
        )
        flat = lax.optimization_barrier(rows.ravel())  # or XLA draws inside each slice's kernel
        for row, (name, size) in enumerate(zip(names, sizes, strict=True)):
            params[name] = flat[(start := row * max(sizes)) : start + size].reshape(shapes[name])
    return params
