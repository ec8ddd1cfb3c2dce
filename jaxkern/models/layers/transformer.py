"""The causal transformer of Mimi and of Qwen's codecs: pre-norm layers with rotary positions, a
sliding window and a learnt scale on each branch."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkern import sliding_window_attention
from jaxkern.models.layers.module import Module

START_GAIN = 0.01


def transformer(
    m: Module, c: Any, x: Array, norm: Callable[[Module, Array], Array], mlp: Callable[..., Array]
) -> Array:
    """`c` has the config's settings. `mlp(module, x, **options)` hands those to its last layer."""
    width = x.shape[-1]
    depth = c.head_dim or width // c.num_attention_heads
    if depth % 2 or not depth:
        raise ValueError(f"rotary positions need an even head_dim, got {depth}")
    rotate = _rotation(x.shape[1], depth, c.rope_theta)
    for index in range(c.num_hidden_layers):
        layer = m / "layers" / index
        first, second = (
            (layer / f"{name}_layer_scale").get("scale", width, fill=START_GAIN, is_wide=True)
            for name in ("self_attn", "mlp")
        )
        y = _attend(layer / "self_attn", c, norm(layer / "input_layernorm", x), depth, rotate)
        x = (layer / "self_attn.o_proj").linear(y, width, has_bias=False, gain=first, residual=x)
        x = mlp(layer / "mlp", norm(layer / "post_attention_layernorm", x), gain=second, residual=x)
    return x


def project(m: Module, x: Array, **outputs: int) -> Array:
    """The results of several `Linear` layers without biases, side by side, in one product."""
    weights = [(m / name).weights(count, x.shape[-1])[0] for name, count in outputs.items()]
    return m.multiply(x, jnp.concatenate(weights))


def _attend(m: Module, c: Any, x: Array, depth: int, rotate: Callable[[Array], Array]) -> Array:
    heads, key_heads = c.num_attention_heads, c.num_key_value_heads
    qkv = project(m, x, q_proj=heads * depth, k_proj=key_heads * depth, v_proj=key_heads * depth)
    qkv = qkv.reshape(*x.shape[:2], heads + 2 * key_heads, depth)
    q, k, v = jnp.split(qkv, [heads, heads + key_heads], 2)
    y = sliding_window_attention(rotate(q), rotate(k), v, window=c.sliding_window)
    return y.reshape(*x.shape[:2], heads * depth)


def _rotation(steps: int, depth: int, base: float) -> Callable[[Array], Array]:
    """Element i of a head turns with element `i + depth / 2`."""
    speeds = 1 / np.float32(base) ** (np.arange(0, depth, 2, dtype=np.float32) / depth)
    angles = jnp.arange(steps, dtype=jnp.float32)[:, None, None, None] * speeds
    cos, sin = jnp.cos(angles), jnp.sin(angles) * np.array([[-1], [1]], np.float32)

    def rotate(x: Array) -> Array:
        halves = x.reshape(*x.shape[:-1], 2, depth // 2)
        return (halves * cos + jnp.flip(halves, -2) * sin).astype(x.dtype).reshape(x.shape)

    return rotate
