"""Checks the convolutions' shapes and options."""

import math
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import max_dim
from jax.typing import ArrayLike

from jaxkern._core.arguments import (
    as_array,
    as_flag,
    as_integer,
    as_integers,
    as_number,
    check_choice,
)
from jaxkern._core.dispatch import operand
from jaxkern._core.sharding import gathered
from jaxkern.ops.activations import Activation
from jaxkern.ops.conv.folding import count_lines
from jaxkern.ops.conv.layer import swap_channels
from jaxkern.ops.conv.snake import Snake

Padding = int | tuple[int, int]


def residual_operands(name: str, value: Any) -> tuple[Any, ...]:
    return tuple(operand(name, each) for each in (value if type(value) is tuple else [value]))


def segment_operand(name: str, value: Any) -> Any:
    """`jit` would cut NumPy's 64-bit ids to 32 bits, which can make two of them equal."""
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "iu" or value.itemsize <= 4:
        return operand(name, value)
    return np.unique(value, return_inverse=True)[1].astype(np.int32).reshape(value.shape)


def activation_operand(name: str, value: Any) -> Activation | Snake:
    """Either is a pytree, so `jit` finds a Snake's arrays in it, and compiles for all the rest."""
    if not isinstance(value, Snake):
        return Activation.checked(value, name)
    return replace(
        value,
        alpha=operand("alpha", value.alpha),
        beta=None if value.beta is None else operand("beta", value.beta),
        log_scale=as_flag("log_scale", value.log_scale),
        anti_alias=as_flag("anti_alias", value.anti_alias),
    )


def as_scale(value: Any) -> float:
    if math.isinf(scale := as_number("scale", value)):
        raise ValueError(f"scale must be finite, got {scale}")
    return scale


def resolve_padding(padding: str | Padding, x: Array, reach: int, stride: int) -> tuple[Any, Any]:
    """The zeros on the left and on the right, for a window that spans `reach + 1` steps."""
    steps = x.shape[-2]
    if not isinstance(padding, str):
        left, right = as_pair(padding)
        check_length(steps + left + right, padding, x)
        return left, right
    check_choice("padding", padding, ("SAME", "VALID", "CAUSAL"))
    same = max_dim((count_lines(steps, stride) - 1) * stride + reach + 1 - steps, 0)
    return {"SAME": (same // 2, same - same // 2), "VALID": (0, 0), "CAUSAL": (reach, 0)}[padding]


def check_shapes(x: ArrayLike, kernel: Any, groups: int) -> tuple[Array, Array]:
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


def check_transposed_shapes(x: ArrayLike, kernel: Any, groups: int) -> tuple[Array, Array]:
    """x, and the kernel in `conv1d`'s form."""
    x, kernel = check_shapes(x, kernel, 1)
    if x.shape[-1] % groups:
        raise ValueError(f"groups={groups} must divide the inputs of kernel {kernel.shape}")
    if groups == 1:
        return x, kernel
    # A sharding survives the rearrangement only if it is that of a depthwise layer's channels.
    kernel = gathered(kernel if kernel.shape[1] == groups else gathered(kernel, 1), 2)
    return x, swap_channels(kernel.mT, groups)


def check_takes_segments(stride: int, growth: Any, input_activation: Any) -> None:
    if stride != 1 or growth != 0:
        raise ValueError(
            "segment_ids needs a convolution that keeps the length: a stride of 1, and padding "
            'that is "SAME", "CAUSAL" or adds up to (taps - 1) * dilation'
        )
    if isinstance(input_activation, Snake) and input_activation.anti_alias:
        raise ValueError("an anti-aliased Snake would mix the sequences that segment_ids marks")


def as_segment_ids(value: ArrayLike, x: Array) -> Array:
    """As int32, and whole along time."""
    ids = as_integers("segment_ids", value)
    if ids.shape != x.shape[:-1]:
        raise ValueError(
            f"segment_ids must have shape {x.shape[:-1]} for x {x.shape}, got {ids.shape}"
        )
    ids = gathered(ids, -1)
    if ids.dtype.itemsize > 4:  # so number the runs instead
        return jnp.cumsum(ids != jnp.roll(ids, 1, -1), -1, jnp.int32)
    return ids.astype(jnp.int32)


def as_pair(padding: Any) -> tuple[int, int]:
    pair = padding if isinstance(padding, tuple | list) else (padding, padding)
    if len(pair) != 2:
        raise ValueError(f"padding must be an integer or (left, right), got {padding!r}")
    return as_integer("padding", pair[0]), as_integer("padding", pair[1])


def check_length(length: Any, padding: Any, x: Array) -> None:
    if isinstance(length, int) and length < 0:
        raise ValueError(f"padding={padding!r} trims more steps than there are, for x {x.shape}")
