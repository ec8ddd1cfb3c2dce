"""The last real position of each sequence in a padded or packed batch."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxkern._core.arguments import as_array, as_flag, as_integers
from jaxkern._core.dispatch import integers, jitted, operand
from jaxkern._core.primitive import Implementation
from jaxkern.ops.gather import take_along_axis


@jitted(x=operand, lengths=integers, mask=operand)
def last_token(
    x: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    packed: bool = False,
    fill_value: complex | None = 0,
    implementation: Implementation = None,
) -> Array:
    """Picks each sequence's last real position, as given by either `lengths` or `mask`.

    Args:
        x: `[B, S, ...]`, or `[total, ...]` with the sequences end to end if `packed`.
        lengths: `[B]` counts of real positions, which come before the padding.
        mask: `[B, S]`, boolean or integer. The last non-zero position is taken.
        packed: Whether `x` has no padding. It needs `lengths`.
        fill_value: For an empty sequence, or one that runs past the end of `x`.
        implementation: "ffi" for the kernel, "xla" for plain JAX, None for the faster by a rule.

    Returns:
        `[B, ...]`.

    >>> print(last_token(jnp.array([[1, 2, 3], [4, 5, 6]]), lengths=jnp.array([2, 3])))
    [2 6]
    """
    x, packed = as_array("x", x), as_flag("packed", packed)
    if (lengths is None) == (mask is None):
        raise ValueError(
            f"last_token needs one of lengths and mask, got {'neither' if mask is None else 'both'}"
        )
    axis = 0 if packed else 1
    if x.ndim <= axis:
        raise ValueError(
            f"x must be {'[total, ...]' if packed else '[B, S, ...]'}, got shape {x.shape}"
        )

    if lengths is None:
        assert mask is not None
        if packed:
            raise ValueError("packed=True needs lengths, not mask")
        ends = _mask_ends(as_array("mask", mask), x)
    else:
        lengths = as_integers("lengths", lengths)
        if lengths.ndim != 1 or not (packed or lengths.shape == x.shape[:1]):
            raise ValueError(
                f"lengths must have a count for each sequence of x {x.shape}, got {lengths.shape}"
            )
        ends = _packed_ends(lengths, x.shape[0]) if packed else lengths

    positions = jnp.where(ends > 0, ends - 1, x.shape[axis])  # out of range, and so filled
    rows = x[None] if packed else x
    indices = lax.expand_dims(positions, range(1, rows.ndim))
    picks = take_along_axis(rows, indices, 1, fill_value=fill_value, implementation=implementation)
    return picks.squeeze(1)


def _mask_ends(mask: Array, x: Array) -> Array:
    if mask.dtype != bool and not jnp.issubdtype(mask.dtype, jnp.integer):
        raise TypeError(f"mask must be boolean or integer, got {mask.dtype}")
    if mask.shape != x.shape[:2]:
        raise ValueError(f"mask must have shape {x.shape[:2]} for x {x.shape}, got {mask.shape}")
    counts = jnp.arange(1, x.shape[1] + 1, dtype=jnp.int32)[None]
    return jnp.where(mask.astype(bool), counts, 0).max(1, initial=0)


def _packed_ends(lengths: Array, total: int) -> Array:
    """Where each sequence ends, or 0 if it is empty or it, or one before it, overruns."""
    unsigned = jnp.dtype(f"uint{8 * lengths.dtype.itemsize}")
    counts = jnp.minimum(jnp.maximum(lengths, 0).astype(unsigned), total + 1)
    ends = jnp.cumsum(counts, dtype=unsigned)
    return jnp.where((counts > 0) & (lax.cummax(ends) <= total), ends, 0)
