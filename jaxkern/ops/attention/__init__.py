"""Causal attention over a sliding window."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.typing import ArrayLike

from jaxkern._core.arguments import as_count, as_float, as_number
from jaxkern._core.dispatch import jitted, operand
from jaxkern._core.dtypes import weak_like
from jaxkern._core.primitive import KernelPrimitive
from jaxkern._core.sharding import result_type, spec_of, with_result_type
from jaxkern.ops.attention.formula import attend_in_blocks


@jitted(q=operand, k=operand, v=operand)
def sliding_window_attention(
    q: ArrayLike, k: ArrayLike, v: ArrayLike, *, window: int, scale: float | None = None
) -> Array:
    """`softmax(scale * q @ k.T) @ v`, where step t sees steps `t - window + 1` to t.

    Its time and memory are linear in T. Under `streaming` it keeps a ring of keys and values.

    Args:
        q: `[..., T, heads, D]`.
        k, v: `[..., T, key_heads, D]`. If they have fewer heads, adjacent heads of `q` share one.
        window: The most steps that one step sees, with itself.
        scale: A constant. None means `D ** -0.5`.

    Returns:
        An array of `q`'s shape, in the dtype that the three promote to.

    >>> q, v = jnp.zeros((4, 1, 1)), jnp.array([2.0, 4.0, 6.0, 10.0]).reshape(4, 1, 1)
    >>> print(sliding_window_attention(q, q, v, window=2).ravel())
    [2. 3. 5. 8.]
    """
    arrays = [as_float(name, array) for name, array in zip("qkv", (q, k, v), strict=True)]
    _check_shapes(*(array.shape for array in arrays))
    dtype, depth = jnp.result_type(*arrays), arrays[0].shape[-1]
    scale = max(depth, 1) ** -0.5 if scale is None else as_number("scale", scale)
    if math.isinf(scale):
        raise ValueError(f"scale must be finite, got {scale}")
    arrays, window = [array.astype(dtype) for array in arrays], as_count("window", window)
    (y,) = attention_p(*arrays, window=window, scale=scale, implementation="xla")
    return weak_like(y, q, k, v)


def _check_shapes(q: tuple[Any, ...], k: tuple[Any, ...], v: tuple[Any, ...]) -> None:
    if len(q) < 3:
        raise ValueError(f"q must have shape [..., T, heads, D], got {q}")
    if k != v or len(k) != len(q) or (k[:-2], k[-1]) != (q[:-2], q[-1]):
        raise ValueError(
            f"k and v must have one shape, which is q's {q} but for the heads; got {k} and {v}"
        )
    if k[-2] == 0 or q[-2] % k[-2]:
        raise ValueError(f"q's {q[-2]} heads must be a multiple of the {k[-2]} of k and v")


def _results(*avals: ShapedArray, **_: Any) -> list[ShapedArray]:
    return [result_type(avals, avals[0].shape, avals[0].dtype, spec_of(avals[0]))]


def _formula(*qkv: Array, window: int, scale: float) -> list[Array]:
    (result,) = _results(*map(jax.typeof, qkv))
    return [with_result_type(partial(attend_in_blocks, window=window, scale=scale), result, *qkv)]


# Whole clips have no kernel, so only `streaming` sees this.
attention_p = KernelPrimitive(
    "sliding_window_attention", formula=_formula, results=_results, version=None
)
