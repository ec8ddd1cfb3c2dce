"""The Snake activations' ops and custom calls."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.core import ShapedArray

from jaxkern._core.broadcasting import with_size
from jaxkern._core.custom_call import CustomCall
from jaxkern._core.derivatives import Mask
from jaxkern._core.library import JAXKERN
from jaxkern.extend import Op, Target
from jaxkern.extend.op import Attributes
from jaxkern.ops.snake.formula import anti_alias_formula, anti_alias_result, snake_formula
from jaxkern.ops.snake.resampling import Resampler

ANTI_ALIAS = Target("anti_alias_snake")
MAX_RATIO, MAX_TAPS = 8, 64  # of its kernels


def filter_attributes(up: Resampler, down: Resampler) -> dict[str, Any]:
    ratios = {"up_ratio": up.ratio, "down_ratio": down.ratio}
    return {**ratios, "up_filter": up.taps, "down_filter": down.taps}


def _filters(attributes: dict[str, Any]) -> dict[str, Resampler]:
    return {
        way: Resampler(attributes[f"{way}_ratio"], attributes[f"{way}_filter"])
        for way in ("up", "down")
    }


def _partial_sums(x: ShapedArray, *_: Any, axis: int, **__: Any) -> jax.ShapeDtypeStruct:
    """Two floats for each chunk of a row, of which every 256 bytes may start one."""
    slots = x.shape[axis] * x.dtype.itemsize // 256 + 1
    return jax.ShapeDtypeStruct(with_size(x.shape, axis, 2 * slots), np.float32)


class _Snake(Op):
    """Its kernels also take alpha and beta before they are spread over the rows, and are worth
    gathering a signal for."""

    def __init__(self, formula: Callable[..., Array], forward: Target) -> None:
        super().__init__(
            formula,
            JAXKERN,
            forward=forward,
            backward=Target(f"{forward.name}_cotangent", workspace=_partial_sums),
            jvp=Target(f"{forward.name}_tangent"),
            core_axes="axis",
        )

    def _plan(
        self, target: Target, *avals: ShapedArray, live: Mask = (), **params: Any
    ) -> CustomCall:
        call = super()._plan(target, *avals, **params)
        workspaces = call.workspaces if any(live[1:]) else ()
        return replace(call, workspaces=workspaces, may_repeat=(1, 2), gathers=True)


class _AntiAliasSnake(_Snake):
    def _uncovered(self, operands: Sequence[Array], attributes: dict[str, Any]) -> str | None:
        if any(
            r.ratio > MAX_RATIO or len(r.taps) > MAX_TAPS for r in _filters(attributes).values()
        ):
            return f"ratios over {MAX_RATIO} or filters over {MAX_TAPS} taps"
        return super()._uncovered(operands, attributes)

    def _results(
        self, *avals: ShapedArray, attributes: Attributes, rank: int
    ) -> Sequence[ShapedArray]:
        """Its formula is too long to trace for a type."""
        options = dict(attributes)
        return [anti_alias_result(avals[0], options["axis"], **_filters(options))]


def _anti_alias_formula(*operands: Array, axis: int, log_scale: bool, **attributes: Any) -> Array:
    return anti_alias_formula(*operands, axis=axis, log_scale=log_scale, **_filters(attributes))


snake_op = _Snake(snake_formula, Target("snake"))
anti_alias_snake_op = _AntiAliasSnake(_anti_alias_formula, ANTI_ALIAS)
