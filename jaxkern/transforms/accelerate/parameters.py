"""Computes the parameters of all the layers' Snakes in one launch.

A program often derives each from a weight, by an exponential or a conversion. XLA would run a tiny
kernel for every layer, which on a short clip takes a sixth of the layer's own time.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxkern._core.dtypes import KERNEL_FLOATS
from jaxkern._core.sharding import result_type, spec_of
from jaxkern.ops.conv.snake import Snake
from jaxkern.transforms.accelerate.convolution import Convolution
from jaxkern.transforms.accelerate.layer import has_unusual_type
from jaxkern.transforms.accelerate.prologues import OurSnake, TheirSnake
from jaxkern.transforms.graph import Graph, Node, Value, rewrite

MIN_LAYERS = 4


@dataclass(frozen=True)
class _Parameters:
    """Gives each layer's alpha, and then its beta."""

    layers: Sequence[Any]

    @property
    def inputs(self) -> list[Value]:
        return list(dict.fromkeys(each for layer in self.layers for each in layer.prologue.inputs))

    def __call__(self, arrays: Sequence[Any], node: Node) -> list[Array]:
        read = dict(zip(self.inputs, arrays, strict=True)).__getitem__
        snakes = [layer.prologue.argument(read) for layer in self.layers]
        vectors = [each for snake in snakes for each in (snake.alpha, snake.beta)]
        sizes = [value.shape[0] for value in node.outputs]
        wide = [
            jnp.broadcast_to(v.astype(jnp.float32), n) for v, n in zip(vectors, sizes, strict=True)
        ]
        # The barrier keeps XLA from taking them apart again. A kernel reads its part in place.
        return list(lax.split(lax.optimization_barrier(jnp.concatenate(wide)), sizes))


def prepared_layers(graph: Graph, inputs: Callable[[Any], Sequence[Value]]) -> list[Node]:
    """The nodes whose op has such inputs, if all of those are known before any layer runs."""
    after_a_layer: set[Node | None] = set()
    nodes = []
    for node in graph:
        if node.eqn.effects:  # whose order must hold
            return []
        if node.op or any(value.node in after_a_layer for value in node.inputs):
            after_a_layer.add(node)
        values = inputs(node.op)
        if values and not any(value.node in after_a_layer for value in values):
            nodes.append(node)
    is_alike = all(node.eqn.ctx == nodes[0].eqn.ctx for node in nodes)
    return nodes if len(nodes) >= MIN_LAYERS and is_alike else []


def join_snake_parameters(graph: Graph) -> None:
    if not (nodes := prepared_layers(graph, _computed_inputs)):
        return
    layers: Any = [node.op for node in nodes]

    def vector_type(layer: Any) -> Any:
        avals = [value.aval for value in layer.prologue.inputs]
        return result_type(avals, layer.x.shape(layer.rank)[-1:], jnp.dtype(jnp.float32), [None])

    types = [vector_type(layer) for layer in layers for _ in range(2)]
    vectors = graph.insert(_Parameters(layers), types, like=nodes[0])
    for node, layer, alpha, beta in zip(nodes, layers, vectors[::2], vectors[1::2], strict=True):
        old = layer.prologue
        log_scale = isinstance(old, OurSnake) and old.snake.log_scale
        snake = Snake(alpha, beta, log_scale=log_scale, anti_alias=old.anti_alias)  # type: ignore[arg-type]
        rewrite(node, replace(layer, prologue=OurSnake(snake)))
    graph.sort()


def _computed_inputs(layer: Any) -> list[Value]:
    """Those of its Snake, if XLA would compute anything from them and they are not sharded."""
    if not (isinstance(layer, Convolution) and isinstance(layer.prologue, OurSnake | TheirSnake)):
        return []
    inputs = layer.prologue.inputs
    is_computed = isinstance(layer.prologue, TheirSnake) or any(value.node for value in inputs)
    is_plain = (
        layer.prologue.has_our_derivative
        and layer.x.value.dtype in KERNEL_FLOATS
        and isinstance(layer.x.shape(layer.rank)[-1], int)
        and not has_unusual_type(*inputs)
        and not any(any(spec_of(v.aval)) or v.aval.manual_axis_type.varying for v in inputs)
    )
    return inputs if is_computed and is_plain else []
