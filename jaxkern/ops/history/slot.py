"""A streamed layer's part of the stream's state, and the base of the primitives that update one.

Such a primitive takes the chunk, the `state` of all layers as `[..., size]`, and the `clock` with
all their readings as `[..., count]`. Any other operands follow. See ffi_src/ops/history/slot.h.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.interpreters import ad

from jaxkern._core.core_axes import Weights
from jaxkern._core.custom_call import Uncovered, call_target
from jaxkern._core.derivatives import jvp_through
from jaxkern._core.platforms import Hardware
from jaxkern._core.primitive import CUDA_ALONE, KEEPS_OPS, Context, Formula
from jaxkern._core.rowwise import RowwisePrimitive

# What the clock says of a slot in each row: at which steps of the window the clip begins and ends,
# and which step of a ring is the oldest. In a pool, the row's own advance follows, and then its row
# of the state.
BEGIN, END, OLDEST, ADVANCE, ROW = range(5)
_STATE, _CLOCK = 1, 2  # operands


@dataclass(frozen=True)
class Slot:
    """The layer works on a window: the steps that it has kept, followed by the chunk's.

    Attributes:
        offset: The elements of a row's state that come before those steps.
        advance: By how many steps the next chunk's window starts later. In a pool, it is the most.
        reading: Where its readings start in the clock.
        is_pooled: Whether the state is `[any rows, size]`, of which each row of the chunk has one.
    """

    offset: int
    kept: int
    advance: int
    reading: int
    is_pooled: bool = False

    def read(self, state: Array, clock: Array, width: int) -> Array:
        columns = slice(self.offset, self.offset + self.kept * width)
        if self.is_pooled:
            flat = state.at[clock[..., self.reading + ROW], columns].get(mode="clip")
        else:
            flat = state[..., columns]
        return flat.reshape(*clock.shape[:-1], self.kept, width)

    def write(self, state: Array, clock: Array, steps: Array) -> Array:
        flat = lax.collapse(steps, -2)
        if not self.is_pooled:
            return lax.dynamic_update_slice_in_dim(state, flat, self.offset, -1)
        place = clock[..., self.reading + ROW], slice(self.offset, self.offset + flat.shape[-1])
        return state.at[place].set(flat, mode="drop", wrap_negative_indices=False)

    def read_clock(self, clock: Array, index: int) -> Array:
        """`[..., 1]`."""
        return lax.slice_in_dim(clock, self.reading + index, self.reading + index + 1, axis=-1)

    def own_advance(self, clock: Array) -> Array | int:
        return self.read_clock(clock, ADVANCE) if self.is_pooled else self.advance

    def next_history(self, window: Array, clock: Array) -> Array:
        """The steps that the next window starts with."""
        if not self.is_pooled:
            return window[..., self.advance : self.advance + self.kept, :]
        return take_steps(window, self.own_advance(clock) + count_steps(clock, self.kept))

    def is_inside(self, clock: Array, steps: int) -> Array:
        """For each step of the window, whether it is in the row's clip."""
        step = count_steps(clock, steps)
        return (self.read_clock(clock, BEGIN) <= step) & (step < self.read_clock(clock, END))


def count_steps(clock: Array, steps: int) -> Array:
    """`arange`, with the clock's rank."""
    return lax.broadcasted_iota(jnp.int32, (*[1] * (clock.ndim - 1), steps), clock.ndim - 1)


def take_steps(signal: Array, indices: Array) -> Array:
    return jnp.take_along_axis(signal, indices[..., None], -2, mode="clip")


class SlotPrimitive(RowwisePrimitive):
    """Its results are y and the new state. Its derivatives are its formula's.

    Args:
        weights: The operands that all rows share, if it has them.
    """

    def __init__(self, name: str, formula: Formula, weights: Collection[int] = ()) -> None:
        def results(x: ShapedArray, state: ShapedArray, *_: Any, slot: Slot, **__: Any) -> Any:
            return [self.result(x, slot), state]

        def jvp(primals: Any, tangents: Any, *, implementation: Any, **params: Any) -> Any:
            return jvp_through(formula, primals, tangents, **params)

        super().__init__(name, formula=formula, results=results, platforms=CUDA_ALONE)
        self._weights = weights
        ad.primitive_jvps[self] = jvp

    def result(self, x: ShapedArray, slot: Slot) -> ShapedArray:
        return x.update(weak_type=False)

    def weights(self, **params: Any) -> Weights:
        return Weights([*self._weights, *[_STATE] * params["slot"].is_pooled])

    def __call__(self, *operands: Array, **params: Any) -> Sequence[Array]:
        with KEEPS_OPS(params["slot"].is_pooled or KEEPS_OPS.value):  # `_batch` must see a pool
            return super().__call__(*operands, **params)

    def _batch(
        self, vmap: Any, operands: Sequence[Array], dims: Sequence[int | None], /, **params: Any
    ) -> tuple[Sequence[Array], list[int | None]]:
        """The innermost `vmap` is over the chunk's rows, which all update one pool."""
        if not params["slot"].is_pooled or all(dim is None for dim in dims):
            return super()._batch(vmap, operands, dims, **params)
        if operands[_CLOCK].ndim - (dims[_CLOCK] is not None) > 1:
            return self.batch_apart(operands, dims, **params), [0, 0]
        return self.batch(vmap, operands, dims, **params), [0, None]

    def pays(self, hardware: Hardware, /, *avals: ShapedArray, **params: Any) -> bool:
        return avals[0].size != 0

    def lower_sharded(
        self, hardware: Hardware, ctx: Context, operands: Sequence[Any], /, **params: Any
    ) -> Any:
        raise Uncovered("for a stream's state on an Auto mesh; use an Explicit mesh or shard_map")

    def call_in_slot(
        self, y: Any, *operands: Array, slot: Slot, **attributes: Any
    ) -> Sequence[Array]:
        """With the leading axes as one. If `in_place`, y takes the first operand's buffer."""
        leading, shared = operands[_CLOCK].shape[:-1], self.weights(slot=slot).operands

        def as_rows(shape: Sequence[Any]) -> tuple[Any, ...]:
            return math.prod(leading), *shape[len(leading) :]

        arrays = [
            each if index in shared else each.reshape(as_rows(each.shape))
            for index, each in enumerate(operands)
        ]
        types = [jax.ShapeDtypeStruct(as_rows(y.shape), y.dtype), arrays[_STATE]]
        updates = ((0, 0), (1, 1)) if attributes.get("in_place") else ((1, 1),)
        results = call_target(
            self.target_name, types, *arrays, updates=updates, **asdict(slot), **attributes
        )
        return [results[0].reshape(y.shape), results[1].reshape(operands[_STATE].shape)]
