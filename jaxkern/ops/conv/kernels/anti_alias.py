"""The kernel for a narrow layer after an anti-aliased Snake: sm90/anti_alias.cu."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkern._core.broadcasting import with_size
from jaxkern._core.custom_call import call_target
from jaxkern._core.manifest import Target
from jaxkern.ops.conv.folding import pad_axis
from jaxkern.ops.conv.kernels.dense import call_in_layout
from jaxkern.ops.conv.kernels.layout import ALIGNMENT, unfolded_layout
from jaxkern.ops.conv.layer import Layer, Operands
from jaxkern.ops.snake.primitives import ANTI_ALIAS, filter_attributes
from jaxkern.ops.snake.resampling import Resampler

TARGET = Target("anti_alias_snake_conv1d").full_name()
FILTERS = filter_attributes(*[Resampler.checked("up", 2, None)] * 2)

# What it keeps in shared memory. See conv.h and sm90/kernels.h.
COLUMNS, MAX_CHUNKS, MAX_RECEPTIVE_FIELD = (32, 48, 64, 96), 510, 128
CHUNK_BYTES, ROUND_CHUNKS = 16, 6


def takes(operands: Operands, layer: Layer) -> bool:
    """It always pays where it can run."""
    w, kernel = layer.window, operands.kernel
    keeps_length = layer.length == operands.x.shape[-2]
    return (
        can_pack(kernel.shape, kernel.dtype)
        and layer.groups == 1
        and not layer.activation
        and not w.flipped
        and w.period == 1
        and max(w.reach, abs(w.before)) <= MAX_RECEPTIVE_FIELD
        and (keeps_length or not operands.has_lengths)
    )


def call(operands: Operands, layer: Layer) -> list[Array]:
    layout = unfolded_layout(layer.window, *operands.kernel.shape[1:])
    weights = pack(operands.kernel) if operands.packed is None else operands.packed
    operands = operands._replace(x_lengths=None)  # they are y's
    return call_in_layout(
        TARGET, layout, weights, operands, layer, taps=layer.window.taps, **FILTERS
    )


def call_snake_alone(operands: Operands, log_scale: bool) -> Array:
    """The activation on its own, with the precision that it has inside this kernel."""
    x = operands.x
    arrays = [jnp.expand_dims(each, range(x.ndim - 1)) for each in (operands.alpha, operands.beta)]
    if has_lengths := operands.x_lengths is not None:
        rows = with_size(x.shape, -2, 1)
        arrays.append(jnp.broadcast_to(operands.x_lengths[..., None, None], rows))
    return call_target(
        ANTI_ALIAS.full_name(), [x], x, *arrays, axis=-2, log_scale=log_scale,
        has_lengths=has_lengths, may_use_tf32=True, **FILTERS,
    )[0]  # fmt: skip


def can_pack(shape: Sequence[int], dtype: np.dtype) -> bool:
    taps, inputs, outputs = shape
    return (
        0 < min(inputs, outputs) <= max(inputs, outputs) <= COLUMNS[-1]
        and inputs % ALIGNMENT == 0
        and taps * inputs * dtype.itemsize <= MAX_CHUNKS * CHUNK_BYTES
    )


def pack(kernel: Array) -> Array:
    """As `PackedWeights` in conv.h."""
    taps, inputs, outputs = kernel.shape
    width = CHUNK_BYTES // kernel.dtype.itemsize
    columns = next(count for count in COLUMNS if count >= outputs)
    if kernel.dtype == jnp.float32:  # to TF32, where tensor cores would truncate
        kernel = lax.reduce_precision(kernel, 8, 10)
    groups = np.split(np.arange(columns), range(4 * width, columns, 4 * width))
    order = np.concatenate([group.reshape(4, -1, 2).swapaxes(0, 1).ravel() for group in groups])
    shuffled = pad_axis(kernel, 2, 0, columns - outputs)[..., order]
    chunks = shuffled.reshape(taps, inputs // width, width, columns).transpose(1, 0, 3, 2)
    chunks = lax.collapse(chunks, 0, 2)
    return pad_axis(chunks, 0, 0, -len(chunks) % ROUND_CHUNKS)


@jax.jit
def pack_together(weights: Sequence[Array]) -> list[Array]:
    """Packs the weights of several layers in one pass, where each would take a launch of its own.

    Args:
        weights: `[out, in, taps]` as torch stores them, all of one type.
    """
    # If they are not flat, XLA transposes each on its own first.
    flat = lax.stop_gradient(jnp.concatenate([weight.ravel() for weight in weights]))
    stacked = lax.optimization_barrier(flat).reshape(len(weights), *weights[0].shape)
    # XLA hands a kernel a pointer to its slice. The barrier keeps it from undoing the stack.
    return list(lax.optimization_barrier(jax.vmap(lambda weight: pack(weight.T))(stacked)))
