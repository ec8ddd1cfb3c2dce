"""Looks at where an operand comes from, at lowering, to save work that XLA cannot fuse away."""

import math
from collections.abc import Sequence
from typing import Any

from jax.extend.mlir import ir


def is_result_of(value: Any, operation: str, dialect: str = "stablehlo") -> bool:
    return isinstance(value, ir.OpResult) and value.owner.operation.name == f"{dialect}.{operation}"


def before_reshapes(value: Any) -> Any:
    while is_result_of(value, "reshape") or _moves_only_ones(value):
        value = value.owner.operands[0]
    return value


def _moves_only_ones(value: Any) -> bool:
    """Whether it is a transpose or a broadcast that leaves every element where it is."""
    if is_result_of(value, "transpose"):
        axes, sizes = value.owner.attributes["permutation"], value.type.shape
    elif is_result_of(value, "broadcast_in_dim"):
        axes = value.owner.attributes["broadcast_dimensions"]
        sizes = value.owner.operands[0].type.shape
    else:
        return False
    order = [axis for axis, size in zip(axes, sizes, strict=True) if size != 1]
    is_same_size = value.type.has_static_shape and math.prod(sizes) == math.prod(value.type.shape)
    return is_same_size and order == sorted(order)


def before_repeating(value: Any) -> tuple[Any, tuple[int, ...]] | None:
    """If `value` repeats an array along leading axes: that array, and its shape with those as 1."""
    if not is_result_of(value, "broadcast_in_dim"):
        return None
    source, full = value.owner.operands[0], value.type.shape
    axes = list(value.owner.attributes["broadcast_dimensions"])
    sizes = dict(zip(axes, source.type.shape, strict=True))
    shape = tuple(sizes.get(axis, 1) for axis in range(len(full)))
    first = next((axis for axis, size in enumerate(shape) if size != 1), len(shape))
    repeats = axes == sorted(axes) and list(shape[first:]) == full[first:]
    return (source, shape) if repeats and math.prod(full) < 2**31 else None


def before_swapping(value: Any) -> Any | None:
    """If `value` is `x.mT`, then `x`."""
    if not is_result_of(value, "transpose"):
        return None
    *leading, rows, columns = order = list(value.owner.attributes["permutation"])
    return value.owner.operands[0] if [*leading, columns, rows] == sorted(order) else None


def call_attributes(call: Any) -> dict[str, Any]:
    """Those of a custom call that its binding reads."""
    return {each.name: each.attr for each in call.attributes["mhlo.backend_config"]}


def copy_call(
    call: Any, types: Sequence[Any], changes: dict[str, Any], like_first: Sequence[Any] = ()
) -> Any:
    """A custom call again, just before itself, with results of those types and more attributes.

    Args:
        like_first: More operands, of the first one's rank.
    """
    attributes = {name: call.attributes[name] for name in call.attributes}
    attributes["mhlo.backend_config"] = ir.DictAttr.get(call_attributes(call) | changes)
    layouts = list(attributes["operand_layouts"])
    attributes["operand_layouts"] = ir.ArrayAttr.get(layouts + layouts[:1] * len(like_first))
    return ir.Operation.create(
        call.name, types, [*call.operands, *like_first], attributes,
        loc=call.location, ip=ir.InsertionPoint(call),
    )  # fmt: skip


def is_donated(value: Any) -> bool | None:
    """Whether `value` is a donated argument of the program, or None if it is not an argument.

    XLA lets a custom call write over an operand only if the call says that it always does, and then
    copies an operand that must survive. So a kernel should say so only when that is free.
    """
    if not isinstance(value, ir.BlockArgument):
        return None
    function: Any = value.owner.owner.operation
    if function.name != "func.func" or function.attributes["sym_name"].value != "main":
        return None
    if "arg_attrs" not in function.attributes:
        return False
    attributes = function.attributes["arg_attrs"][value.arg_number]
    return "tf.aliasing_output" in attributes or "jax.buffer_donor" in attributes
