"""The Snake activations' primitives and custom calls."""

from typing import Any

import numpy as np
from jax.core import ShapedArray

from jaxkern._core.broadcasting import with_size
from jaxkern._core.custom_call import CustomCall
from jaxkern._core.derivatives import Mask, nonlinear
from jaxkern.ops.snake.formula import anti_alias_formula, anti_alias_results, snake_formula
from jaxkern.ops.snake.resampling import Resampler


def filter_attributes(up: Resampler, down: Resampler) -> dict[str, Any]:
    return {
        "up_ratio": up.ratio,
        "down_ratio": down.ratio,
        "up_filter": np.array(up.taps, np.float32),
        "down_filter": np.array(down.taps, np.float32),
    }


def _anti_alias_plan(
    *operands: ShapedArray, axis: int, log_scale: bool, up: Resampler, down: Resampler
) -> CustomCall:
    attributes = {"axis": axis, "log_scale": log_scale, "has_lengths": len(operands) == 4}
    attributes |= filter_attributes(up, down)
    return CustomCall(attributes, axis, may_repeat=(1, 2), gathers=True)


def _partial_sums(x: ShapedArray, *_: Any, live: Mask, axis: int, **__: Any) -> list[ShapedArray]:
    """Two floats for each chunk of a row, of which every 256 bytes may start one."""
    slots = x.shape[axis] * x.dtype.itemsize // 256 + 1
    return [ShapedArray(with_size(x.shape, axis, 2 * slots), np.float32)] if any(live[1:]) else []


anti_alias_snake_p = nonlinear(
    "anti_alias_snake",
    formula=anti_alias_formula,
    results=anti_alias_results,
    plan=_anti_alias_plan,
    cotangent_workspaces=_partial_sums,
)
snake_p = nonlinear(
    "snake",
    formula=snake_formula,
    results=lambda x, *_, **__: [x.update(weak_type=False)],
    plan=lambda *_, **params: CustomCall(params, params["axis"], may_repeat=(1, 2), gathers=True),
    cotangent_workspaces=_partial_sums,
)
