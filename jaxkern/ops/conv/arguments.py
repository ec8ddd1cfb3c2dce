"""Checks the convolutions' shapes and options."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.core import max_dim
from jax.typing import ArrayLike

from jaxkern._core.arguments import as_array, as_count, as_integer, check_choice
from jaxkern.ops.activations import check_activation
from jaxkern.ops.conv.folding import count_lines

Padding = int | tuple[int, int]


def check_conv1d(
    x: ArrayLike,
    kernel: ArrayLike,
    activation: str | None = None,
    stride: int = 1,
    dilation: int = 1,
    padding: str | Padding = "SAME",
    groups: int = 1,
) -> tuple[Array, Array, dict[str, Any]]:
    """x, the kernel, and the options that `convolve` takes."""
    if activation is not None:
        check_activation(activation)
    stride, dilation = as_count("stride", stride), as_count("dilation", dilation)
    groups = as_count("groups", groups)
    signal, weights = check_shapes(x, kernel, groups)
    steps, reach = signal.shape[-2], (weights.shape[0] - 1) * dilation
    if isinstance(padding, str):
        check_choice("padding", padding, ("SAME", "VALID", "CAUSAL"))
        same = max_dim((count_lines(steps, stride) - 1) * stride + reach + 1 - steps, 0)
        named = {"SAME": (same // 2, same - same // 2), "VALID": (0, 0), "CAUSAL": (reach, 0)}
        left, right = named[padding]
    else:
        left, right = as_pair(padding)
        check_length(steps + left + right, padding, signal)
    length = max_dim(count_lines(steps + left + right - reach, stride), 0)
    options = {"stride": stride, "dilation": dilation, "groups": groups, "activation": activation}
    return signal, weights, {"length": length, "before": left, **options}


def check_shapes(x: ArrayLike, kernel: ArrayLike, groups: int) -> tuple[Array, Array]:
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


def as_pair(padding: Any) -> tuple[int, int]:
    pair = padding if isinstance(padding, tuple | list) else (padding, padding)
    if len(pair) != 2:
        raise ValueError(f"padding must be an integer or (left, right), got {padding!r}")
    return as_integer("padding", pair[0]), as_integer("padding", pair[1])


def check_length(length: Any, padding: Any, x: Array) -> None:
    if isinstance(length, int) and length < 0:
        raise ValueError(f"padding={padding!r} trims more steps than there are, for x {x.shape}")
