"""The derivative of a product's epilogue, at the pre-activations that the forward pass saved."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray, max_dim, min_dim

from jaxkern._core.broadcasting import broadcast_to, with_size
from jaxkern._core.custom_call import CustomCall
from jaxkern._core.derivatives import nonlinear
from jaxkern._core.primitive import Implementation
from jaxkern._core.sharding import joint_spec, result_type, spec_of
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
    g = partial(_biased_activation, row_axes=row_axes, implementation=None, **product.unit)
    return jax.jvp(g, [*zs, *shifts], [*dzs, *d_shifts])[1][0]


def _formula(*operands: Array, row_axes: int, **unit: Any) -> list[Array]:
    """Each z has its bias already, so the operand for the bias carries only a tangent."""
    pairs = zip(operands, operands[len(operands) // 2 :], strict=False)
    zs = [z.astype(jnp.float32) + (bias - lax.stop_gradient(bias)) for z, bias in pairs]
    return [activate(zs, **unit).astype(operands[0].dtype)]


def _results(*operands: ShapedArray, gate: Gate, **_: Any) -> list[ShapedArray]:
    z = operands[0]
    shape = with_size(z.shape, -1, z.shape[-1] // 2) if gate in ("first", "second") else z.shape
    return [result_type(operands, shape, z.dtype, joint_spec(operands))]


def _plan(*_: ShapedArray, clamp: Clamp, **attributes: Any) -> CustomCall:
    axis = -1 if attributes["gate"] in ("first", "second") else None
    return CustomCall({**attributes, **clamp.attributes}, axis)


def _partial_sums(*operands: ShapedArray, row_axes: int, **_: Any) -> list[ShapedArray]:
    rows = math.prod(operands[0].shape[-1 - row_axes : -1])
    chunks = min_dim(max_dim(rows // CHUNK_ROWS, 1), MAX_CHUNKS)
    return [ShapedArray((len(operands) // 2 * chunks * operands[-1].size,), jnp.float32)]


# Only its cotangent has a kernel. XLA fuses the tangent into one pass by itself.
_biased_activation = nonlinear(
    "biased_activation",
    formula=_formula,
    results=_results,
    plan=_plan,
    cotangent_workspaces=_partial_sums,
)
