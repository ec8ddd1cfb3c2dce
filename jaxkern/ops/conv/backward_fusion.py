"""Moves elementwise steps of the backward pass into the kernel that makes a signal's gradient,
which is a convolution's or a Snake's.

Between two layers' gradients, JAX adds the cotangents of a signal that has several uses, and
multiplies by the slope of the first layer's activation. XLA would run each as a pass between two
kernels. No derivative rule sees both layers, but a lowering can see where its operand came from. So
it emits that call again, with one more operand, and XLA drops the first.
"""

from typing import Any, cast

import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.mlir import ir

from jaxkern._core.custom_call import CustomCall, emit
from jaxkern._core.manifest import Target
from jaxkern._core.origins import before_reshapes, call_attributes, copy_call, is_result_of
from jaxkern._core.overlap import apart
from jaxkern._core.partitioning import reshape
from jaxkern._core.primitive import Context, lower_function
from jaxkern.ops.activations import Activation, attributes_of
from jaxkern.ops.conv.kernels import dense

MAX_DEPTH = 6  # of sums within sums: a signal may feed several branches
RESIDUAL = 2  # its place among the operands of a call with no bias
SNAKE_COTANGENTS = [Target(f"{kind}snake_cotangent").full_name() for kind in ("", "anti_alias_")]
REARRANGING = {
    "sdy.sharding_constraint",
    *(f"stablehlo.{name}" for name in ("optimization_barrier", "reshape", "pad")),
}


def fuse_sums(
    ctx: Context, value: Any, aval: ShapedArray, *, into_snakes: bool, depth: int = MAX_DEPTH
) -> None:
    """Rewrites the sums that give `value`, of type `aval`. Every value keeps its meaning."""
    if depth == 0 or not is_result_of(value := _before_constraints(value), "add"):
        return
    add = value.owner
    for term in list(add.operands):
        fuse_sums(ctx, term, aval, into_snakes=into_snakes, depth=depth - 1)
    for term, other in (list(add.operands), list(add.operands)[::-1]):
        with ir.InsertionPoint(add):
            if (call := _find_gradient_call(term, uses=1)) is not None:
                total = _call_again(ctx, call, RESIDUAL, other, aval.dtype, {"residual": True})
            elif into_snakes and (call := _find_snake_cotangent(term, other)) is not None:
                total = _with_addend(call, other)
            else:
                continue
            # Later equations hold on to the sum's value, so it stays, as `total + 0`.
            total = reshape(total, value.type.shape)
            plain = ctx.replace(avals_in=[], avals_out=[ShapedArray(aval.shape, aval.dtype)])
            (zeros,) = lower_function(plain, lambda: [jnp.zeros(aval.shape, aval.dtype)], [])
        add.operands[0], add.operands[1] = total, zeros
        return


def fuse_slope(ctx: Context, g: Any, primal: Any, activation: Activation) -> Any | None:
    """`g` times the slope at `primal`, which is a layer's result. None if no kernel can give it."""
    call, forward = _find_gradient_call(g, uses=0), _find_call(primal)
    if call is None or forward is None or "slope_activation" in call_attributes(call):
        return None
    # If y was a term of a sum, a later equation will want g itself, and both calls would run.
    if not _is_read_by_layers_alone(forward.results[0]):
        return None
    dtype, changes = cast(Any, ctx.avals_out[0]).dtype, attributes_of(activation, "slope_")
    product = _call_again(ctx, call, len(call.operands), primal, dtype, changes)
    return reshape(product, g.type.shape)


def _before_constraints(value: Any) -> Any:
    """On an Auto mesh, each layer says of its signals that time is not sharded."""
    while is_result_of(value, "sharding_constraint", "sdy"):
        value = value.owner.operands[0]
    return value


def _find_call(value: Any) -> Any | None:
    """The custom call that gave `value`, in this or another shape."""
    value = before_reshapes(_before_constraints(value))
    if not is_result_of(value, "optimization_barrier"):
        return None
    return result.owner if is_result_of(result := value.owner.operands[0], "custom_call") else None


def _find_gradient_call(value: Any, uses: int) -> Any | None:
    """The same, if `value` is a signal's gradient with so many uses."""
    if len(list(value.uses)) != uses or not value.type.has_static_shape:
        return None
    if (call := _find_call(value)) is None:
        return None
    is_ours = call.attributes["call_target_name"].value == dense.TARGET
    return call if is_ours and "is_gradient" in call_attributes(call) else None


def _find_snake_cotangent(value: Any, addend: Any) -> Any | None:
    """The call that gave `value` as x's cotangent, for one sum alone, after the sum's `addend`."""
    if len(list(value.uses)) != 1 or not value.type.has_static_shape:
        return None
    if not is_result_of(value, "optimization_barrier") or (call := _find_call(value)) is None:
        return None
    if call.attributes["call_target_name"].value not in SNAKE_COTANGENTS:
        return None
    attributes = call_attributes(call)
    is_plain = attributes.keys().isdisjoint(["has_addend", "axis_shown_last"])
    is_of_x = value.owner.operands[0] == call.results[0] and attributes["live"].value & 1
    is_ready = not isinstance(addend, ir.OpResult) or addend.owner.is_before_in_block(call)
    has_aliases = "output_operand_aliases" in call.attributes
    return call if is_plain and is_of_x and is_ready and not has_aliases else None


def _with_addend(call: Any, addend: Any) -> Any:
    """A Snake's cotangent call again, plus `addend`. It takes over the other results."""
    again = copy_call(call, call.results.types, {"has_addend": ir.BoolAttr.get(True)}, [addend])
    for old, new in list(zip(call.results, again.results, strict=True))[1:]:
        old.replace_all_uses_with(new)
    return apart(again.results[0])


def _is_read_by_layers_alone(value: Any) -> bool:
    def is_read_by_a_layer(user: Any) -> bool:
        if user.name in REARRANGING:
            return _is_read_by_layers_alone(user.results[0])
        return user.name == "stablehlo.custom_call"

    users = [use.owner.operation for use in value.uses]
    return bool(users) and all(map(is_read_by_a_layer, users))


def _call_again(
    ctx: Context, call: Any, place: int, operand: Any, dtype: Any, changes: dict[str, Any]
) -> Any:
    """With an `operand` of the result's size. All arrays of a gradient's call have one dtype."""
    attributes = call_attributes(call)
    del attributes["is_gradient"]
    operands, shape = list(call.operands), call.results[0].type.shape
    operands.insert(place, reshape(operand, shape))
    inputs = [ShapedArray(tuple(operand.type.shape), dtype) for operand in operands]
    ctx = ctx.replace(avals_in=inputs, avals_out=[ShapedArray(tuple(shape), dtype)])
    again = CustomCall(attributes | changes, has_shard_axis="has_shard_axis" in attributes)
    return emit(ctx, dense.TARGET, again, operands)[0]
