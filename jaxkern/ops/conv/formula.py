"""The convolutions in plain JAX, in the forms that XLA and cuDNN run well.

XLA is slow on upsampling, and up to a hundred times too slow on a dilated kernel's gradient. So it
gets neither: upsampling folds into the outputs, and dilation becomes a second axis. A CPU keeps its
dilation, since that second axis makes its gradient up to eight times slower.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxkern._core.dtypes import arithmetic_dtype
from jaxkern._core.sharding import with_result_type
from jaxkern.ops.activations import activate, times_slope
from jaxkern.ops.conv.folding import Folding, count_lines, pad_axis, resize, to_lines
from jaxkern.ops.conv.guarded import lax_convolution
from jaxkern.ops.conv.layer import Layer, Operands, WeightGradient
from jaxkern.ops.conv.separate import after_prologue, combine
from jaxkern.ops.conv.shifts import is_short_depthwise, sum_over_taps
from jaxkern.ops.conv.window import Window
from jaxkern.ops.snake.resampling import masked

# So few channels leave tensor cores idle, so up to 8 steps are folded to make at most FOLDED. That
# adds arithmetic, which a CPU cannot spare.
NARROW, FOLDED = 64, 192
# With more padding, cuDNN leaves its Hopper kernels for ones that are half as fast.
MOST_PADDING = 13
# XLA is slow on groups, and gathers a sharded batch for them. Up to so many run one by one.
MAX_SEPARATE_GROUPS = 16


def formula(operands: Operands, layer: Layer) -> list[Array]:
    operands, layer = after_prologue(operands, layer)
    x, kernel, bias, residuals = operands[:4]
    result = layer.result(jax.typeof(x), jax.typeof(kernel))
    f: Any = partial(_convolve, layer, on_cpu=True)
    if _periods_to_fold(layer, kernel) > 1 or layer.window.dilation > 1 or _has_few_groups(layer):
        f = partial(lax.platform_dependent, cpu=f, default=partial(f, on_cpu=False))

    def on_clips(kernel: Array, bias: Array | None, *signals: Any) -> Any:
        clips = math.prod(result.shape[:-2])
        signals = jax.tree.map(lambda a: a.reshape(clips, *a.shape[x.ndim - 2 :]), signals)
        return [y.reshape(result.shape) for y in f(layer.inputs_first(kernel), bias, *signals)]

    signals = x, residuals, operands.primal, operands.segment_ids
    y, *saved = with_result_type(on_clips, result, kernel, bias, *signals)
    return [masked(y, operands.y_lengths), *saved]


def flat_formula(*operands: Array, layer: Layer, tree: Any) -> list[Array]:
    return formula(tree.unflatten(operands), layer)


def weight_gradient_formula(x: Array, g: Array, *, gradient: WeightGradient) -> list[Array]:
    layer = Layer(gradient.window, g.shape[-2], gradient.precision, gradient.groups)
    of_kernel, *of_bias = gradient.results(jax.typeof(x), jax.typeof(g))
    x = activate(x, gradient.input_activation)

    def pull_back(x: Array, g: Array) -> Array:
        zeros = jnp.zeros_like(x, shape=of_kernel.shape)
        pull = jax.vjp(lambda kernel: formula(Operands(x, kernel), layer), zeros)[1]
        return pull([g])[0].astype(gradient.dtype)

    def add_steps(g: Array) -> Array:
        return g.sum(range(g.ndim - 1), jnp.float32)

    sums = [with_result_type(add_steps, result, g) for result in of_bias]
    return [with_result_type(pull_back, of_kernel, x, g), *sums]


def _has_few_groups(layer: Layer) -> bool:
    return 1 < layer.groups <= MAX_SEPARATE_GROUPS


def _periods_to_fold(layer: Layer, kernel: Array) -> int:
    if not all(isinstance(size, int) and size > 0 for size in kernel.shape):
        return 1
    channels, window = max(kernel.shape[1:]), layer.window
    if channels > NARROW or layer.groups > 1 or window.period > 1 or window.taps == 1:
        return 1
    periods = min(2 ** int(math.log2(FOLDED / channels)), 8)
    return periods if window.dilation <= 3 * periods else 1  # or most weights would be zeros


def _convolve(
    layer: Layer,
    kernel: Array,
    bias: Array | None,
    x: Array,
    residuals: tuple[Array, ...],
    primal: Array | None,
    segment_ids: Array | None,
    *,
    on_cpu: bool,
) -> list[Array]:
    shape = x.shape[0], layer.length, kernel.shape[2]
    # XLA fuses these sums into the convolution only if no reshape comes between.
    z = _sums(layer, x, kernel, segment_ids, on_cpu)
    if layer.slope and primal is not None:
        z = times_slope(z, layer.slope.activation, resize(primal, z.shape))
    if bias is not None:
        # Its gradient is summed in float32. In the other direction, XLA cancels the conversions.
        wide = arithmetic_dtype(x.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x.dtype
        repeated = jnp.tile(bias.astype(wide), z.shape[-1] // jax.core.max_dim(shape[2], 1))
        z = z.astype(bias.dtype) + jnp.broadcast_to(repeated, z.shape).astype(bias.dtype)
    residuals = tuple(resize(residual, z.shape) for residual in residuals)
    y = combine(activate(z, layer.activation), residuals, layer.scale)
    return [resize(result.astype(x.dtype), shape) for result in [y, z][: 1 + layer.save]]


def _sums(layer: Layer, x: Array, kernel: Array, segment_ids: Array | None, on_cpu: bool) -> Array:
    """Any array that `resize` turns into z without its bias."""
    window, length = layer.window, layer.length
    if 0 in (*x.shape, *kernel.shape, length):
        return jnp.zeros_like(x, shape=(x.shape[0], length, kernel.shape[2]))
    if segment_ids is not None or is_short_depthwise(layer, kernel):
        return sum_over_taps(layer, x, kernel, segment_ids)
    if _has_few_groups(layer):
        return _group_by_group(layer, x, kernel, on_cpu)
    periods = 1 if on_cpu else _periods_to_fold(layer, kernel)
    if periods > 1 or (window.upsampling > 1 and window.dilation == 1):
        return _folded(layer, x, kernel, Folding(window, periods))

    kernel = jnp.flip(kernel, 0) if window.flipped else kernel
    if window.dilation == 1:
        return _direct(layer, x, kernel)
    # It is rare to have a period as well, so that is simply given up.
    x = pad_axis(x, 1, 0, 0, window.upsampling - 1)
    dilated = Window(window.taps, dilation=window.dilation, before=window.before)
    layer = replace(layer, window=dilated, length=length * window.stride)
    phases_are_mostly_padding = isinstance(layer.length, int) and layer.length <= window.dilation
    if on_cpu or phases_are_mostly_padding:
        z = _direct(layer, x, kernel)
    elif max(window.before, window.reach - window.before) <= MOST_PADDING:
        z = _dilated(layer, x, kernel)
    else:
        z = _by_phases(layer, x, kernel)
    if window.stride == 1:
        return z
    return resize(z, (x.shape[0], length, window.stride, kernel.shape[2]))[:, :, 0]


def _group_by_group(layer: Layer, x: Array, kernel: Array, on_cpu: bool) -> Array:
    dense = replace(layer, groups=1)
    shape = x.shape[0], layer.length, kernel.shape[2] // layer.groups
    parts = zip(jnp.split(x, layer.groups, 2), jnp.split(kernel, layer.groups, 2), strict=True)
    return jnp.concatenate([resize(_sums(dense, *part, None, on_cpu), shape) for part in parts], 2)


def _folded(layer: Layer, x: Array, kernel: Array, folding: Folding) -> Array:
    def swap_last(array: Array, outer: int, inner: int) -> Array:
        """Each group's outputs must be together in the kernel, and each step's in the result."""
        if layer.groups == 1:
            return array
        split = array.reshape(*array.shape[:2], outer, inner, kernel.shape[2] // layer.groups)
        return split.swapaxes(2, 3).reshape(array.shape)

    steps = folding.y_steps
    lines = replace(layer, window=folding.window, length=count_lines(layer.length, steps))
    folded = swap_last(folding.kernel(kernel), steps, layer.groups)
    return swap_last(_direct(lines, to_lines(x, folding.x_steps), folded), layer.groups, steps)


def _direct(layer: Layer, x: Array, kernel: Array) -> Array:
    w = layer.window
    after = (layer.length - 1) * w.stride + w.reach + 1 - w.before - x.shape[1]
    if not isinstance(after, int):  # lax takes no symbolic padding
        x, after = pad_axis(x, 1, 0, after), 0
    elif 0 < w.before - after < w.stride:  # cuDNN pads both ends alike, and no more steps result
        after = w.before
    return lax_convolution(
        x, kernel, [w.stride], [(w.before, after)], None, [w.dilation], ("NWC", "WIO", "NWC"),
        layer.groups, precision=layer.precision,
    )  # fmt: skip


def _by_phases(layer: Layer, x: Array, kernel: Array) -> Array:
    """A dilated convolution, as undilated ones down the columns of `[B, rows, dilation, C]`."""
    w = layer.window
    before, spare = divmod(w.before, w.dilation)
    x = pad_axis(x, 1, spare, 0)
    rows = count_lines(x.shape[1], w.dilation)
    after = count_lines(layer.length, w.dilation) + w.taps - 1 - before - rows
    return lax_convolution(
        resize(x, (x.shape[0], rows, w.dilation, x.shape[2])), kernel[:, None], [1, 1],
        [(before, after), (0, 0)], None, None, ("NHWC", "HWIO", "NHWC"), layer.groups,
        precision=layer.precision,
    )  # fmt: skip


_dilated = jax.custom_jvp(_direct, nondiff_argnums=(0,))


@partial(_dilated.defjvp, symbolic_zeros=True)
def _dilated_jvp(layer: Layer, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """The kernel's term goes by phases. Otherwise its transpose, the kernel's gradient, reaches
    cuDNN as a filter as long as the signal."""
    (x, kernel), (dx, d_kernel) = primals, tangents
    z, terms = _dilated(layer, x, kernel), []
    if not isinstance(dx, SymbolicZero):
        terms.append(_dilated(layer, dx, kernel))
    if not isinstance(d_kernel, SymbolicZero):
        terms.append(resize(_by_phases(layer, x, d_kernel), z.shape))
    return z, sum(terms[1:], terms[0])
