"""Lets a kernel read or write a part of each clip in a larger buffer, so that nothing is copied.

A binding that allows this takes an attribute with the part's offset in elements, its lines and its
columns. See `take_part` in ffi_src/ops/conv/binding.h.
"""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jaxkern._core.origins import before_reshapes, call_attributes, copy_call, is_result_of
from jaxkern._core.partitioning import reshape

ALIGNMENT_BYTES = 16


class PartOf(NamedTuple):
    """Stands for that attribute, which a call gets if this operand turns out to be a slice."""

    operand: int


def before_slicing(value: Any, itemsize: int) -> tuple[Any, tuple[int, int, int]] | None:
    """If `[clips, lines, columns]` is a part of each clip of a buffer: the buffer, and the part.

    A vector counts as one line of one clip.
    """
    if not is_result_of(sliced := before_reshapes(value), "slice"):
        return None
    op, (clips, lines, columns) = sliced.owner, [1, 1, *value.type.shape][-3:]
    shape = op.operands[0].type.shape
    cut = [axis for axis, size in enumerate(shape) if size != sliced.type.shape[axis]]
    if len(cut) != 1 or set(op.attributes["strides"]) != {1} or 0 in value.type.shape:
        return None
    (axis,), width = cut, math.prod(shape[cut[0] + 1 :])
    offset = op.attributes["start_indices"][axis] * width
    starts = math.gcd(offset, shape[axis] * width * (clips > 1))
    if math.prod(shape[:axis]) != clips or starts * itemsize % ALIGNMENT_BYTES:
        return None
    return reshape(op.operands[0], [clips, shape[axis], width]), (offset, lines, columns)


def with_room_before(value: Any, room: int, itemsize: int, targets: Collection[str]) -> Any | None:
    """`[..., steps, width]` at the end of a buffer with `room` more steps, which hold anything.

    It rewrites the call that gave `value`, if that is of one of the `targets`. Any other reader of
    `value` then costs a copy.
    """
    *leading, steps, width = value.type.shape
    if not value.type.has_static_shape or width * itemsize % ALIGNMENT_BYTES:
        return None
    if not is_result_of(barrier := before_reshapes(value), "optimization_barrier"):
        return None
    if not is_result_of(y := barrier.owner.operands[0], "custom_call"):
        return None
    call, member, clips = y.owner, y.result_number, math.prod(leading)
    if call.attributes["call_target_name"].value not in targets or y.type.shape[0] != clips:
        return None
    attributes = call_attributes(call)
    members = attributes["members"].value if "members" in attributes else 1
    if "has_shard_axis" in attributes or len(call.results) != members:
        return None

    types = list(call.results.types)
    types[member] = ir.RankedTensorType.get([clips, room + steps, width], y.type.element_type)
    name = f"{member}.y_part" if member else "y_part"
    part = mlir.ir_attribute(np.array([room * width, *y.type.shape[1:]], np.int64))
    results = list(copy_call(call, types, {name: part}).results)
    buffer = results[member]
    with ir.InsertionPoint(call):
        own = stablehlo.slice(buffer, [0, room, 0], types[member].shape, [1, 1, 1])
        results[member] = reshape(own, y.type.shape)
    for old, new in zip(call.results, results, strict=True):
        old.replace_all_uses_with(new)
    call.erase()
    return reshape(buffer, [*leading, room + steps, width])
