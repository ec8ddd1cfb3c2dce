"""The weights of an anti-aliased Snake's convolution, in the form that the kernels read."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkern._core.dtypes import KERNEL_FLOATS
from jaxkern.ops.conv.choice import ALIGNMENT
from jaxkern.ops.conv.folding import pad_axis

# What the fused kernel takes. See conv.h and sm90/kernels.h.
COLUMNS, MOST_CHUNKS = (32, 48, 64, 96), 510
CHUNK_BYTES, ROUND_CHUNKS = 16, 6


def can_pack(shape: Sequence[int], dtype: np.dtype) -> bool:
    taps, inputs, outputs = shape
    return (
        0 < min(inputs, outputs) <= max(inputs, outputs) <= COLUMNS[-1]
        and inputs % ALIGNMENT == 0
        and taps * inputs * dtype.itemsize <= MOST_CHUNKS * CHUNK_BYTES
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


def pack_together(weights: Sequence[Array]) -> Sequence[Array | None]:
    """Packs the weights of several layers in one pass, where each would take a launch of its own.

    Args:
        weights: `[out, in, taps]` as torch stores them.

    Returns:
        For each, the `packed` argument of `snake_convolve`. Any that goes unused costs nothing.
    """
    types = {jax.typeof(weight) for weight in weights}
    can_stack = len(types) == 1 and all(
        t.sharding.mesh.empty and t.dtype in KERNEL_FLOATS and can_pack(t.shape[::-1], t.dtype)
        for t in types
    )
    return _pack_stacked(weights) if can_stack else [None] * len(weights)


@jax.jit
def _pack_stacked(weights: Sequence[Array]) -> list[Array]:
    # If they are not flat, XLA transposes each on its own first.
    flat = lax.stop_gradient(jnp.concatenate([weight.ravel() for weight in weights]))
    stacked = lax.optimization_barrier(flat).reshape(len(weights), *weights[0].shape)
    # XLA hands a kernel a pointer to its slice. The barrier keeps it from undoing the stack.
    return list(lax.optimization_barrier(jax.vmap(lambda weight: pack(weight.T))(stacked)))
