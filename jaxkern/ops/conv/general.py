"""The drop-in for `lax.conv_general_dilated`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxkern._core.arguments import as_array
from jaxkern._core.broadcasting import broadcast_to
from jaxkern._core.dispatch import jitted, operand
from jaxkern._core.dtypes import HALF_FLOATS, weak_like
from jaxkern._core.primitive import Implementation
from jaxkern._core.sharding import OutSharding, gathered
from jaxkern._core.special_arrays import formula_for
from jaxkern.ops.conv.apply import convolve
from jaxkern.ops.conv.folding import pad_axis
from jaxkern.ops.conv.guarded import lax_convolution
from jaxkern.ops.conv.layer import Operands
from jaxkern.ops.conv.shifts import shifted
from jaxkern.ops.conv.window import Window


@jitted(lhs=operand, rhs=operand)
def conv_general_dilated(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: OutSharding = None,
    *,
    implementation: Implementation = None,
) -> Array:
    """`lax.conv_general_dilated`, with 1-D convolutions on `conv1d`'s kernels and the rest on lax.

    A convolution is 1-D if its kernel has several taps along just one axis, as `(5, 1)` has.

    Pass it to Flax: `nnx.Conv(..., conv_general_dilated=jaxkern.conv_general_dilated)`. Layouts
    other than Flax's, `("NWC", "WIO", "NWC")`, cost a transpose.

    Args:
        lhs, rhs, window_strides, padding, lhs_dilation, rhs_dilation, dimension_numbers,
            feature_group_count, batch_group_count, precision, preferred_element_type,
            out_sharding: As in lax.
        implementation: As for `conv1d`.

    >>> print(conv_general_dilated(jnp.ones((1, 1, 4)), jnp.ones((1, 1, 3)), [1], "SAME"))
    [[[2. 3. 3. 2.]]]
    """
    x, kernel = as_array("lhs", lhs), as_array("rhs", rhs)

    def plain(x: Array, kernel: Array) -> Array:
        return lax_convolution(
            x, kernel, window_strides, padding, lhs_dilation, rhs_dilation, dimension_numbers,
            feature_group_count, batch_group_count, precision, preferred_element_type, out_sharding,
        )  # fmt: skip

    (result,) = jax.make_jaxpr(plain)(x, kernel).out_avals  # lax checks the arguments
    widens = x.dtype in HALF_FLOATS and result.dtype == jnp.float32
    numbers = lax.conv_dimension_numbers(x.shape, kernel.shape, dimension_numbers)
    taps = [kernel.shape[axis] for axis in numbers.rhs_spec[2:]]
    time = _find_time(taps)
    if time is None or batch_group_count != 1 or not (result.dtype == x.dtype or widens):
        kind = "convolutions that are not 1-D, have batch groups, or change the dtype like this"
        formula_for(kind, implementation)
        return plain(x, kernel)

    windows = _windows(x, numbers, taps, window_strides, padding, lhs_dilation, rhs_dilation)
    x_axes, kernel_axes, y_axes = (_time_last(axes, time) for axes in numbers)
    for index, window in enumerate(windows):
        if index != time:
            length = result.shape[numbers.out_spec[2 + index]]
            x = _resample(x, numbers.lhs_spec[2 + index], window, length)
    x = x.transpose(x_axes).astype(result.dtype)
    # In one transpose, which for Flax's layout is none. Offloaded to the host, two abort XLA.
    kernel = kernel.transpose([*kernel_axes[1:], kernel_axes[0]]).astype(result.dtype)
    kernel = kernel.squeeze(range(kernel.ndim - 3))
    y = convolve(
        Operands(x, kernel), windows[time], result.shape[y_axes[-2]],
        groups=int(feature_group_count), precision=precision, implementation=implementation,
    )  # fmt: skip
    y = broadcast_to(y.transpose(np.argsort(y_axes)), result)
    return weak_like(y, lhs, rhs) if result.weak_type else y


def _find_time(taps: Sequence[Any]) -> int | None:
    """Which spatial axis the taps lie along, if that is only one."""
    axes = [index for index, size in enumerate(taps) if size != 1 or len(taps) == 1]
    return axes[0] if len(axes) == 1 else None


def _time_last(axes: Sequence[int], time: int) -> list[int]:
    """From lax's order of an array's axes to ours. The other spatial axes join the batch."""
    first, second, *spatial = axes
    return [first, *spatial[:time], *spatial[time + 1 :], spatial[time], second]


def _windows(
    x: Array, numbers: Any, taps: Sequence[Any], strides: Any, padding: Any, *dilations: Any
) -> list[Window]:
    """One for each spatial axis, from lax's arguments."""
    strides, upsamplings, spacings = (
        [1] * len(taps) if each is None else list(map(int, each)) for each in (strides, *dilations)
    )
    if isinstance(padding, str):
        sizes = [x.shape[axis] for axis in numbers.lhs_spec[2:]]
        spans = [(n - 1) * spacing + 1 for n, spacing in zip(taps, spacings, strict=True)]
        padding = lax.padtype_to_pads(sizes, spans, strides, padding)
    befores: list[Any] = [n if jax.export.is_symbolic_dim(n) else int(n) for n, _ in padding]
    return list(map(Window, taps, strides, upsamplings, spacings, befores))


def _resample(x: Array, axis: int, w: Window, length: Any) -> Array:
    """All that a convolution does along an axis with one tap."""
    if w.before == 0 and w.period == 1 and length == x.shape[axis]:
        return x
    spread = pad_axis(gathered(x, axis), axis, 0, 0, w.upsampling - 1)
    return shifted(spread, -w.before, length, w.stride, axis)
