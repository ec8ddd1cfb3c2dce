"""Checks the convolutions' shapes and options."""

import math
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.core import max_dim
from jax.typing import ArrayLike

from jaxkern._core.arguments import as_array, as_flag, as_integer, as_number, check_choice
from jaxkern._core.dispatch import operand
from jaxkern.ops.activations import Activation
from jaxkern.ops.conv.folding import count_lines
from jaxkern.ops.conv.kernels.anti_alias import PackedKernel
from jaxkern.ops.conv.snake import Snake

Padding = int | tuple[int, int]


def kernel_operand(name: str, value: Any) -> Any:
    return value if isinstance(value, PackedKernel) else operand(name, value)


def residual_operands(name: str, value: Any) -> tuple[Any, ...]:
    return tuple(operand(name, each) for each in (value if type(value) is tuple else [value]))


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


def check_shapes(x: ArrayLike, kernel: Any, groups: int) -> tuple[Array, Array, Array | None]:
    """x, the kernel, and any packed copy of it."""
    kernel, packed = kernel if isinstance(kernel, PackedKernel) else (kernel, None)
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
    return x, kernel, packed


def as_pair(padding: Any) -> tuple[int, int]:
    pair = padding if isinstance(padding, tuple | list) else (padding, padding)
    if len(pair) != 2:
        raise ValueError(f"padding must be an integer or (left, right), got {padding!r}")
    return as_integer("padding", pair[0]), as_integer("padding", pair[1])


def check_length(length: Any, padding: Any, x: Array) -> None:
    if isinstance(length, int) and length < 0:
        raise ValueError(f"padding={padding!r} trims more steps than there are, for x {x.shape}")
