"""The rules that put several convolutions in one launch. They come after all others."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxkern._core.members import MAX_MEMBERS
from jaxkern._core.sharding import gathered, spec_of
from jaxkern.ops.conv.joint import branches_p, residual_unit_p
from jaxkern.transforms.accelerate.convolution import Convolution
from jaxkern.transforms.accelerate.layer import with_derivative_of
from jaxkern.transforms.accelerate.views import TIME, Read
from jaxkern.transforms.graph import Graph, Node, Value, rewrite

# Elements of a result, past which branches gain nothing from sharing a launch. Run one after
# another, they need less memory, and find their signals in the L2 cache. The anti-aliased Snake's
# kernels take longer to start, so they gain for longer.
MAX_BRANCH_SIZE, MAX_ANTI_ALIASED_SIZE = 2**22, 2**25


@dataclass(frozen=True)
class Joint:
    """Under derivatives, its layers run one after another, each with its own rule."""

    layers: Sequence[Convolution]

    @property
    def results(self) -> list[Value]:
        raise NotImplementedError

    def run(self, read: Read) -> list[Array]:
        raise NotImplementedError

    @property
    def inputs(self) -> list[Value]:
        inside = {layer.y.value for layer in self.layers}
        values = (value for layer in self.layers for value in layer.inputs if value not in inside)
        return list(dict.fromkeys(values))

    def __call__(self, arrays: Sequence[Any], node: Node) -> Sequence[Array]:
        def together(*arrays: Any) -> list[Array]:
            return self.run(dict(zip(self.inputs, arrays, strict=True)).__getitem__)

        def apart(*arrays: Any) -> list[Array]:
            known = dict(zip(self.inputs, arrays, strict=True))
            for layer in self.layers:
                (known[layer.y.value],) = layer([known[value] for value in layer.inputs], node)
            return [known[value] for value in self.results]

        if all(layer.has_our_derivative for layer in self.layers):
            return together(*arrays)
        return with_derivative_of(apart, together)(*arrays)


class ResidualUnit(Joint):
    @property
    def results(self) -> list[Value]:
        return [self.layers[1].y.value]

    def run(self, read: Read) -> list[Array]:
        first, second = self.layers
        middle = second.x.value
        stand_in = jnp.zeros_like(read(first.x.value), shape=middle.shape)  # only its type is used
        operands, layer = second.member(lambda value: stand_in if value is middle else read(value))
        members = first.member(read), (operands._replace(x=None), layer)
        (y,) = residual_unit_p.apply(members, first.implementation)
        return [second.y.from_ours(gathered(y, TIME))]


class Branches(Joint):
    @property
    def results(self) -> list[Value]:
        return [layer.y.value for layer in self.layers]

    def run(self, read: Read) -> list[Array]:
        members = [layer.member(read) for layer in self.layers]
        results = branches_p.apply(members, self.layers[0].implementation)
        return [
            layer.y.from_ours(gathered(y, TIME))
            for layer, y in zip(self.layers, results, strict=True)
        ]


def fuse_residual_unit(node: Node) -> None:
    """Its lowering has the last word. This only finds the shape of one."""
    second = _joinable(node)
    if not (second and second.window.taps == 1 and second.residuals):
        return
    middle = second.x.value
    first = _joinable(middle.node) if middle.node and middle.sole_user is node else None
    is_read_again = middle in (*second.weights(), second.bias, *(r.value for r in second.residuals))
    if first and first.y == second.x and not is_read_again and _kind(first) == _kind(second):
        rewrite(node, ResidualUnit((first, second)))


def join_branches(graph: Graph) -> None:
    """Layers at one depth are independent, so those that are alike can run as one."""
    if any(node.eqn.effects for node in graph):  # whose order must hold
        return
    groups = [group for group in _alike_at_each_depth(graph) if len(group) > 1]
    for group in groups:
        layers: Any = [node.op for node in group]
        graph.merge(group, Branches(layers))
    if groups:
        graph.sort()


def _alike_at_each_depth(graph: Graph) -> Iterator[list[Node]]:
    depths: dict[Node | None, int] = {None: 0}
    alike = defaultdict(list)
    for node in graph:
        layer = _joinable(node)
        depths[node] = bool(layer) + max((depths[value.node] for value in node.inputs), default=0)
        if layer and _is_small(layer):
            shapes = layer.x.shape(layer.rank), layer.y.shape(layer.rank)
            alike[depths[node], shapes, _kind(layer)].append(node)
    for nodes in alike.values():
        yield from (nodes[n : n + MAX_MEMBERS] for n in range(0, len(nodes), MAX_MEMBERS))


def _is_small(layer: Convolution) -> bool:
    size, is_anti_aliased = layer.y.value.aval.size, getattr(layer.prologue, "anti_alias", False)
    most = MAX_ANTI_ALIASED_SIZE if is_anti_aliased else MAX_BRANCH_SIZE
    return isinstance(size, int) and size <= most


def _joinable(node: Node) -> Convolution | None:
    """Its layer, if that is dense, has a kernel, and needs no pass of its own before or after."""
    if not isinstance(layer := node.op, Convolution) or not layer.has_dense_kernel:
        return None
    axes = ((view.value.aval, view.axis(TIME)) for view in (layer.x, layer.y))
    return None if any(n is not None and spec_of(aval)[n] for aval, n in axes) else layer


def _kind(layer: Convolution) -> tuple[Any, ...]:
    """What the layers of one launch must agree on."""
    y = layer.y.value.aval
    places = zip(layer.y.axes, spec_of(y), strict=True)
    sharded = frozenset((place, axes) for place, axes in places if axes)
    return (
        layer.rank,
        y.dtype,
        sharded,
        y.manual_axis_type,
        layer.implementation,
        layer.origin.eqn.ctx,
    )
