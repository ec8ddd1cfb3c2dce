"""From any 1-D convolution of checked shapes to one that the primitive takes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxkern._core.arguments import as_addend
from jaxkern._core.broadcasting import broadcast_to
from jaxkern._core.dtypes import bias_dtype, unless_kernel_float
from jaxkern._core.precision import is_highest, resolve_precision, unless_plain_precision
from jaxkern._core.primitive import Implementation
from jaxkern._core.sharding import gathered, spec_like, spec_of
from jaxkern.ops.conv.convolution import Convolution, Window
from jaxkern.ops.conv.folding import count_lines, pad_axis
from jaxkern.ops.conv.primitive import conv_p

LIMIT = 2**30  # on the steps that a window spans or skips, since kernels count them in 32 bits


def convolve(
    x: Array,
    kernel: Array,
    bias: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    *,
    length: Any,
    before: Any,
    stride: int = 1,
    upsampling: int = 1,
    dilation: int = 1,
    flipped: bool = False,
    groups: int = 1,
    activation: str | None = None,
    precision: Any,
    implementation: Implementation,
    operation: Callable[..., Sequence[Array]] = conv_p,
) -> Array:
    """The options are those of `Window` and `Convolution`, without their restrictions.

    `operation` is called as the primitive would be, for an op that extends the convolution.
    """
    dtype = jnp.result_type(x, kernel)
    if not jnp.issubdtype(dtype, jnp.number):
        raise TypeError(f"x and kernel must hold numbers, got {x.dtype} and {kernel.dtype}")
    if activation and not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"activation={activation!r} needs a real floating result, got {dtype}")
    x, kernel = x.astype(dtype), kernel.astype(dtype)

    taps = kernel.shape[0]
    window = Window(taps, stride, upsampling, 1 if taps == 1 else dilation, before, flipped)
    # XLA gives wrong results for some pads and convolutions along an axis that is sharded.
    given = jax.typeof(x)
    x, window = _restrict(gathered(x, -2), window)
    conv = Convolution(
        window,
        length,
        resolve_precision(precision),
        groups,
        bias=bias is not None,
        activation=activation,
        residual=residual is not None,
    )
    result, operands = conv.result(jax.typeof(x), jax.typeof(kernel)), [x, kernel]
    if bias is not None:
        bias = as_addend("bias", bias, result.shape[-1:], dtype)
        operands.append(bias.astype(bias_dtype([bias], dtype, dtype)))
    if residual is not None:
        residual = as_addend("residual", residual, result.shape, dtype)
        operands.append(broadcast_to(gathered(residual, -2).astype(dtype), result))
    uncovered = _uncovered(conv, kernel)
    (y,) = operation(*operands, conv=conv, implementation=implementation, uncovered=uncovered)
    y = gathered(y, -2)
    if spec_of(given)[-2]:
        y = jax.reshard(y, given.sharding.update(spec=jax.P(*spec_like(given, y.shape))))
    return y


def _restrict(x: Array, w: Window) -> tuple[Array, Window]:
    """Rearranges x for the rare windows that `Window` does not allow."""
    if w.upsampling > 1 and (w.stride > 1 or math.gcd(w.upsampling, w.dilation) > 1):
        x = pad_axis(x, -2, 0, 0, w.upsampling - 1)
        return _restrict(x, replace(w, upsampling=1))
    if not isinstance(w.before, int) and w.upsampling == 1:  # a symbol cannot be an attribute
        x = pad_axis(x, -2, w.before, 0)
        return _restrict(x, replace(w, before=0))
    if (factor := math.gcd(w.stride, w.dilation)) > 1:  # only one step in so many is ever read
        x = x[..., -w.before % factor :: factor, :]
        before = count_lines(w.before, factor)
        w = replace(w, stride=w.stride // factor, dilation=w.dilation // factor, before=before)
    return x, w


def _uncovered(conv: Convolution, kernel: Array) -> str | None:
    w = conv.window
    if conv.groups > 1:
        return "groups"
    if not all(isinstance(size, int) for size in kernel.shape):
        return "a kernel of symbolic shape"
    if w.reach + abs(w.before) + w.period > LIMIT:
        return f"a window of more than {LIMIT} steps"
    if other := unless_kernel_float(kernel.dtype) or unless_plain_precision(conv.precision):
        return other
    is_exact = is_highest(conv.precision) and kernel.dtype == jnp.float32
    return 'float32 at precision="highest"' if is_exact else None
