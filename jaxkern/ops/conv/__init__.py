"""1-D convolutions, fused with the activations and sums around them: the public functions."""

from typing import Any, cast

from jax import Array, lax
from jax.core import max_dim
from jax.typing import ArrayLike

from jaxkern._core.arguments import as_count, as_lengths
from jaxkern._core.dispatch import integers, jitted, operand
from jaxkern._core.primitive import Implementation
from jaxkern.ops.activations import ActivationLike, as_activation, weak_after
from jaxkern.ops.conv import arguments
from jaxkern.ops.conv.apply import convolve
from jaxkern.ops.conv.arguments import Padding
from jaxkern.ops.conv.folding import count_lines
from jaxkern.ops.conv.layer import Operands
from jaxkern.ops.conv.lengths import convolved_lengths, upsampled_lengths
from jaxkern.ops.conv.snake import Snake
from jaxkern.ops.conv.window import Window

_ARRAYS: dict[str, Any] = {
    "x": operand,
    "kernel": operand,
    "input_activation": arguments.activation_operand,
    "bias": operand,
    "lengths": integers,
}


@jitted(**_ARRAYS, residual=arguments.residual_operands, segment_ids=arguments.segment_operand)
def conv1d(
    x: ArrayLike,
    kernel: ArrayLike,
    *,
    input_activation: ActivationLike | Snake | None = None,
    bias: ArrayLike | None = None,
    activation: ActivationLike | None = None,
    residual: ArrayLike | tuple[ArrayLike, ...] | None = None,
    scale: float = 1.0,
    lengths: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    stride: int = 1,
    dilation: int = 1,
    padding: str | Padding = "SAME",
    groups: int = 1,
    precision: lax.PrecisionLike = None,
    implementation: Implementation = None,
) -> Array:
    """`scale * (activation(conv(input_activation(x), kernel) + bias) + residual)` in one kernel.

    `conv(x, kernel)[t]` is the sum over k of `padded[t * stride + k * dilation] @ kernel[k]`.

    Args:
        x: `[..., T, in]`.
        kernel: `[taps, in / groups, out]`, as in Flax.
        input_activation: None, one of those of `glu`, or a `Snake`. Its result is rounded to `x`'s
            dtype, and then padded with zeros.
        bias: `[out]`. It does not change the result's dtype, which is that of `x @ kernel`.
        activation: None, or one of those of `glu`.
        residual: An array of the result's shape, or a tuple of those to add. Each is converted to
            the result's dtype.
        scale: A constant.
        lengths: Integers of shape `x.shape[:-2]`, which count steps of `x`. Each row gives what its
            first `length` steps would give alone, then zeros.
        segment_ids: Integers of shape `x.shape[:-1]`, for sequences packed end to end. Each run
            of equal ones gives what it would alone. The convolution must keep the length.
        stride: The steps of `x` from one result to the next.
        dilation: The steps of `x` from one tap to the next.
        padding: "SAME" or "VALID" as in lax, "CAUSAL" for all on the left, the zeros at each end,
            or `(left, right)`. A negative count trims `x`.
        groups: The equal parts of the channels, each of which has a convolution of its own. With
            as many as inputs, the layer is depthwise.
        precision: As in JAX, for the derivatives too.
        implementation: "ffi" for the kernel, "xla" for plain JAX, None for the faster by a rule.

    >>> import jax.numpy as jnp
    >>> x, kernel = jnp.array([[1.0], [-2.0], [4.0]]), jnp.ones((2, 1, 1))
    >>> print(conv1d(x, kernel, input_activation=("leaky_relu", 0.5), padding="CAUSAL")[:, 0])
    [1. 0. 3.]
    """
    stride, dilation = as_count("stride", stride), as_count("dilation", dilation)
    groups, after = as_count("groups", groups), as_activation(activation)
    signal, weights = arguments.check_shapes(x, kernel, groups)
    steps, reach = signal.shape[-2], (weights.shape[0] - 1) * dilation
    left, right = arguments.resolve_padding(padding, signal, reach, stride)
    is_same = isinstance(padding, str) and padding == "SAME"
    growth = 0 if is_same else left + right - reach

    # `jitted` has converted these two.
    before, residuals = cast(Any, input_activation), cast(Any, residual or ())
    operands = Operands(signal, weights, bias, residuals)
    if lengths is not None:
        lengths = as_lengths(lengths, signal)
        y_lengths = convolved_lengths(lengths, steps, stride, growth)
        operands = operands._replace(x_lengths=lengths, y_lengths=y_lengths)
    if segment_ids is not None:
        arguments.check_takes_segments(stride, growth, before)
        operands = operands._replace(segment_ids=arguments.as_segment_ids(segment_ids, signal))
    y = convolve(
        operands, Window(weights.shape[0], stride, 1, dilation, left),
        max_dim(count_lines(steps + growth, stride), 0), groups=groups, input_activation=before,
        activation=after, scale=arguments.as_scale(scale),
        pads_each_clip=is_same and lengths is not None, precision=precision,
        implementation=implementation,
    )  # fmt: skip
    return weak_after([before, after], y, x, kernel, before, bias, residual)


@jitted(**_ARRAYS)
def conv_transpose1d(
    x: ArrayLike,
    kernel: ArrayLike,
    *,
    stride: int,
    input_activation: ActivationLike | Snake | None = None,
    bias: ArrayLike | None = None,
    activation: ActivationLike | None = None,
    lengths: ArrayLike | None = None,
    padding: Padding = 0,
    groups: int = 1,
    precision: lax.PrecisionLike = None,
    implementation: Implementation = None,
) -> Array:
    """Upsamples as torch's `conv_transpose1d` does: `y[stride * t + k] += x[t] @ kernel[k]`.

    Args:
        x: `[..., T, in]`.
        kernel: `[taps, in, out / groups]`, which is torch's weight with its last axis first.
        stride: The steps of the result for each step of `x`.
        bias: `[out]`. It is added to every step, including those that no tap reaches.
        padding: The steps to trim from each end, or `(left, right)`. A negative count extends.
        input_activation, activation, lengths, groups, precision, implementation: As for `conv1d`.

    Returns:
        `[..., (T - 1) * stride + taps - left - right, out]`, or no steps if `x` has none.

    >>> import jax.numpy as jnp
    >>> x, kernel = jnp.array([[1.0], [10.0]]), jnp.array([1.0, 2.0, 3.0]).reshape(3, 1, 1)
    >>> print(conv_transpose1d(x, kernel, stride=2)[:, 0])
    [ 1.  2. 13. 20. 30.]
    """
    stride, (left, right) = as_count("stride", stride), arguments.as_pair(padding)
    before, after = cast(Any, input_activation), as_activation(activation)
    groups = as_count("groups", groups)
    signal, weights = arguments.check_transposed_shapes(x, kernel, groups)
    steps, taps = signal.shape[-2], weights.shape[0]
    growth = taps - stride - left - right
    length = 0 if steps == 0 else steps * stride + growth
    arguments.check_length(length, padding, signal)

    operands = Operands(signal, weights, bias)
    if lengths is not None:
        lengths = as_lengths(lengths, signal)
        y_lengths = upsampled_lengths(lengths, steps, stride, growth)
        operands = operands._replace(x_lengths=lengths, y_lengths=y_lengths)
    y = convolve(
        operands, Window(taps, 1, stride, 1, taps - 1 - left, flipped=True), max_dim(length, 0),
        groups=groups, input_activation=before, activation=after, precision=precision,
        implementation=implementation,
    )  # fmt: skip
    return weak_after([before, after], y, x, kernel, before, bias)


def snake_conv1d(
    x: ArrayLike,
    alpha: ArrayLike,
    beta: ArrayLike | None,
    kernel: ArrayLike,
    *,
    anti_alias: bool = False,
    log_scale: bool = False,
    **options: Any,
) -> Array:
    """`conv1d(x, kernel, input_activation=Snake(alpha, beta, ...), **options)`.

    Args:
        x, kernel, options: As for `conv1d`.
        alpha, beta, anti_alias, log_scale: As for `Snake`.

    >>> import jax.numpy as jnp
    >>> x, kernel = jnp.full((3, 1), jnp.pi / 2), jnp.ones((3, 1, 1))
    >>> print(*(f"{y:.2f}" for y in snake_conv1d(x, 1.0, None, kernel)[:, 0]))
    5.14 7.71 5.14
    """
    snake = Snake(alpha, beta, log_scale=log_scale, anti_alias=anti_alias)
    return conv1d(x, kernel, input_activation=snake, **options)
