"""Finds out at lowering whether a buffer is the caller's to keep.

XLA lets a custom call write over an operand only if the call says that it always does, and then
copies an operand that must survive. So a kernel should say so only when that is free.
"""

from typing import Any

from jax.extend.mlir import ir


def before_reshapes(value: Any) -> Any:
    while isinstance(value, ir.OpResult) and value.owner.operation.name == "stablehlo.reshape":
        value = value.owner.operands[0]
    return value


def is_donated(value: Any) -> bool | None:
    """Whether `value` is a donated argument of the program, or None if it is not an argument."""
    if not isinstance(value, ir.BlockArgument):
        return None
    function: Any = value.owner.owner.operation
    if function.name != "func.func" or function.attributes["sym_name"].value != "main":
        return None
    if "arg_attrs" not in function.attributes:
        return False
    attributes = function.attributes["arg_attrs"][value.arg_number]
    return "tf.aliasing_output" in attributes or "jax.buffer_donor" in attributes
