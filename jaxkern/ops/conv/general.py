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
from jaxkern._core.sharding import OutSharding
from jaxkern._core.special_arrays import formula_for
from jaxkern.ops.conv.apply import convolve
from jaxkern.ops.conv.guarded import lax_convolution
from jaxkern.ops.conv.layer import Operands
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
    if x.ndim != 3 or batch_group_count != 1 or not (result.dtype == x.dtype or widens):
        kind = "convolutions that are not 1-D, have batch groups, or change the dtype like this"
        formula_for(kind, implementation)
        return plain(x, kernel)

    x_axes, kernel_axes, y_axes = (
        (first, time, second)
        for first, second, time in lax.conv_dimension_numbers(
            x.shape, kernel.shape, dimension_numbers
        )
    )
    outputs, taps, inputs = kernel_axes
    x = x.transpose(x_axes).astype(result.dtype)
    kernel = kernel.transpose(taps, inputs, outputs).astype(result.dtype)
    stride, upsampling, dilation = (
        1 if each is None else int(each[0]) for each in (window_strides, lhs_dilation, rhs_dilation)
    )
    if isinstance(padding, str):
        span = (kernel.shape[0] - 1) * dilation + 1
        padding = lax.padtype_to_pads([x.shape[1]], [span], [stride], padding)
    before: Any = padding[0][0]
    before = before if jax.export.is_symbolic_dim(before) else int(before)
    y = convolve(
        Operands(x, kernel), Window(kernel.shape[0], stride, upsampling, dilation, before),
        result.shape[y_axes[1]], groups=int(feature_group_count), precision=precision,
        implementation=implementation,
    )  # fmt: skip
    y = broadcast_to(y.transpose(np.argsort(y_axes)), result)
    return weak_like(y, lhs, rhs) if result.weak_type else y
