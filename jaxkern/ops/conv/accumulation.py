"""Adds a residual's cotangent inside the kernel that makes the rest of a signal's gradient.

In `y = f(conv(x)) + x`, x gets a cotangent from each of its uses, and JAX adds the two in an
equation of its own. XLA would run that as a pass between two kernels. No derivative rule can see
it, but the layer before can, since the sum is its operand. So its lowering has the kernel that made
one term take the other as its residual.
"""

from typing import Any

import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.mlir import ir

from jaxkern._core.custom_call import CustomCall, emit
from jaxkern._core.origins import before_reshapes, is_result_of
from jaxkern._core.partitioning import reshape
from jaxkern._core.primitive import Context, lower_function
from jaxkern.ops.conv.kernels import dense

MAX_DEPTH = 4  # of sums within sums: a signal may feed several branches
RESIDUAL = 2  # its place among the operands of a call with no bias


def fuse_sums(ctx: Context, value: Any, aval: ShapedArray, depth: int = MAX_DEPTH) -> None:
    """Rewrites the sums that give `value`, of type `aval`. Every value keeps its meaning."""
    if depth == 0 or not is_result_of(value := _before_constraints(value), "add"):
        return
    add = value.owner
    for term in list(add.operands):
        fuse_sums(ctx, term, aval, depth - 1)
    for term, other in (list(add.operands), list(add.operands)[::-1]):
        if (call := _find_gradient_call(term)) is not None:
            # Later equations hold on to the sum's value, so it stays, as `total + 0`. XLA drops
            # that addition, and the first call with it.
            with ir.InsertionPoint(add):
                total = reshape(_call_again(ctx, call, other, aval.dtype), value.type.shape)
                plain = ctx.replace(avals_in=[], avals_out=[ShapedArray(aval.shape, aval.dtype)])
                (zeros,) = lower_function(plain, lambda: [jnp.zeros(aval.shape, aval.dtype)], [])
            add.operands[0], add.operands[1] = total, zeros
            return


def _before_constraints(value: Any) -> Any:
    """On an Auto mesh, each layer says of its signals that time is not sharded."""
    while is_result_of(value, "sharding_constraint", "sdy"):
        value = value.owner.operands[0]
    return value


def _find_gradient_call(value: Any) -> Any | None:
    """The call whose result `value` is, if that is a signal's gradient and has no other use."""
    if len(list(value.uses)) != 1 or not value.type.has_static_shape:
        return None
    if not is_result_of(
        value := before_reshapes(_before_constraints(value)), "optimization_barrier"
    ):
        return None
    if not is_result_of(result := value.owner.operands[0], "custom_call"):
        return None
    attributes = result.owner.attributes
    is_ours = attributes["call_target_name"].value == dense.TARGET
    return result.owner if is_ours and "is_gradient" in attributes["mhlo.backend_config"] else None


def _call_again(ctx: Context, call: Any, residual: Any, dtype: Any) -> Any:
    """All arrays of a gradient's call have one dtype."""
    attributes = {each.name: each.attr for each in call.attributes["mhlo.backend_config"]}
    del attributes["is_gradient"]
    operands, shape = list(call.operands), call.results[0].type.shape
    operands.insert(RESIDUAL, reshape(residual, shape))
    inputs = [ShapedArray(tuple(operand.type.shape), dtype) for operand in operands]
    ctx = ctx.replace(avals_in=inputs, avals_out=[ShapedArray(tuple(shape), dtype)])
    again = CustomCall(
        {**attributes, "residual": True}, has_shard_axis="has_shard_axis" in attributes
    )
    return emit(ctx, dense.TARGET, again, operands)[0]
