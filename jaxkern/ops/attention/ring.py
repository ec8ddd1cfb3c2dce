"""A stream's step of sliding-window attention, on a ring of keys and values in its state."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray

from jaxkern._core.dtypes import unless_kernel_float
from jaxkern._core.parts import ALIGNMENT_BYTES
from jaxkern._core.platforms import Hardware
from jaxkern._core.unfused import unfused
from jaxkern.ops.attention.formula import attend
from jaxkern.ops.history.slot import OLDEST, Slot, SlotPrimitive, count_steps, take_steps

MAX_HEAD_BYTES = 512  # as in `RingAttentionArgs`
# For each head of the keys. The kernel reads the ring again for every four, without tensor cores.
MAX_QUERIES = 32
BLOCK = 256  # steps of a long chunk that the formula takes at once, so that its memory stays linear


def ring_attention(
    q: Array, state: Array, clock: Array, k: Array, v: Array, *, slot: Slot, scale: float
) -> Sequence[Array]:
    """y and the new state. Each step sees itself, and as many before it as the slot keeps."""
    head_bytes = q.shape[-1] * q.dtype.itemsize
    uncovered = unless_kernel_float(q.dtype)
    if head_bytes > MAX_HEAD_BYTES or head_bytes % ALIGNMENT_BYTES:
        uncovered = f"heads of {head_bytes} bytes"
    return _ring_p(
        q, state, clock, k, v, slot=slot, scale=scale, implementation=None, uncovered=uncovered
    )


def _formula(
    q: Array, state: Array, clock: Array, k: Array, v: Array, *, slot: Slot, scale: float
) -> list[Array]:
    kept, steps = slot.kept, q.shape[-3]
    new = lax.collapse(jnp.stack([k, v], -3), -3)
    ring, oldest = slot.read(state, clock, new.shape[-1]), slot.read_clock(clock, OLDEST)

    def count(stop: int, start: int = 0) -> Array:
        return start + count_steps(clock, stop - start)

    in_order = take_steps(ring, (oldest + count(kept)) % kept) if kept else ring
    is_inside = slot.is_inside(clock, kept + steps)
    window = jnp.where(is_inside[..., None], jnp.concatenate([in_order, new], -2), 0)
    window, state = lax.optimization_barrier((unfused(window), state))  # as in `join_history`
    if kept:
        advance = slot.own_advance(clock)
        latest = advance + (count(kept) - oldest - advance) % kept
        state = slot.write(state, clock, take_steps(window, latest))

    def block(start: int) -> Array:
        stop = min(start + BLOCK, steps)
        seen = window[..., start : stop + kept, :]
        seen = seen.reshape(*seen.shape[:-1], 2, *k.shape[-2:])
        age = count(stop, start)[..., None] + kept - count(stop + kept, start)[..., None, :]
        is_seen = (age >= 0) & (age <= kept) & is_inside[..., None, start : stop + kept]
        keys, values = jnp.unstack(seen, axis=-3)
        return attend(q[..., start:stop, :, :], keys, values, is_seen, scale)

    return [jnp.concatenate(list(map(block, range(0, steps, BLOCK))), -3), state]


class _RingAttention(SlotPrimitive):
    def pays(self, hardware: Hardware, /, *avals: ShapedArray, **params: Any) -> bool:
        q, k = avals[0], avals[3]
        return q.size != 0 and q.shape[-3] * q.shape[-2] <= MAX_QUERIES * k.shape[-2]

    def call(self, hardware: Hardware, /, *operands: Array, **params: Any) -> Sequence[Array]:
        return self.call_in_slot(operands[0], *operands, key_heads=operands[3].shape[-2], **params)


_ring_p = _RingAttention("ring_attention", _formula)
