"""A convolution in plain JAX as a sum of shifted slices, one for each tap.

For a depthwise layer XLA fuses these into one pass, which is many times as fast as its own
convolution. For packed sequences, each slice can leave out the steps of other segments.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.core import max_dim

from jaxkern._core.dtypes import arithmetic_dtype
from jaxkern.ops.conv.folding import count_lines, pad_axis
from jaxkern.ops.conv.layer import Layer

MAX_TERMS = 64  # taps, or phases of the result. More would compile slowly


def is_short_depthwise(layer: Layer, kernel: Array) -> bool:
    taps, inputs, _ = kernel.shape
    window = layer.window
    is_static = isinstance(taps, int) and isinstance(window.before, int)
    is_short = is_static and max(taps, window.upsampling) <= MAX_TERMS
    return layer.groups > 1 and inputs == 1 and is_short


def sum_over_taps(layer: Layer, x: Array, kernel: Array, segment_ids: Array | None) -> Array:
    """`[B, steps, outputs]`, in float32 or wider if x is a float. It may have steps to spare."""
    w, is_float = layer.window, jnp.issubdtype(x.dtype, jnp.floating)
    wide = arithmetic_dtype(x.dtype) if is_float else x.dtype
    kernel = jnp.flip(kernel, 0) if w.flipped else kernel
    lines = count_lines(layer.length, w.upsampling)
    if is_elementwise := kernel.shape[1] == 1:
        x, kernel = x.astype(wide), kernel.astype(wide)
    is_joined = None if segment_ids is None else _joins(segment_ids[..., None])

    def term(tap: int, first: int) -> Array:
        steps = shifted(x, first, lines, w.stride)
        if is_joined and first != 0:
            steps = jnp.where(is_joined(first), steps, 0)
        if is_elementwise:
            return jnp.repeat(steps, kernel.shape[2] // x.shape[2], 2) * kernel[tap, None]
        return _product(layer, steps, kernel[tap], wide)

    def phase(start: int) -> Array:
        """Steps `start`, `start + upsampling` and so on."""
        places = (divmod(start + k * w.dilation - w.before, w.upsampling) for k in range(w.taps))
        terms = [term(tap, first) for tap, (first, rest) in enumerate(places) if rest == 0]
        if not terms:
            return jnp.zeros_like(x, wide, (x.shape[0], lines, kernel.shape[2]))
        return sum(terms[1:], terms[0])

    return lax.collapse(jnp.stack(list(map(phase, range(w.upsampling))), 2), 1, 3)


def _joins(ids: Array) -> Callable[[int], Array]:
    """`f(n)` says of each step whether the one n later is in its segment.

    An id may come again for another segment, so all those between must be equal too. A cumulative
    sum would tell that as well, but under `compute_on` it aborts XLA.
    """

    @cache
    def is_joined(n: int) -> Array:
        steps = ids.shape[1]
        if n < 0:
            return shifted(is_joined(-n), n, steps)
        if n == 1:
            return ids == shifted(ids, 1, steps)
        half = 1 << (n - 1).bit_length() - 1
        return is_joined(half) & shifted(is_joined(n - half), half, steps)

    return is_joined


def shifted(x: Array, first: Any, count: Any, stride: int = 1, axis: int = 1) -> Array:
    """So many steps from `first` on, with zeros outside x."""
    span = max_dim((count - 1) * stride + 1, 0)
    steps = pad_axis(x, axis, -first, first + span - x.shape[axis])
    return lax.slice_in_dim(steps, 0, span, stride, axis)


def _product(layer: Layer, x: Array, weights: Array, dtype: Any) -> Array:
    inputs, outputs = weights.shape
    x = x.reshape(*x.shape[:2], layer.groups, inputs)
    weights = weights.reshape(inputs, layer.groups, outputs // layer.groups)
    product = jnp.einsum(
        "btgi,igo->btgo", x, weights, precision=layer.precision, preferred_element_type=dtype
    )
    return lax.collapse(product, 2)
