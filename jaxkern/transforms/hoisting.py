"""Separates what a program computes from its weights alone, so that this can run once.

That includes the layouts that the convolutions put their weights in. Those appear only when a layer
is lowered, so each layer is first replaced by what it would lower to.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxkern._core.custom_call import Uncovered, call_p
from jaxkern._core.primitive import Formula
from jaxkern.ops.conv.joint import JointPrimitive
from jaxkern.ops.conv.primitive import layer_p
from jaxkern.transforms.graph import CALLS, Graph, Node, Value, run_nodes

# Elements of a result. Past that, a CUDA graph that runs anti-aliased layers side by side is faster
# than a launch that they share.
MAX_SHARED_IN_GRAPH = 2**20


class Hoisted:
    """`f(weights, *arguments)` as `run(prepare(weights, all keys), *arguments)`, on one device.

    Args:
        weights, arguments: Their types. The weights are a list of arrays.
        numbering: Gives equal computations equal keys, in all the programs that share it.

    Attributes:
        keys: One for each of the prepared arrays that `run` takes.
    """

    def __init__(
        self,
        f: Callable[..., Any],
        weights: Sequence[Any],
        arguments: Sequence[Any],
        device: Any,
        numbering: dict[Hashable, int],
    ) -> None:
        jaxpr, results = jax.make_jaxpr(f, return_shape=True)(weights, *arguments)
        self._tree: Any = jax.tree.structure(results)
        self._graph = Graph(jax.make_jaxpr(partial(_expanded, device, jaxpr))(*jaxpr.in_avals))
        self._weights = self._graph.inputs[: len(weights)]
        self._arguments = self._graph.inputs[len(weights) :]

        keys = self._number(numbering)
        self._early = [node for node in self._graph if node.outputs and node.output in keys]
        self._late, values = self._trace_back(keys)
        self._prepared = {value: keys[value] for value in values}
        self.keys = list(dict.fromkeys(self._prepared.values()))

    def prepare(self, weights: Sequence[Array], keys: Sequence[int]) -> list[Array]:
        values = {key: value for value, key in self._prepared.items()}
        arrays = dict(zip(self._weights, weights, strict=True))
        return run_nodes(self._early, arrays, [values[key] for key in keys])

    def run(self, prepared: Sequence[Array], *arguments: Any) -> Any:
        by_key = dict(zip(self.keys, prepared, strict=True))
        arrays = {value: by_key[key] for value, key in self._prepared.items()}
        arrays.update(zip(self._arguments, jax.tree.leaves(arguments), strict=True))
        return self._tree.unflatten(run_nodes(self._late, arrays, self._graph.outputs))

    def _number(self, numbering: dict[Hashable, int]) -> dict[Value, int]:
        """The key of each value that depends on no argument. Those that do depend on a weight are
        left in `_weighted`."""

        def number(description: Hashable) -> int:
            return numbering.setdefault(description, len(numbering))

        keys = {value: number(index) for index, value in enumerate(self._weights)}
        self._weighted = set(keys)
        for node in self._graph:
            is_early = all(value in keys or value.known is not None for value in node.inputs)
            if not is_early or node.eqn.effects or node.eqn.primitive is call_p:
                continue
            for value in node.inputs:
                if value not in keys:
                    keys[value] = number((value.aval, np.asarray(value.known).tobytes()))
            call = node.eqn.primitive, *node.params.items(), *map(keys.get, node.inputs)
            keys.update((value, number((call, n))) for n, value in enumerate(node.outputs))
            if not self._weighted.isdisjoint(node.inputs):
                self._weighted.update(node.outputs)
        return keys

    def _trace_back(self, keys: dict[Value, int]) -> tuple[list[Node], list[Value]]:
        """The nodes that run on every call, and the prepared values that they read. A broadcast is
        left to XLA, which fuses it, and so is whatever comes from constants alone."""
        late: set[Node] = {node for node in self._graph if node.eqn.effects}
        pending = [*self._graph.outputs, *(value for node in late for value in node.inputs)]
        prepared = {}
        while pending:
            value = pending.pop()
            if value in self._weighted and not value.made_by("broadcast_in_dim"):
                prepared[value] = keys[value]
            elif value.node and value.node not in late:
                late.add(value.node)
                pending += value.node.inputs
        return sorted(late, key=lambda node: node.index), sorted(prepared, key=keys.__getitem__)


def _expanded(device: Any, jaxpr: Any, *operands: Array) -> list[Array]:
    """Runs it with no calls, and with each convolution as its kernel or its formula."""
    graph = Graph(jaxpr)
    arrays: dict[Value, Any] = dict(zip(graph.inputs, operands, strict=True))
    for node in graph:
        inputs = [arrays.get(value, value.known) for value in node.inputs]
        if node.name in CALLS:
            results = _expanded(device, node.params[CALLS[node.name]], *inputs)
        elif lowered := _lowered(node, device):
            results = _expanded(device, jax.make_jaxpr(lowered)(*inputs), *inputs)
        else:
            results = list(node.run(inputs))
        arrays.update(zip(node.outputs, results, strict=True))
    return [arrays.get(value, value.known) for value in graph.outputs]


def _lowered(node: Node, device: Any) -> Formula | None:
    """What a convolution lowers to on the device. One that must raise an error is left to do so."""
    primitive, params = node.eqn.primitive, dict(node.params)
    if not (primitive is layer_p or isinstance(primitive, JointPrimitive)):
        return None
    implementation, avals = params.pop("implementation"), [value.aval for value in node.inputs]
    try:
        gpus = [device] if device.platform == "gpu" else []
        hardware = primitive.hardware("cuda" if gpus else device.platform, gpus, warn=False)
    except Uncovered:
        return None
    if isinstance(primitive, JointPrimitive) and _is_faster_apart(node):
        return partial(primitive.formula, **node.params)
    if implementation == "xla":
        return partial(primitive.formula, **params)
    substitute = primitive.substitute(hardware, *avals, **node.params)
    return substitute or partial(primitive.call, hardware, **params)


def _is_faster_apart(joint: Node) -> bool:
    snake = joint.params["layers"][0].snake
    return bool(snake and snake.anti_alias and joint.output.aval.size > MAX_SHARED_IN_GRAPH)
