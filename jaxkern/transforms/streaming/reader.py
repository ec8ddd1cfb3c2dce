"""Reads a traced network into stages, by a table with a rule for each primitive.

A rule takes the node and its operands, and returns its results. Each is a `Signal`, or else an
array: whatever has no time axis, such as a weight, is computed at once.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxkern._core.rowwise import RowwisePrimitive
from jaxkern.transforms.accelerate.anti_alias import AntiAliasedSnake
from jaxkern.transforms.accelerate.convolution import LAX, Convolution
from jaxkern.transforms.accelerate.parameters import join_snake_parameters
from jaxkern.transforms.accelerate.rewriter import CONVOLUTION_RULES
from jaxkern.transforms.constants import MESH_CASTS
from jaxkern.transforms.graph import CALLS, Graph, Node
from jaxkern.transforms.source import source_line
from jaxkern.transforms.streaming import (
    anti_alias,
    convolutions,
    extending,
    pointwise,
    recurrences,
    resizing,
    spectra,
)
from jaxkern.transforms.streaming.signal import Signal
from jaxkern.transforms.streaming.slices import read_with_slices
from jaxkern.transforms.streaming.timeline import Timeline, Unstreamable

Rule = Callable[..., Sequence[Any]]

RULES: dict[Any, Rule] = {
    **dict.fromkeys([*pointwise.LINEAR, *pointwise.POINTWISE], pointwise.each_step),
    **dict.fromkeys(pointwise.WORKS_ALONG, pointwise.each_step),
    **dict.fromkeys(["sin", "cos"], pointwise.sinusoid),
    **dict.fromkeys(
        [*MESH_CASTS, "device_put", "optimization_barrier", "unfused"], lambda _, *xs: xs
    ),
    **dict.fromkeys(["scatter", "scatter-add", "scatter-mul"], pointwise.scatter),
    "gather": pointwise.gather,
    "dynamic_update_slice": pointwise.dynamic_update_slice,
    "pad": resizing.pad,
    "slice": resizing.slice_,
    "reshape": resizing.reshape,
    **{f"reduce_window_{kind}": resizing.reduce_window for kind in ("sum", "max", "min")},
    "concatenate": extending.concatenate,
    Convolution: convolutions.convolution,
    **dict.fromkeys(LAX, convolutions.any_convolution),
    AntiAliasedSnake: anti_alias.theirs,
    "anti_alias_snake": anti_alias.ours,
    **{f"cum{kind}": recurrences.cumulative for kind in ("sum", "prod", "max", "min", "logsumexp")},
    "sliding_window_attention": recurrences.attention,
    **dict.fromkeys(["stft", "spectrogram"], spectra.analysis),
    "istft": spectra.synthesis,
}


class _Refusal(ValueError):
    """It takes a result's place, and is raised only if the network's own result needs that."""


class Reader:
    """Reads one network, and collects the `rates` of its signals that come from positions alone."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline, self._graph = timeline, cache(_with_fused_layers)
        self.rates: list[Any] = []

    def read(self, jaxpr: Any, x: Signal) -> Any:
        (y,) = self._follow(jaxpr, [x])
        if isinstance(y, _Refusal):
            raise ValueError(*y.args)
        return y

    def _follow(self, jaxpr: Any, operands: Sequence[Any]) -> list[Any]:
        graph = self._graph(jaxpr)
        known = dict(zip(graph.inputs, operands, strict=True))
        for node in graph:
            try:
                results = self._apply(node, [known.get(each, each.known) for each in node.inputs])
            except (Unstreamable, _Refusal) as why:
                if node.eqn.effects:
                    raise ValueError(*_refusal(node, why).args) from None
                results = [why] * len(node.outputs)
            for value, result in zip(node.outputs, results, strict=True):
                known[value] = _refusal(node, result) if isinstance(result, Exception) else result
        return [known.get(value, value.known) for value in graph.outputs]

    def _apply(self, node: Node, operands: list[Any]) -> Sequence[Any]:
        refusals = [each for each in operands if isinstance(each, _Refusal)]
        if refusals and node.name != "concatenate":
            raise refusals[0]
        if node.name == "dim_as_value":
            raise Unstreamable("it uses the clip's length, which is known only at the end")
        if refusals or any(isinstance(each, Signal) for each in operands):
            return self._find_rule(node)(node, *operands)
        if not any(jax.export.is_symbolic_dim(n) for each in node.outputs for n in each.shape):
            return node.run(operands)
        if node.name in CALLS:
            return self._call(node, *operands)
        (signal,) = pointwise.from_positions(node, self._timeline, *operands)
        self.rates += {signal.timing.rate} - set(self.rates)
        return [signal]

    def _find_rule(self, node: Node) -> Rule:
        if node.name in CALLS:
            return self._call
        if node.name == "scan":
            is_over_time = jax.export.is_symbolic_dim(node.params["length"])
            return recurrences.scan_over_time if is_over_time else self._unroll
        if rule := RULES.get(node.name or type(node.op)):
            return rule
        if isinstance(node.eqn.primitive, RowwisePrimitive):
            return pointwise.rowwise
        raise Unstreamable("there is no rule for it")

    def _call(self, node: Node, *operands: Any) -> Sequence[Any]:
        body = node.params[CALLS[node.name]]
        if node.name.startswith("custom_") and not _is_part_of_jax(body):
            operands = tuple(_guarded(source_line(node.source), each) for each in operands)
        return self._follow(body, operands)

    def _unroll(self, node: Node, *operands: Any) -> Sequence[Any]:
        """A scan over layers. Each of them has a state of its own."""
        constants, carry, xs = recurrences.split_scan_operands(node, operands)
        carried = len(carry)
        if any(isinstance(each, Signal) for each in xs):
            raise Unstreamable("it scans over an axis of a signal")
        order = slice(None, None, -1 if node.params["reverse"] else 1)
        layers = []
        for index in range(node.params["length"])[order]:
            results = self._follow(
                node.params["jaxpr"], [*constants, *carry, *(x[index] for x in xs)]
            )
            carry = results[:carried]
            layers.append(results[carried:])
        ys = zip(zip(*layers[order], strict=True), node.outputs[carried:], strict=True)
        return [*carry, *(_stack(parts, value.aval) for parts, value in ys)]


def _stack(parts: Sequence[Any], aval: Any) -> Any:
    if refusals := [each for each in parts if isinstance(each, _Refusal)]:
        return refusals[0]
    if not isinstance(parts[0], Signal):
        return jnp.stack(parts)
    return pointwise.pointwise(lambda _, *arrays: [jnp.stack(arrays)], parts, [aval])[0]


def _with_fused_layers(jaxpr: Any) -> Graph:
    graph = read_with_slices(jaxpr)
    graph.apply(*CONVOLUTION_RULES)
    join_snake_parameters(graph)
    return graph


def _refusal(node: Node, why: Exception) -> _Refusal:
    if isinstance(why, _Refusal):
        return why
    node = getattr(node.op, "origin", node)
    name = node.eqn.primitive.name.removeprefix("guarded_")
    return _Refusal(f"{source_line(node.source)}: cannot stream {name}, because {why}")


def _is_part_of_jax(body: Any) -> bool:
    """The rules of `jax.nn.relu` and its kin differ from their bodies' only at a kink."""
    return Path(body.jaxpr.debug_info.func_filename or "").is_relative_to(Path(jax.__file__).parent)


def _guarded(line: str, x: Any) -> Any:
    """A rule was traced for whole clips, so it cannot run on a chunk. Nor may its body stand in."""
    if not isinstance(x, Signal):
        return _without_derivative(line, x)
    return pointwise.pointwise(
        lambda _, a: [_without_derivative(line, a)], [x], [x.aval], x.degree
    )[0]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _without_derivative(line: str, x: Array) -> Array:
    return x


@_without_derivative.defjvp
def _(line: str, primals: Any, tangents: Any) -> Any:
    raise NotImplementedError(
        f"{line}: a stream cannot be differentiated through a function with a derivative rule of "
        "its own. Differentiate the network on whole clips."
    )
