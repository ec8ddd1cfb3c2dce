"""Looks at where an operand comes from, at lowering, to save work that XLA cannot fuse away."""

import math
from typing import Any

from jax.extend.mlir import ir


def is_result_of(value: Any, operation: str, dialect: str = "stablehlo") -> bool:
    return isinstance(value, ir.OpResult) and value.owner.operation.name == f"{dialect}.{operation}"


def before_reshapes(value: Any) -> Any:
    while is_result_of(value, "reshape"):
        value = value.owner.operands[0]
    return value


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
