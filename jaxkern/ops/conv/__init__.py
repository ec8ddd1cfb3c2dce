"""1-D convolutions with fused epilogues: the public functions."""

from jax import Array, lax
from jax.core import max_dim
from jax.typing import ArrayLike

from jaxkern._core.arguments import as_count
from jaxkern._core.dispatch import jitted, operand
from jaxkern._core.primitive import Implementation
from jaxkern.ops.activations import weak_after
from jaxkern.ops.conv.apply import convolve
from jaxkern.ops.conv.arguments import Padding, as_pair, check_conv1d, check_length, check_shapes


@jitted(x=operand, kernel=operand, bias=operand, residual=operand)
def conv1d(
    x: ArrayLike,
    kernel: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    activation: str | None = None,
    residual: ArrayLike | None = None,
    stride: int = 1,
    dilation: int = 1,
    padding: str | Padding = "SAME",
    groups: int = 1,
    precision: lax.PrecisionLike = None,
    implementation: Implementation = None,
) -> Array:
    """`activation(conv(x, kernel) + bias) + residual` in one kernel.

    `conv(x, kernel)[t]` is the sum over k of `padded[t * stride + k * dilation] @ kernel[k]`.

    Args:
        x: `[..., T, in]`.
        kernel: `[taps, in / groups, out]`, as in Flax.
        bias: `[out]`. It does not change the result's dtype, which is that of `x @ kernel`.
        activation: None, or one of those of `glu`.
        residual: Of the result's shape. It is converted to the result's dtype.
        stride: The steps of `x` from one result to the next.
        dilation: The steps of `x` from one tap to the next.
        padding: "SAME" or "VALID" as in lax, "CAUSAL" for all on the left, the zeros at each end,
            or `(left, right)`. A negative count trims `x`.
        groups: The equal parts of the channels, each of which has a convolution of its own.
        precision: As in JAX, for the derivatives too.
        implementation: "ffi" for the kernel, "xla" for plain JAX, None for the faster by a rule.

    >>> import jax.numpy as jnp
    >>> x, kernel = jnp.array([[1.0], [2.0], [4.0]]), jnp.ones((2, 1, 1))
    >>> print(conv1d(x, kernel, padding="CAUSAL")[:, 0])
    [1. 3. 6.]
    """
    signal, weights, options = check_conv1d(
        x, kernel, activation, stride, dilation, padding, groups
    )
    y = convolve(
        signal, weights, bias, residual, **options, precision=precision,
        implementation=implementation,
    )  # fmt: skip
    return weak_after(activation, y, x, kernel, bias, residual)


@jitted(x=operand, kernel=operand, bias=operand)
def conv_transpose1d(
    x: ArrayLike,
    kernel: ArrayLike,
    *,
    stride: int,
    bias: ArrayLike | None = None,
    padding: Padding = 0,
    precision: lax.PrecisionLike = None,
    implementation: Implementation = None,
) -> Array:
    """Upsamples as torch's `conv_transpose1d` does: `y[stride * t + k] += x[t] @ kernel[k]`.

    Args:
        x: `[..., T, in]`.
        kernel: `[taps, in, out]`.
        stride: The steps of the result for each step of `x`.
        bias: `[out]`. It is added to every step, including those that no tap reaches.
        padding: The steps to trim from each end, or `(left, right)`. A negative count extends.
        precision, implementation: As for `conv1d`.

    Returns:
        `[..., (T - 1) * stride + taps - left - right, out]`, or no steps if `x` has none.

    >>> import jax.numpy as jnp
    >>> x, kernel = jnp.array([[1.0], [10.0]]), jnp.array([1.0, 2.0, 3.0]).reshape(3, 1, 1)
    >>> print(conv_transpose1d(x, kernel, stride=2)[:, 0])
    [ 1.  2. 13. 20. 30.]
    """
    stride, (left, right) = as_count("stride", stride), as_pair(padding)
    signal, weights = check_shapes(x, kernel, 1)
    steps, taps = signal.shape[-2], weights.shape[0]
    length = 0 if steps == 0 else (steps - 1) * stride + taps - left - right
    check_length(length, padding, signal)
    y = convolve(
        signal, weights, bias, length=max_dim(length, 0), before=taps - 1 - left, upsampling=stride,
        flipped=True, precision=precision, implementation=implementation,
    )  # fmt: skip
    return weak_after(None, y, x, kernel, bias)
