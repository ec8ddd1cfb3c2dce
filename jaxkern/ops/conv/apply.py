"""From any 1-D convolution of checked shapes to one that the primitive takes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxkern._core.arguments import as_addend, as_float
from jaxkern._core.broadcasting import broadcast_to
from jaxkern._core.dtypes import bias_dtype, unless_kernel_float
from jaxkern._core.precision import is_highest, resolve_precision, unless_plain_precision
from jaxkern._core.primitive import Implementation
from jaxkern._core.sharding import gathered, spec_like, spec_of
from jaxkern.ops.activations import Activation
from jaxkern.ops.conv import derivatives as derivatives
from jaxkern.ops.conv.depthwise import apply_depthwise
from jaxkern.ops.conv.folding import count_lines, pad_axis
from jaxkern.ops.conv.kernels import depthwise
from jaxkern.ops.conv.layer import Layer, Operands, SnakeForm
from jaxkern.ops.conv.lengths import same_padding_range, shift_for_same_padding
from jaxkern.ops.conv.primitive import apply_layer
from jaxkern.ops.conv.separate import after_prologue
from jaxkern.ops.conv.snake import Snake
from jaxkern.ops.conv.window import Window
from jaxkern.ops.snake.arguments import as_parameter

LIMIT = 2**30  # on the steps that a window spans or skips, since kernels count them in 32 bits


def convolve(
    operands: Operands,
    window: Window,
    length: Any,
    *,
    implementation: Implementation,
    **options: Any,
) -> Array:
    """The arguments are those of `prepare_layer`."""
    given = jax.typeof(operands.x)
    operands, layer = prepare_layer(
        operands, window, length, implementation=implementation, **options
    )
    if implementation != "xla" and _is_depthwise(operands, layer):
        y = apply_depthwise(*_with_one_output_each(operands, layer), implementation)
    else:
        (y,) = apply_layer(operands, layer, implementation, uncovered(operands, layer))
    y = gathered(y, -2)
    if spec_of(given)[-2]:
        y = jax.reshard(y, given.sharding.update(spec=jax.P(*spec_like(given, y.shape))))
    return y


def prepare_layer(
    operands: Operands,
    window: Window,
    length: Any,
    *,
    groups: int = 1,
    input_activation: Activation | Snake | None = None,
    activation: Activation | None = None,
    scale: float = 1.0,
    pads_each_clip: bool = False,
    precision: Any,
    implementation: Implementation,
) -> tuple[Operands, Layer]:
    """The arguments are those of `Layer`, in any dtypes and with any window.

    Args:
        pads_each_clip: Whether the padding is "SAME" for each clip's own length.
    """
    x = as_float("x", operands.x) if input_activation else operands.x
    dtype = _check_dtype(x, operands.kernel, activation, scale)
    window = replace(window, dilation=1) if window.taps == 1 else window
    layer = Layer(
        window, length, resolve_precision(precision), groups, activation=activation, scale=scale
    )
    # XLA gives wrong results for some pads and convolutions along an axis that is sharded.
    operands = operands._replace(x=gathered(x, -2))
    operands, layer = _with_input_activation(operands, layer, input_activation, implementation)

    # x must be activated before it is converted or rearranged.
    least, most = same_padding_range(window)
    shifts = pads_each_clip and least < most
    if shifts or x.dtype != dtype or not is_allowed(window):
        lengths = operands.x_lengths
        operands, layer = after_prologue(operands, layer)
        signal = operands.x.astype(dtype)
        if shifts:
            signal = shift_for_same_padding(signal, lengths, window)
        signal, window = _restrict(signal, replace(window, before=least) if shifts else window)
        operands, layer = operands._replace(x=signal), replace(layer, window=window)

    kernel = operands.kernel.astype(dtype)
    result = layer.result(jax.typeof(operands.x), jax.typeof(kernel))
    operands = operands._replace(
        x=operands.x.astype(dtype),
        kernel=kernel,
        packed=operands.packed if operands.kernel.dtype == dtype else None,
        bias=_as_bias(operands.bias, result),
        residuals=_as_residuals(operands.residuals, result),
    )
    return operands, layer


def _check_dtype(x: Array, kernel: Array, activation: Activation | None, scale: float) -> Any:
    dtype = jnp.result_type(x, kernel)
    if not jnp.issubdtype(dtype, jnp.number):
        raise TypeError(f"x and kernel must hold numbers, got {x.dtype} and {kernel.dtype}")
    if activation and not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"activation={activation.name!r} needs a real floating result, got {dtype}")
    if scale != 1 and not jnp.issubdtype(dtype, jnp.inexact):
        raise TypeError(f"scale={scale} needs a floating result, got {dtype}")
    return dtype


def _with_input_activation(
    operands: Operands,
    layer: Layer,
    given: Activation | Snake | None,
    implementation: Implementation,
) -> tuple[Operands, Layer]:
    if not isinstance(given, Snake):
        return operands, replace(layer, input_activation=given)

    def per_channel(name: str, value: ArrayLike) -> Array:
        return jnp.broadcast_to(as_parameter(name, value, operands.x, -1), operands.x.shape[-1:])

    alpha = per_channel("alpha", given.alpha)
    beta = alpha if given.beta is None else per_channel("beta", given.beta)
    form = SnakeForm(given.anti_alias, given.log_scale, implementation)
    return operands._replace(alpha=alpha, beta=beta), replace(layer, input_activation=form)


def _as_bias(bias: ArrayLike | None, y: Any) -> Array | None:
    if bias is None:
        return None
    bias = as_addend("bias", bias, y.shape[-1:], y.dtype)
    return bias.astype(bias_dtype([bias], y.dtype, y.dtype))


def _as_residuals(residuals: Sequence[ArrayLike], y: Any) -> tuple[Array, ...]:
    checked = (as_addend("residual", residual, y.shape, y.dtype) for residual in residuals)
    return tuple(broadcast_to(gathered(each, -2).astype(y.dtype), y) for each in checked)


def is_allowed(w: Window) -> bool:
    """Whether `Window` allows it. A symbol cannot be a kernel's attribute."""
    is_symbolic = not isinstance(w.before, int) and w.upsampling == 1
    return min(w.stride, w.upsampling) == math.gcd(w.period, w.dilation) == 1 and not is_symbolic


def _restrict(x: Array, w: Window) -> tuple[Array, Window]:
    """Rearranges x for the rare windows that are not allowed."""
    if w.upsampling > 1 and (w.stride > 1 or math.gcd(w.upsampling, w.dilation) > 1):
        x = pad_axis(x, -2, 0, 0, w.upsampling - 1)
        return _restrict(x, replace(w, upsampling=1))
    if not isinstance(w.before, int) and w.upsampling == 1:
        x = pad_axis(x, -2, w.before, 0)
        return _restrict(x, replace(w, before=0))
    if (factor := math.gcd(w.stride, w.dilation)) > 1:  # only one step in so many is ever read
        x = x[..., -w.before % factor :: factor, :]
        before = count_lines(w.before, factor)
        w = replace(w, stride=w.stride // factor, dilation=w.dilation // factor, before=before)
    return x, w


def _is_depthwise(operands: Operands, layer: Layer) -> bool:
    """Whether its kernels can take it. They multiply in float32, which suits any precision."""
    kernel = operands.kernel
    return (
        layer.groups > 1
        and all(isinstance(size, int) for size in (*kernel.shape, layer.window.before))
        and kernel.shape[1] == 1
        and not (unless_kernel_float(kernel.dtype) or unless_plain_precision(layer.precision))
        and depthwise.takes(layer.window, operands.x.shape[-2], layer.length, kernel.shape[2])
    )


def _with_one_output_each(operands: Operands, layer: Layer) -> tuple[Operands, Layer]:
    """The depthwise kernels have neither a channel multiplier nor an anti-aliased Snake."""
    outputs, inputs = operands.kernel.shape[2], operands.x.shape[-1]
    if outputs != inputs or (layer.snake and layer.snake.anti_alias):
        operands, layer = after_prologue(operands, layer)
    x = operands.x
    if outputs != inputs:
        x = lax.collapse(jnp.broadcast_to(x[..., None], (*x.shape, outputs // inputs)), -2)
    return operands._replace(x=x, packed=None), replace(layer, groups=outputs)


def uncovered(operands: Operands, layer: Layer) -> str | None:
    """What the dense kernels cannot take, if anything. Of the kernel it needs only the type."""
    w, kernel = layer.window, operands.kernel
    if operands.segment_ids is not None:
        return "segment_ids, unless it is depthwise"
    if not all(isinstance(size, int) for size in kernel.shape):
        return "a kernel of symbolic shape"
    if w.reach + abs(w.before) + w.period > LIMIT:
        return f"a window of more than {LIMIT} steps"
    if other := unless_kernel_float(kernel.dtype) or unless_plain_precision(layer.precision):
        return other
    is_exact = is_highest(layer.precision) and kernel.dtype == jnp.float32
    return 'float32 at precision="highest"' if is_exact else None
