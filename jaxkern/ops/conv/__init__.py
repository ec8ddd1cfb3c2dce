"""1-D convolutions with fused epilogues: the public functions and their checks."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.core import max_dim
from jax.typing import ArrayLike

from jaxkern._core.arguments import as_array, as_count, as_integer, check_choice
from jaxkern._core.dispatch import jitted, operand
from jaxkern._core.primitive import Implementation
from jaxkern.ops.activations import check_activation, weak_after
from jaxkern.ops.conv.apply import convolve
from jaxkern.ops.conv.folding import count_lines

Padding = int | tuple[int, int]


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
        activation: None, "sigmoid", "gelu_erf", "gelu_tanh", "silu" or "relu".
        residual: Of the result's shape. It is converted to the result's dtype.
        stride: The steps of `x` from one result to the next.
        dilation: The steps of `x` from one tap to the next.
        padding: "SAME" or "VALID" as in lax, "CAUSAL" for all on the left, the zeros at each end,
            or `(left, right)`. A negative count trims `x`.
        groups: The equal parts of the channels, each of which has a convolution of its own.
        precision: As in JAX, for the derivatives too.
        implementation: "ffi" for the kernel, "xla" for plain JAX, None for the faster by a rule.

    >>> x, kernel = jnp.array([[1.0], [2.0], [4.0]]), jnp.ones((2, 1, 1))
    >>> print(conv1d(x, kernel, padding="CAUSAL")[:, 0])
    [1. 3. 6.]
    """
    if activation is not None:
        check_activation(activation)
    stride, dilation = as_count("stride", stride), as_count("dilation", dilation)
    groups = as_count("groups", groups)
    signal, weights = _check_shapes(x, kernel, groups)
    steps, reach = signal.shape[-2], (weights.shape[0] - 1) * dilation
    if isinstance(padding, str):
        check_choice("padding", padding, ("SAME", "VALID", "CAUSAL"))
        same = max_dim((count_lines(steps, stride) - 1) * stride + reach + 1 - steps, 0)
        named = {"SAME": (same // 2, same - same // 2), "VALID": (0, 0), "CAUSAL": (reach, 0)}
        left, right = named[padding]
    else:
        left, right = _as_pair(padding)
        _check_length(steps + left + right, padding, signal)
    length = max_dim(count_lines(steps + left + right - reach, stride), 0)
    y = convolve(
        signal, weights, bias, residual, length=length, before=left, stride=stride,
        dilation=dilation, groups=groups, activation=activation, precision=precision,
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

    >>> x, kernel = jnp.array([[1.0], [10.0]]), jnp.array([1.0, 2.0, 3.0]).reshape(3, 1, 1)
    >>> print(conv_transpose1d(x, kernel, stride=2)[:, 0])
    [ 1.  2. 13. 20. 30.]
    """
    stride, (left, right) = as_count("stride", stride), _as_pair(padding)
    signal, weights = _check_shapes(x, kernel, 1)
    steps, taps = signal.shape[-2], weights.shape[0]
    length = 0 if steps == 0 else (steps - 1) * stride + taps - left - right
    _check_length(length, padding, signal)
    y = convolve(
        signal, weights, bias, length=max_dim(length, 0), before=taps - 1 - left, upsampling=stride,
        flipped=True, precision=precision, implementation=implementation,
    )  # fmt: skip
    return weak_after(None, y, x, kernel, bias)


def _check_shapes(x: ArrayLike, kernel: ArrayLike, groups: int) -> tuple[Array, Array]:
    x, kernel = as_array("x", x), as_array("kernel", kernel)
    if jnp.ndim(x) < 2:
        raise ValueError(f"x must be [..., T, in], got shape {x.shape}")
    if kernel.ndim != 3 or kernel.shape[0] == 0:
        raise ValueError(f"kernel must be [taps, in, out] with a tap or more, got {kernel.shape}")
    if x.shape[-1] != groups * kernel.shape[1]:
        inputs = "in" if groups == 1 else f"in / {groups}"
        raise ValueError(
            f"x {x.shape} must be [..., T, in], with its channels last, and kernel {kernel.shape} "
            f"must be [taps, {inputs}, out]"
        )
    if kernel.shape[2] % groups:
        raise ValueError(f"groups={groups} must divide the outputs of kernel {kernel.shape}")
    return x, kernel


def _as_pair(padding: Any) -> tuple[int, int]:
    pair = padding if isinstance(padding, tuple | list) else (padding, padding)
    if len(pair) != 2:
        raise ValueError(f"padding must be an integer or (left, right), got {padding!r}")
    return as_integer("padding", pair[0]), as_integer("padding", pair[1])


def _check_length(length: Any, padding: Any, x: Array) -> None:
    if isinstance(length, int) and length < 0:
        raise ValueError(f"padding={padding!r} trims more steps than there are, for x {x.shape}")
