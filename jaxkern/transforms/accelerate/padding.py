"""Recognises a signal's padding along time."""

from typing import NamedTuple

import numpy as np

from jaxkern.transforms.accelerate.views import TIME, View, sliced_steps
from jaxkern.transforms.constants import evaluate_constant
from jaxkern.transforms.graph import Node, Value


class Zeros(NamedTuple):
    """Step t of x is at `before + t * spacing`, and all other steps are zeros."""

    x: View
    before: int
    spacing: int


class Edges(NamedTuple):
    """x between repeats of its first and its last step. `before` counts those of the first."""

    x: Value
    before: int


def zero_padding(padded: View) -> Zeros | None:
    time, node = padded.axis(TIME), padded.value.made_by("pad", "scatter")
    if time is None or not node:
        return None
    found = _read_pad(node, time) if node.name == "pad" else _read_scatter(node, time)
    if not found or found[0].aval.size == 0:
        return None
    x, before, spacing = found
    return Zeros(padded.at(x), before, spacing)


def _read_pad(node: Node, time: int) -> tuple[Value, int, int] | None:
    edges = list(node.params["padding_config"])
    before, after, between = along = edges.pop(time)
    if node.inputs[1].scalar != 0 or not all(isinstance(n, int | np.integer) for n in along):
        return None
    if min(before, after) < 0 or any(tuple(each) != (0, 0, 0) for each in edges):
        return None
    return node.inputs[0], int(before), int(between) + 1


def _read_scatter(node: Node, time: int) -> tuple[Value, int, int] | None:
    """`zeros.at[:, before::spacing].set(x)`."""
    (zeros, indices, x), numbers = node.inputs, node.params["dimension_numbers"]
    others = tuple(axis for axis in range(len(zeros.shape)) if axis != time)
    axes = (
        numbers.update_window_dims,
        numbers.inserted_window_dims,
        numbers.scatter_dims_to_operand_dims,
    )
    if zeros.scalar != 0 or tuple(map(tuple, axes)) != (others, (time,), (time,)):
        return None
    if len(x.shape) != len(zeros.shape) or any(x.shape[n] != zeros.shape[n] for n in others):
        return None
    if (steps := evaluate_constant(indices)) is None or steps.size < 2:
        return None
    steps = steps.ravel()
    gaps = np.diff(steps)
    is_regular = gaps.min() == gaps.max() > 0 and steps[0] >= 0 and steps[-1] < zeros.shape[time]
    return (x, int(steps[0]), int(gaps[0])) if is_regular else None


def edge_padding(padded: Value, time: int) -> Edges | None:
    """`jnp.pad(x, ..., mode="edge")`."""
    node = _before_empty_joins(padded).made_by("concatenate")
    if not node or node.params["dimension"] != time or len(node.inputs) != 3:
        return None
    first, x, last = node.inputs
    steps = x.shape[time]
    if repeated_step(first, time) != (x, 0) or repeated_step(last, time) != (x, steps - 1):
        return None
    return Edges(_before_empty_joins(x), first.shape[time])


def _before_empty_joins(value: Value) -> Value:
    while node := value.made_by("concatenate"):
        if len(parts := [each for each in node.inputs if each.aval.size != 0]) != 1:
            break
        (value,) = parts
    return value


def repeated_step(value: Value, time: int) -> tuple[Value, int] | None:
    """The array and its step that `value` repeats along time."""
    outer, inner = value.shape[:time], value.shape[time + 1 :]
    while node := value.made_by("broadcast_in_dim", "reshape", "tile"):
        (source,), rank = node.inputs, len(value.shape)
        shape, kept = source.shape, list(node.params.get("broadcast_dimensions", ()))
        end = len(shape) - len(inner)
        if (
            end < time
            or (shape[:time], shape[end:]) != (outer, inner)
            or node.params.get("dimensions")
        ):
            return None
        if kept and kept[:time] + kept[end:] != [*range(time), *range(rank - len(inner), rank)]:
            return None
        value = source
    if not (value.node and (ends := sliced_steps(value.node, time))) or ends[1] - ends[0] != 1:
        return None
    return value.node.inputs[0], ends[0]
