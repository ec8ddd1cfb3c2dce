"""The derivative of a product's epilogue, at the pre-activations that the forward pass saved."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray, max_dim, min_dim

from jaxkern._core.broadcasting import broadcast_to
from jaxkern._core.library import JAXKERN
from jaxkern._core.primitive import CUDA_ALONE, Implementation
from jaxkern._core.sharding import result_type, spec_of
from jaxkern.extend import Op, Target
from jaxkern.ops.activations import Activation, attributes_of
from jaxkern.ops.glu import Clamp
from jaxkern.ops.matmul.product import Gate, Product, activate

# A block sums this many rows: enough that the partial sums are small beside z, and few enough that
# the blocks spread evenly. Past so many chunks, they grow instead.
CHUNK_ROWS, MAX_CHUNKS = 64, 1024


def epilogue_tangent(
    product: Product,
    zs: Sequence[Array],
    dzs: Sequence[Array],
    d_biases: Sequence[Array],
    implementation: Implementation,
) -> Array:
    """y's tangent, where `dzs` leave out the biases' part. Its transpose is one pass over z."""
    if not product.bias:
        f = partial(activate, implementation=implementation, **product.unit)
        return jax.jvp(f, [zs], [dzs])[1]

    # The kernel sums over the axes just before the columns, and JAX over any others.
    z = jax.typeof(zs[0])
    kept = len(product.out[:-1].rstrip("".join(set(product.out) - set(product.bias))))
    row_axes = z.ndim - 1 - kept
    shape = (*z.shape[:kept], *[1] * row_axes, z.shape[-1])
    spec = [*spec_of(z)[:kept], *[None] * row_axes, spec_of(z)[-1]]
    shift = result_type([z], shape, jnp.float32, spec)
    d_shifts = [broadcast_to(product.align_bias(d).astype(jnp.float32), shift) for d in d_biases]
    shifts = [jnp.zeros_like(d) for d in d_shifts]
    g = partial(
        _biased_activation_op,
        axis=-1 if product.is_packed else None,
        row_axes=row_axes,
        **attributes_of(product.activation),
        gate=product.gate,
        **product.clamp.attributes,
    )
    return jax.jvp(g, [*zs, *shifts], [*dzs, *d_shifts])[1]


def _biased_activation(
    *operands: Array,
    axis: int | None,
    row_axes: int,
    activation: str,
    gate: Gate,
    negative_slope: float | None = None,
    **clamp: float,
) -> Array:
    """Each z has its bias already, so the operand for the bias carries only a tangent."""
    pairs = zip(operands, operands[len(operands) // 2 :], strict=False)
    zs = [z.astype(jnp.float32) + (bias - lax.stop_gradient(bias)) for z, bias in pairs]
    y = activate(zs, Activation(activation, negative_slope), gate, Clamp(**clamp))
    return y.astype(operands[0].dtype)


def _partial_sums(*operands: ShapedArray, row_axes: int, **_: Any) -> jax.ShapeDtypeStruct:
    rows = math.prod(operands[0].shape[-1 - row_axes : -1])
    chunks = min_dim(max_dim(rows // CHUNK_ROWS, 1), MAX_CHUNKS)
    return jax.ShapeDtypeStruct((len(operands) // 2 * chunks * operands[-1].size,), jnp.float32)


# Only its cotangent has a kernel. XLA fuses the tangent into one pass by itself.
_biased_activation_op = Op(
    _biased_activation,
    JAXKERN,
    forward=None,
    backward=Target("biased_activation_cotangent", workspace=_partial_sums),
    core_axes="axis",
    platforms=CUDA_ALONE,
)
