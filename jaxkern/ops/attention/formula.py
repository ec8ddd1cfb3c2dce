"""Sliding-window attention in plain JAX."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkern._core.dtypes import arithmetic_dtype
from jaxkern.ops.conv.folding import count_lines, pad_axis

# In steps. Tensor cores need a block to be long enough, and a multiple of their own tile.
LEAST_BLOCK, BLOCK_UNIT = 64, 16
MOST_BLOCKS = 4  # in a window


def attend(q: Array, k: Array, v: Array, is_seen: Array, scale: float) -> Array:
    """`[..., queries, heads, D]`, where `is_seen` is `[..., queries, keys]`. A query that sees no
    key gives zeros."""
    *leading, heads, depth = q.shape
    wide = arithmetic_dtype(q.dtype)
    grouped = q.reshape(*leading, k.shape[-2], heads // k.shape[-2], depth)
    scores = scale * jnp.einsum("...qhgd,...khd->...hgqk", grouped, k, preferred_element_type=wide)
    scores = jnp.where(is_seen[..., None, None, :, :], scores, -np.inf)
    largest = lax.stop_gradient(scores.max(-1, keepdims=True, initial=jnp.finfo(wide).min))
    weights = jnp.exp(scores - largest)
    total = weights.sum(-1, keepdims=True)
    weights = (weights / jnp.where(total == 0, 1, total)).astype(v.dtype)
    y = jnp.einsum("...hgqk,...khd->...qhgd", weights, v, preferred_element_type=wide)
    return y.astype(q.dtype).reshape(q.shape)


def attend_in_blocks(q: Array, k: Array, v: Array, window: int, scale: float) -> Array:
    """Each block of queries meets its own keys, and those of the blocks that its window reaches.

    With several blocks to a window, fewer scores are wasted, but each key is copied more often.
    """
    steps = q.shape[-3]
    if q.size == 0:
        return q
    window = min(window, steps) if isinstance(steps, int) else window
    block = _choose_block(steps, window)
    blocks = count_lines(steps, block)
    earlier = 0 if blocks == 1 else count_lines(window - 1, block)

    def in_blocks(x: Array, before: int) -> Array:
        x = pad_axis(x, -3, before * block, blocks * block - steps)
        x = x.reshape(*x.shape[:-3], before + blocks, block, *x.shape[-2:])
        shifted = [lax.slice_in_dim(x, n, n + blocks, axis=-4) for n in range(before + 1)]
        return jnp.concatenate(shifted, -3)

    shape = (*[1] * (q.ndim - 3), blocks, block, (earlier + 1) * block)
    first, query, key = (lax.broadcasted_iota(jnp.int32, shape, q.ndim + n) for n in (-3, -2, -1))
    key -= earlier * block
    is_seen = (key <= query) & (query - key < window) & (first * block + key >= 0)
    y = attend(in_blocks(q, 0), in_blocks(k, earlier), in_blocks(v, earlier), is_seen, scale)
    return lax.slice_in_dim(
        y.reshape(*q.shape[:-3], blocks * block, *q.shape[-2:]), 0, steps, axis=-3
    )


def _choose_block(steps: int, window: int) -> int:
    count = min(max((window - 1) // LEAST_BLOCK, 1), MOST_BLOCKS)
    block = max(count_lines(window - 1, count * BLOCK_UNIT), 1) * BLOCK_UNIT
    is_one_block = isinstance(steps, int) and steps < window + block
    return steps if is_one_block else block
