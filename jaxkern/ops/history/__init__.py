"""The ops that keep a streamed signal's latest steps in the stream's state. `streaming` calls them.

A signal here is `[..., steps, width]`. Each op returns its result, and then the new state.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray

from jaxkern._core.broadcasting import with_size
from jaxkern._core.dtypes import KERNEL_FLOATS, unless_kernel_float
from jaxkern._core.parts import ALIGNMENT_BYTES, PartOf, with_room_before
from jaxkern._core.platforms import Hardware
from jaxkern._core.primitive import Context, lower_function
from jaxkern._core.unfused import unfused
from jaxkern.ops.activations import Activation, attributes_of
from jaxkern.ops.conv.apply import convolve
from jaxkern.ops.conv.kernels import anti_alias, dense, residual_unit
from jaxkern.ops.conv.layer import Operands
from jaxkern.ops.conv.snake import Snake
from jaxkern.ops.conv.window import Window
from jaxkern.ops.history.slot import Slot, SlotPrimitive
from jaxkern.ops.history.window_snake import per_channel
from jaxkern.ops.snake import snake as apply_snake

LEAVE_ROOM = dense.TARGET, dense.SNAKE_TARGET, anti_alias.TARGET, residual_unit.TARGET
# The filter's kernel holds its taps in registers, and has no thread for each step.
MAX_FILTER_TAPS, MAX_FILTER_STEPS = 8, 8


def join_history(
    x: Array,
    state: Array,
    clock: Array,
    *,
    slot: Slot,
    snake: Snake | None = None,
    is_sole_reader: bool = False,
) -> Sequence[Array]:
    """The window: the kept steps and then x, with zeros outside the row's clip.

    Args:
        snake: What x passes through first.
        is_sole_reader: Whether nothing else reads x. A convolution that makes x then writes it
            straight into the window.
    """
    parameters = per_channel(snake, x) if snake else []
    is_moved = x.dtype in (*KERNEL_FLOATS, jnp.complex64, jnp.int32)
    return _join_p(
        x, state, clock, *parameters, slot=slot, log_scale=snake and snake.log_scale,
        is_sole_reader=is_sole_reader, implementation=None,
        uncovered=None if is_moved else str(x.dtype),
    )  # fmt: skip


def can_filter(x: Array, slot: Slot) -> bool:
    steps, channels = x.shape[-2:]
    return (
        slot.kept < MAX_FILTER_TAPS
        and steps == slot.advance <= MAX_FILTER_STEPS
        and not unless_kernel_float(x.dtype)
        and channels * x.dtype.itemsize % ALIGNMENT_BYTES == 0
    )


def filter_history(
    x: Array,
    state: Array,
    clock: Array,
    kernel: Array,
    bias: Array | None,
    *,
    slot: Slot,
    activation: Activation | None,
) -> Sequence[Array]:
    """A depthwise layer on that window, with a tap for each kept step and one more. The caller has
    asked `can_filter`."""
    if bias is not None and bias.dtype != x.dtype:
        bias = bias.astype(jnp.float32)
    weights = [kernel] if bias is None else [kernel, bias]
    return _filter_p(
        x, state, clock, *weights, slot=slot, activation=activation, implementation=None
    )


def _join_formula(
    x: Array, state: Array, clock: Array, *snake: Array, slot: Slot, log_scale: Any, **_: Any
) -> list[Array]:
    x = apply_snake(x, *snake, log_scale=log_scale) if snake else x
    window = jnp.concatenate([slot.read(state, clock, x.shape[-1]), x], -2)
    is_inside = slot.is_inside(clock, window.shape[-2])[..., None]
    window = unfused(jnp.where(is_inside, window, jnp.zeros((), x.dtype)))
    # If any later loop read the old state, XLA would copy all of it before this update.
    window, state = lax.optimization_barrier((window, state))
    return [window, slot.write(state, clock, slot.next_history(window, clock))]


def _filter_formula(
    x: Array,
    state: Array,
    clock: Array,
    kernel: Array,
    bias: Any = None,
    *,
    slot: Slot,
    activation: Any,
) -> list[Array]:
    window, state = join_history(x, state, clock, slot=slot)
    y = convolve(
        Operands(window, kernel, bias), Window(slot.kept + 1), x.shape[-2], groups=x.shape[-1],
        activation=activation, precision=None, implementation=None,
    )  # fmt: skip
    return [y, state]


class _Join(SlotPrimitive):
    def result(self, x: ShapedArray, slot: Slot) -> ShapedArray:
        return x.update(shape=with_size(x.shape, -2, slot.kept + x.shape[-2]), weak_type=False)

    def call(self, hardware: Hardware, /, *operands: Array, **params: Any) -> Sequence[Array]:
        return self._call(*operands, in_place=False, **params)

    def lower_local(
        self, hardware: Hardware, ctx: Context, operands: Sequence[Any], /, **params: Any
    ) -> Any:
        window: Any = ctx.avals_out[0]
        room = params["slot"].kept, window.dtype.itemsize, LEAVE_ROOM
        buffer = with_room_before(operands[0], *room) if params["is_sole_reader"] else None
        if buffer is None:
            return super().lower_local(hardware, ctx, operands, **params)
        ctx = ctx.replace(avals_in=[window, *ctx.avals_in[1:]])
        call = partial(self._call, in_place=True, **params)
        return lower_function(ctx, call, [buffer, *operands[1:]])

    def _call(
        self, x: Array, *rest: Array, slot: Slot, log_scale: Any, in_place: bool, **_: Any
    ) -> Sequence[Array]:
        window = jax.typeof(x) if in_place else self.result(jax.typeof(x), slot)
        snake: dict[str, Any] = {"has_snake": log_scale is not None}
        if log_scale is not None:
            snake |= {"log_scale": log_scale, "alpha_part": PartOf(3), "beta_part": PartOf(4)}
        return self.call_in_slot(window, x, *rest, slot=slot, in_place=in_place, **snake)


class _Filter(SlotPrimitive):
    def call(self, hardware: Hardware, /, *operands: Array, **params: Any) -> Sequence[Array]:
        attributes = attributes_of(params["activation"]) | {"bias": len(operands) > 4}
        return self.call_in_slot(operands[0], *operands, slot=params["slot"], **attributes)


_join_p = _Join("join_history", _join_formula, weights=(3, 4))
_filter_p = _Filter("filter_history", _filter_formula, weights=(3, 4))
