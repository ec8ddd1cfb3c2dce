"""Turns indexing back into slices. With a symbolic size, jnp writes every index as a gather."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxkern.transforms.graph import Graph, Node, Value, rewrite

UNCHANGING = ("convert_element_type", "copy", "pvary")


class Column(NamedTuple):
    """A gather's indices for one axis: `start + step * arange(n)`, or only `start`."""

    start: Any
    step: int = 0
    along: int | None = None


@dataclass(frozen=True)
class _Replacement:
    inputs: Sequence[Value]
    f: Callable[..., Any]

    def __call__(self, arrays: Sequence[Any], node: Node) -> Sequence[Any]:
        return [self.f(*arrays)]


def read_with_slices(jaxpr: Any) -> Graph:
    """Its graph, in the form that rules know from programs of fixed sizes."""
    graph = Graph(jaxpr)
    for node in graph:
        if node.name == "concatenate":
            _drop_empty_parts(node)
        elif node.name == "gather" and "slice_sizes" in node.params:
            _as_slice(node)
    if not any(node.op for node in graph):
        return graph
    return Graph(jax.make_jaxpr(graph.run)(*(value.aval for value in graph.inputs)))


def _drop_empty_parts(node: Node) -> None:
    """`jnp.pad` adds those on every axis that it leaves alone."""
    parts, axis = [each for each in node.inputs if each.aval.size != 0], node.params["dimension"]
    if 0 < len(parts) < len(node.inputs):
        rewrite(node, _Replacement(parts, lambda *arrays: lax.concatenate(arrays, axis)))


def _as_slice(node: Node) -> None:
    (x, indices), numbers = node.inputs, node.params["dimension_numbers"]
    if numbers.operand_batching_dims or not any(map(jax.export.is_symbolic_dim, x.shape)):
        return
    cast = indices.made_by(*UNCHANGING)
    joined = (cast.inputs[0] if cast else indices).made_by("concatenate")
    columns: Any = list(map(_column, joined.inputs if joined else [indices]))
    if not all(columns) or len(columns) != len(numbers.start_index_map):
        return

    sizes, counted = list(node.params["slice_sizes"]), {}
    starts, strides = [0] * len(sizes), [1] * len(sizes)
    for axis, (start, step, along) in zip(numbers.start_index_map, columns, strict=True):
        starts[axis] = start
        if along is not None:
            if sizes[axis] != 1 or step <= 0:
                return
            sizes[axis], strides[axis] = (indices.shape[along] - 1) * step + 1, step
            counted[along] = axis
    limits = [start + size for start, size in zip(starts, sizes, strict=True)]

    def take(x: Any) -> Any:
        return lax.slice(x, starts, limits, strides).reshape(node.output.shape)

    if _keeps_order(node, counted) and _is_within(starts, limits, x.shape):
        rewrite(node, _Replacement([x], take))


def _keeps_order(node: Node, counted: dict[int, int]) -> bool:
    """Whether the result's axes are x's, in order. `counted` has x's for each of the indices'."""
    numbers, (x, indices) = node.params["dimension_numbers"], node.inputs
    if counted.keys() != set(range(len(indices.shape) - 1)):
        return False
    whole = (axis for axis in range(len(x.shape)) if axis not in numbers.collapsed_slice_dims)
    indexed = (counted[axis] for axis in sorted(counted))
    axes = [
        next(whole if n in numbers.offset_dims else indexed) for n in range(len(node.output.shape))
    ]
    return axes == sorted(axes)


def _is_within(starts: Sequence[Any], limits: Sequence[Any], shape: Sequence[Any]) -> bool:
    """A gather would clamp or fill what is not."""
    try:
        return all(a >= 0 and b <= n for a, b, n in zip(starts, limits, shape, strict=True))
    except jax.errors.InconclusiveDimensionOperation:
        return False


def _column(value: Value) -> Column | None:
    """None unless it is one of those."""
    node: Any = value.node
    if not np.issubdtype(value.dtype, np.integer):
        return None
    if value.scalar is not None:
        return Column(int(value.scalar))
    if value.made_by("dim_as_value"):
        return Column(node.params["dim"])
    if value.made_by("iota"):
        return Column(0, 1, node.params["dimension"])
    if not value.made_by("add", "mul", "rev", "broadcast_in_dim", *UNCHANGING):
        return None
    parts: Any = list(map(_column, node.inputs))
    if not all(parts):
        return None
    column = min(parts, key=lambda part: part.along is None)
    start, step, along = column
    if node.name in ("add", "mul"):
        other = parts[parts[0] is column]
        if other.along is not None or (node.name == "mul" and not isinstance(other.start, int)):
            return None
        if node.name == "add":
            return Column(start + other.start, step, along)
        return Column(start * other.start, step * other.start, along)
    if along is None or node.name in UNCHANGING:
        return column
    count = node.inputs[0].shape[along]
    if node.name == "rev":
        is_flipped = along in node.params["dimensions"]
        return Column(start + (count - 1) * step, -step, along) if is_flipped else column
    along = node.params["broadcast_dimensions"][along]
    return Column(start, step, along) if value.shape[along] == count else None
