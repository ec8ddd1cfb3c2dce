"""The anti-aliased Snake on a stream's window, in which each row's clip may begin and end."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import ad

from jaxkern._core.broadcasting import with_size
from jaxkern._core.core_axes import Weights
from jaxkern._core.custom_call import Uncovered, call_target
from jaxkern._core.derivatives import jvp_through
from jaxkern._core.dtypes import unless_kernel_float
from jaxkern._core.parts import PartOf
from jaxkern._core.platforms import Hardware
from jaxkern._core.primitive import CUDA_ALONE, Implementation
from jaxkern._core.rowwise import RowwisePrimitive
from jaxkern.ops.conv.kernels.anti_alias import FILTERS
from jaxkern.ops.conv.snake import Snake
from jaxkern.ops.history.slot import BEGIN, END, count_steps, take_steps
from jaxkern.ops.snake import anti_alias_snake
from jaxkern.ops.snake.arguments import as_parameter

REACH = 5  # steps to either side, through both filters


def window_snake(
    window: Array,
    clock: Array,
    snake: Snake,
    *,
    reading: int,
    steps: range,
    implementation: Implementation,
) -> Array:
    """Those steps of the activated window, with zeros outside the clip.

    Args:
        window: `[..., steps, width]`, with `REACH` more steps on either side of those.
        reading: Where the clock has the clip's bounds in the window.
    """
    operands = window, clock, *per_channel(snake, window)
    params: dict[str, Any] = {"reading": reading, "steps": steps, "log_scale": snake.log_scale}
    if implementation == "xla":
        return _formula(*operands, **params, implementation="xla")[0]
    uncovered = unless_kernel_float(window.dtype)
    return _window_snake_p(*operands, **params, implementation=None, uncovered=uncovered)[0]


def per_channel(snake: Snake, x: Array) -> list[Array]:
    """Its alpha and its beta, as vectors."""
    parameters = snake.alpha, snake.alpha if snake.beta is None else snake.beta
    return [jnp.broadcast_to(as_parameter("alpha", p, x, -1), x.shape[-1:]) for p in parameters]


def _formula(
    window: Array, clock: Array, *snake: Array, reading: int, steps: range, **options: Any
) -> list[Array]:
    """A clip that begins within the window is moved to its front, and the result is moved back."""
    begin, end = (clock[..., reading + index, None].clip(0) for index in (BEGIN, END))
    moved = take_steps(window, begin + count_steps(clock, window.shape[-2]))
    y = anti_alias_snake(moved, *snake, lengths=(end - begin)[..., 0], **options)
    indices = steps.start + count_steps(clock, len(steps)) - begin
    return [jnp.where(indices[..., None] < 0, 0, take_steps(y, indices))]


def _results(window: ShapedArray, *_: Any, steps: range, **__: Any) -> list[ShapedArray]:
    return [window.update(shape=with_size(window.shape, -2, len(steps)), weak_type=False)]


class _WindowSnake(RowwisePrimitive):
    def weights(self, **params: Any) -> Weights:
        return Weights((2, 3))

    def lower_sharded(self, *_: Any, **__: Any) -> Any:
        raise Uncovered("for a stream on an Auto mesh; use an Explicit mesh or shard_map")

    def call(self, hardware: Hardware, /, *operands: Array, **params: Any) -> Sequence[Array]:
        (window, clock, *snake), steps = operands, params.pop("steps")
        *leading, total, width = window.shape
        rows = math.prod(leading)
        (y,) = call_target(
            self.target_name, [jax.ShapeDtypeStruct((rows, len(steps), width), window.dtype)],
            window.reshape(rows, total, width), clock.reshape(rows, clock.shape[-1]), *snake,
            first=steps.start, alpha_part=PartOf(2), beta_part=PartOf(3), **params, **FILTERS,
        )  # fmt: skip
        return [y.reshape(*leading, len(steps), width)]


def _jvp(primals: Any, tangents: Any, *, implementation: Any, **params: Any) -> Any:
    return jvp_through(_formula, primals, tangents, **params)


_window_snake_p = _WindowSnake(
    "window_snake", formula=_formula, results=_results, platforms=CUDA_ALONE
)
ad.primitive_jvps[_window_snake_p] = _jvp
