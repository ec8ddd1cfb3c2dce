"""Keeps a kernel from writing memory that it has yet to read.

On a GPU, XLA hands a custom call pointers into larger buffers: for an operand that is a slice, and
for a result that updates one. It does so even if the two are parts of one buffer, or if the result
takes over an operand's buffer and another operand is a slice of that. It does not look through an
optimisation barrier, which itself costs nothing. The handlers refuse any overlap that is left.
"""

from collections.abc import Sequence

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo


def apart(value: ir.Value) -> ir.Value:
    """`value` in a buffer of its own, rather than in a part of another."""
    return stablehlo.OptimizationBarrierOp([value]).results[0]


def apart_from(operands: Sequence[ir.Value], reused: int, in_step: Sequence[int]) -> list[ir.Value]:
    """The operands of a call that writes over operand `reused`.

    Those `in_step` may be that very array: the kernel reads each element just before writing it.
    """
    buffer = operands[reused]
    return [
        value if index == reused or (index in in_step and value == buffer) else apart(value)
        for index, value in enumerate(operands)
    ]
