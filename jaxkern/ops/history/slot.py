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
from jaxkern._core.primitive import CUDA_ALONE, Context, Formula
from jaxkern._core.rowwise import RowwisePrimitive


@dataclass(frozen=True)
class Slot:
    """The layer works on a window: the steps that it has kept, followed by the chunk's.

    Attributes:
        offset: The elements of a row's state that come before those steps.
        advance: By how many steps the next chunk's window starts later.
        reading: Where the clock says at which step of the window the row's clip begins. It then
            says where it ends, and which step of a ring is the oldest.
    """

    offset: int
    kept: int
    advance: int
    reading: int

    def read(self, state: Array, width: int) -> Array:
        flat = lax.slice_in_dim(state, self.offset, self.offset + self.kept * width, axis=-1)
        return flat.reshape(*state.shape[:-1], self.kept, width)

    def write(self, state: Array, steps: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(state, lax.collapse(steps, -2), self.offset, -1)

    def read_clock(self, clock: Array, index: int) -> Array:
        """`[..., 1]`."""
        return lax.slice_in_dim(clock, self.reading + index, self.reading + index + 1, axis=-1)

    def is_inside(self, clock: Array, steps: int) -> Array:
        """For each step of the window, whether it is in the row's clip."""
        step = lax.broadcasted_iota(jnp.int32, (*[1] * (clock.ndim - 1), steps), clock.ndim - 1)
        return (self.read_clock(clock, 0) <= step) & (step < self.read_clock(clock, 1))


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
        return Weights(self._weights)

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
        leading = operands[1].shape[:-1]

        def as_rows(shape: Sequence[Any]) -> tuple[Any, ...]:
            return math.prod(leading), *shape[len(leading) :]

        arrays = [
            each if index in self._weights else each.reshape(as_rows(each.shape))
            for index, each in enumerate(operands)
        ]
        types = [jax.ShapeDtypeStruct(as_rows(y.shape), y.dtype), arrays[1]]
        updates = ((0, 0), (1, 1)) if attributes.get("in_place") else ((1, 1),)
        results = call_target(
            self.target_name, types, *arrays, updates=updates, **asdict(slot), **attributes
        )
        return [results[0].reshape(y.shape), results[1].reshape(operands[1].shape)]
