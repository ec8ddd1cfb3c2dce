"""The generator's convolutions, rearranged into shapes that cuDNN runs well.

Signals are `[B, T, C]`, so consecutive steps become one step of more channels at no cost. Weights
are `[outputs, inputs, width]`.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxkern._core.sharding import with_result_type
from jaxkern.models.bigvgan.config import Convolution

# So few channels leave tensor cores idle, so steps are grouped to make at most GROUPED. That adds
# arithmetic, which a CPU cannot spare.
NARROW, GROUPED = 64, 192
# With more padding, cuDNN leaves its Hopper kernels for ones that are half as fast.
MOST_PADDING = 13


def convolve(
    layer: Convolution, params: dict[str, Array], x: Array, residual: Array | None = None
) -> Array:
    """`layer` applied to `x`, plus `residual`. The result is sharded like `x`."""
    weight = params[f"{layer.name}.weight"]
    bias = params[f"{layer.name}.bias"] if layer.has_bias else None
    f = partial(_convolve, layer, grouped=False)
    if not layer.rate and layer.inputs <= NARROW:
        f = partial(lax.platform_dependent, cpu=f, default=partial(f, grouped=True))
    return with_result_type(f, jax.typeof(x), x, weight, bias, residual)


def _convolve(
    layer: Convolution,
    x: Array,
    weight: Array,
    bias: Array | None,
    residual: Array | None,
    *,
    grouped: bool,
) -> Array:
    batch, length, channels = x.shape
    if layer.rate:
        extra = 0 if length == 0 else layer.extra_steps
        y = _centred(_resize(x, (batch, length + extra, channels)), _polyphase(weight, layer.rate))
        length = length * layer.rate + extra
    elif grouped:
        steps = 2 ** int(math.log2(GROUPED / channels))
        groups = _resize(x, (batch, (length + steps - 1) // steps, steps * channels))
        y = _centred(groups, _grouped(weight, layer.dilation, steps))
    elif layer.dilation == 1:
        y = _centred(x, weight)
    elif layer.dilation * (layer.width // 2) <= MOST_PADDING:
        y = _dilated(x, weight, layer.dilation)
    else:
        y = _by_phases(x, weight, layer.dilation)

    # XLA fuses these sums into the convolution only if no reshape comes between.
    if bias is not None:
        y += lax.broadcast_to_rank(jnp.tile(bias, y.shape[-1] // layer.outputs), y.ndim)
    if residual is not None:
        y += _resize(residual, y.shape)
    return _resize(y, (batch, length, layer.outputs))


def _resize(x: Array, shape: tuple[int, ...]) -> Array:
    """Reshapes each clip, which loses its end or gains zeros there if the sizes differ."""
    size, wanted = math.prod(x.shape[1:]), math.prod(shape[1:])
    edges = [(0, 0, 0), (0, wanted - size, 0)]
    return lax.pad(x.reshape(shape[0], size), jnp.zeros((), x.dtype), edges).reshape(shape)


def _centred(x: Array, weight: Array, dilation: int = 1) -> Array:
    padding, layout = [(dilation * (weight.shape[2] // 2),) * 2], ("NWC", "OIW", "NWC")
    return lax.conv_general_dilated(x, weight, [1], padding, None, [dilation], layout)


def _polyphase(weight: Array, rate: int) -> Array:
    """From a transposed convolution's `[inputs, outputs, width]`, one that makes `rate` steps."""
    inputs, outputs, width = weight.shape
    before = (width - rate) // 2
    after = width - rate - before
    reach = -(-after // rate)
    taps = jnp.pad(weight, [(0, 0), (0, 0), (reach * rate - before, reach * rate - after)])
    taps = jnp.flip(taps.reshape(inputs, outputs, -1, rate), 2)
    return taps.transpose(3, 1, 0, 2).reshape(rate * outputs, inputs, -1)


def _grouped(weight: Array, dilation: int, steps: int) -> Array:
    """The undilated weight that does the same to groups of `steps`: a shifted copy for each."""
    outputs, inputs, width = weight.shape
    spare = -(dilation * (width // 2)) % steps
    edges = [(0, 0, 0), (0, 0, 0), (spare, spare + steps, dilation - 1)]
    row = lax.pad(weight, jnp.zeros((), weight.dtype), edges)
    # Copies of a row, read back in rows that are one shorter, each start one step later.
    rows = jnp.tile(row, steps)[..., :-steps].reshape(outputs, inputs, steps, -1, steps)
    return rows.transpose(2, 0, 4, 1, 3).reshape(steps * outputs, steps * inputs, -1)


def _by_phases(x: Array, weight: Array, dilation: int) -> Array:
    """A dilated convolution, as undilated ones down the columns of `[B, rows, dilation, C]`."""
    batch, length, channels = x.shape
    phases = _resize(x, (batch, (length + dilation - 1) // dilation, dilation, channels))
    padding, layout = [(weight.shape[2] // 2,) * 2, (0, 0)], ("NHWC", "OIHW", "NHWC")
    return lax.conv_general_dilated(phases, weight[..., None], [1, 1], padding, None, None, layout)


_dilated = jax.custom_jvp(_centred, nondiff_argnums=(2,))


@partial(_dilated.defjvp, symbolic_zeros=True)
def _dilated_jvp(dilation: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """The weight's term goes by phases. Otherwise its transpose, the weight's gradient, reaches
    cuDNN as a filter as long as the signal, and takes ten times as long."""
    (x, weight), (dx, dweight) = primals, tangents
    y, terms = _dilated(x, weight, dilation), []
    if not isinstance(dx, SymbolicZero):
        terms.append(_dilated(dx, weight, dilation))
    if not isinstance(dweight, SymbolicZero):
        terms.append(_resize(_by_phases(x, dweight, dilation), y.shape))
    return y, sum(terms[1:], terms[0])
