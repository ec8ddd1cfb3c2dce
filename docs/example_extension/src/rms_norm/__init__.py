"""RMSNorm with a weight, by kernels of its own."""

import jax
import jax.numpy as jnp

from jaxkern.extend import Library, Op, Target


def formula(x: jax.Array, weight: jax.Array, *, epsilon: float = 1e-6) -> jax.Array:
    """`x / sqrt(mean(x**2) + epsilon) * weight`, along the last axis and in x's dtype."""
    if weight.shape != x.shape[-1:]:
        raise ValueError(f"weight must have shape {x.shape[-1:]}, got {weight.shape}")
    if not all(jnp.issubdtype(array.dtype, jnp.floating) for array in (x, weight)):
        raise TypeError(f"x and weight must be floating-point, got {x.dtype} and {weight.dtype}")
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    scale = jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + epsilon)
    return (wide * scale * weight).astype(x.dtype)


def scratch(x: jax.Array, weight: jax.Array, **_: float) -> jax.ShapeDtypeStruct:
    """A float for each row's scale, and partial sums of the weight's gradient for each 64 rows."""
    rows = x.size // max(weight.size, 1)
    return jax.ShapeDtypeStruct((rows + (rows + 63) // 64 * weight.size,), jnp.float32)


rms_norm = Op(
    formula,
    Library("rms_norm", __path__),
    forward=Target("forward"),
    backward=Target("backward", workspace=scratch),
    core_axes=[-1],
    weights=["weight"],
)
