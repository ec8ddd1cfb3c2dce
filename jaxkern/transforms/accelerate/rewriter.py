"""Applies the rules to a program, and to the programs inside it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary

import jax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from jaxkern._core.arguments import is_concrete
from jaxkern._core.primitive import KEEPS_OPS
from jaxkern.transforms.accelerate import anti_alias, convolution, joint, product
from jaxkern.transforms.accelerate.layouts import join_kernel_layouts
from jaxkern.transforms.accelerate.parameters import join_snake_parameters
from jaxkern.transforms.accelerate.report import Reporter
from jaxkern.transforms.graph import Graph, Node, Value, bind, rewrite

CONVOLUTION_RULES: list[Callable[[Node], None]] = [
    convolution.recognise,
    anti_alias.recognise,
    convolution.fuse_prologue,
    convolution.fuse_epilogue,
]
RULES = [*CONVOLUTION_RULES, product.fuse_gate, product.fuse_epilogue]

# JAX passes the constants of these bodies as operands, one for each of the body's arguments.
TAKE_CONSTANTS = ("remat2", "checkpoint", "shard_map")

# The parameters that hold the programs to rewrite. Derivative rules and all else stay as they are.
BODIES = {
    **dict.fromkeys(["jit", "scan", "remat2", "checkpoint", "shard_map"], ("jaxpr",)),
    **dict.fromkeys(["closed_call", "custom_jvp_call", "custom_vjp_call"], ("call_jaxpr",)),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "cond": ("branches",),
}


class Rewriter:
    """It keeps each rewritten body for as long as JAX keeps the original, so that JAX's caches of
    compiled programs still hit."""

    def __init__(self, reporter: Reporter | None = None) -> None:
        self._reporter = reporter
        self._bodies: WeakKeyDictionary[Any, _Body | None] = WeakKeyDictionary()

    def run(self, jaxpr: ClosedJaxpr, *, inlines: bool) -> list[Any]:
        graph = self._rewritten(Graph(jaxpr, inlines=inlines))
        return graph.run() if graph else jaxpr_as_fun(jaxpr)()

    def _rewritten(self, graph: Graph) -> Graph | None:
        """None if no rule applies."""
        graph.apply(*RULES)
        # A report leaves out the passes that would change no row, but only their order. And a
        # transform that reads this program needs each layer on its own.
        if not self._reporter:
            join_snake_parameters(graph)
            join_kernel_layouts(graph)
        if not KEEPS_OPS.value:
            graph.apply(joint.fuse_residual_unit)
        if not (self._reporter or KEEPS_OPS.value):
            joint.join_branches(graph)
        for node in graph:
            if self._reporter:
                self._reporter.add(node)
            originals = {name: node.params[name] for name in BODIES.get(node.name, ())}
            bodies = jax.tree.map(partial(self._body, node), originals)
            if any(isinstance(body, _Body) for body in jax.tree.leaves(bodies)):
                rewrite(node, _WithBodies(node.inputs, bodies))
        return graph if any(node.op for node in graph) else None

    def _body(self, node: Node, jaxpr: Any) -> Any:
        """A `_Body`, or `jaxpr` itself if no rule applies."""
        has_constants = node.name in TAKE_CONSTANTS and any(map(_is_constant, node.inputs))
        bodies: Any = {} if has_constants else self._bodies
        if jaxpr not in bodies:
            graph = Graph(jaxpr)
            for inner, outer in (
                zip(graph.inputs, node.inputs, strict=True) if has_constants else ()
            ):
                inner.known = outer.known if inner.shape == outer.shape else None
            is_closed = isinstance(jaxpr, ClosedJaxpr)
            bodies[jaxpr] = _Body(graph, is_closed) if self._rewritten(graph) else None
        return bodies[jaxpr] or jaxpr


def _is_constant(value: Value) -> bool:
    return value.known is not None and is_concrete(value.known)


@dataclass(frozen=True)
class _Body:
    graph: Graph
    is_closed: bool

    @cached_property
    def jaxpr(self) -> Any:
        """It is traced where it is first used, inside any `shard_map` that the original was in."""
        avals = [value.aval for value in self.graph.inputs]
        traced = jax.make_jaxpr(self.graph.run)(*avals)
        if traced.consts:  # which not every primitive allows in its body
            traced = jax.make_jaxpr(jax.jit(jaxpr_as_fun(traced)))(*avals)
        return traced if self.is_closed else traced.jaxpr


@dataclass(frozen=True)
class _WithBodies:
    inputs: Sequence[Value]
    bodies: dict[str, Any]

    def __call__(self, arrays: Sequence[Any], node: Node) -> Sequence[Any]:
        p = node.params
        if node.eqn.primitive.name != "shard_map":
            jaxprs = jax.tree.map(lambda b: b.jaxpr if isinstance(b, _Body) else b, self.bodies)
            return bind(node.eqn, arrays, p | jaxprs)
        return jax.shard_map(
            lambda *shards: tuple(self.bodies["jaxpr"].graph.run(*shards)), mesh=p["mesh"],
            in_specs=p["in_specs"], out_specs=p["out_specs"], axis_names=p["newly_manual_axes"],
            check_vma=p["check_vma"],
        )(*arrays)  # fmt: skip
