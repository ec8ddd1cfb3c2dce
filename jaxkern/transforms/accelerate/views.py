"""Follows an array's axes through transposes, and through reshapes that only add or drop a 1.

Our ops take a fixed order of axes, with the channels last. `Axes` gives, for each axis of a
user's array, its place in that order, counted from the end. An axis of size 1 has None.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkern._core.broadcasting import broadcast_to, with_size
from jaxkern.transforms.graph import Node, Value

Axes = tuple[int | None, ...]
Read = Callable[[Value], Any]

TIME, CHANNELS = -2, -1
IDENTITIES = ("copy", "unfused")


class View(NamedTuple):
    value: Value
    axes: Axes

    @classmethod
    def of(cls, value: Value, order: Sequence[int] | None = None) -> "View":
        """`order` lists the value's axes in our order, which by default is its own."""
        rank = len(value.shape)
        places = np.argsort(range(rank) if order is None else order) - rank
        return cls(value, tuple(places.tolist())).at(value)

    def axis(self, place: int) -> int | None:
        return self.axes.index(place) if place in self.axes else None

    def shape(self, rank: int) -> tuple[Any, ...]:
        """In our order."""
        sizes = dict(zip(self.axes, self.value.shape, strict=True))
        return tuple(sizes.get(place, 1) for place in range(-rank, 0))

    def at(self, value: Value) -> "View":
        """The same axes in another value, which may be shorter along them."""
        pairs = zip(self.axes, value.shape, strict=True)
        return View(value, tuple(None if size == 1 else place for place, size in pairs))

    def holding(self, array: Array) -> "View":
        """The same axes in a value that is that array."""
        return View(Value(jax.typeof(array), known=array), self.axes)

    def resized(self, axis: int, size: int) -> "View":
        shape = with_size(self.value.shape, axis, size)
        return View(Value(self.value.aval.update(shape=shape)), self.axes)

    def before(self) -> "View":
        """The same elements, at the earliest value that holds them."""
        view = self
        while (node := view.value.node) and (axes := _follow(node, view.axes, False)) is not None:
            view = View(node.inputs[0], axes)
        return view

    def after(self, node: Node) -> "View | None":
        """The same elements in the node's result, if it only rearranges them."""
        axes = _follow(node, self.axes, True)
        return None if axes is None else View(node.output, axes)

    def to_ours(self, array: Array, rank: int) -> Array:
        order = np.argsort([0 if place is None else place for place in self.axes], stable=True)
        return jnp.transpose(array, order.tolist()).reshape(self.shape(rank))

    def from_ours(self, array: Array) -> Array:
        """With all of the value's type."""
        aval, places = self.value.aval, [place for place in self.axes if place is not None]
        units = [place for place in range(-array.ndim, 0) if place not in places]
        array = array.transpose([*places, *units]).reshape(aval.shape).astype(aval.dtype)
        if jax.typeof(array).sharding.spec != aval.sharding.spec:
            array = broadcast_to(array, aval)
        if jax.typeof(array).weak_type == aval.weak_type:
            return array
        return lax.convert_element_type_p.bind(
            array, new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None
        )


def _follow(node: Node, axes: Axes, is_forward: bool) -> Axes | None:
    if node.name in IDENTITIES:
        return axes
    if node.name == "transpose":
        order = node.params["permutation"]
        return tuple(axes[axis] for axis in (order if is_forward else np.argsort(order)))
    if node.name not in ("reshape", "squeeze", "broadcast_in_dim") or _permutes(node):
        return None
    known, wanted = (node.inputs[0].shape, node.output.shape)[:: 1 if is_forward else -1]
    if [n for n in known if n != 1] != [n for n in wanted if n != 1]:
        return None
    places = (place for place, n in zip(axes, known, strict=True) if n != 1)
    return tuple(None if n == 1 else next(places) for n in wanted)


def _permutes(node: Node) -> bool:
    order = node.params.get("broadcast_dimensions") or node.params.get("dimensions") or ()
    return list(order) != sorted(order)


def per_channel(value: Value, axis: int | None) -> Value | None:
    """If `value` varies along no other axis: the array that has just one element for each channel,
    or one for all."""
    while node := value.made_by("broadcast_in_dim"):
        kept = list(node.params["broadcast_dimensions"])
        value, axis = node.inputs[0], kept.index(axis) if axis in kept else None
    return value if all(size == 1 for n, size in enumerate(value.shape) if n != axis) else None


def sliced_steps(node: Node, axis: int | None) -> tuple[Any, Any] | None:
    """Its start and its limit, if it is a slice of consecutive elements along that axis alone."""
    if node.name != "slice" or axis is None or set(node.params["strides"] or [1]) != {1}:
        return None
    sizes = enumerate(zip(node.inputs[0].shape, node.output.shape, strict=True))
    if any(old != new for n, (old, new) in sizes if n != axis):
        return None
    return node.params["start_indices"][axis], node.params["limit_indices"][axis]


def slice_along(node: Node, axis: int | None) -> tuple[int, Any] | None:
    """The same, unless its start is symbolic."""
    ends = sliced_steps(node, axis)
    return (int(ends[0]), ends[1]) if ends and isinstance(ends[0], int | np.integer) else None
