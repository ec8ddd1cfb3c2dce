"""A jaxpr as a graph that can be matched against, edited and run.

Plain `jit` calls are inlined, so that a pattern may cross them. Every other equation is one node,
whatever programs it holds. Nothing here recurses along the graph, so it may be of any length.
"""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal

from jaxkern.transforms.scalars import fold_scalars, scalar_of
from jaxkern.transforms.source import is_user_code

# Calls, with the parameter that holds the body. Only derivatives can tell them from that body.
CALLS = {
    **dict.fromkeys(["jit", "remat2", "checkpoint"], "jaxpr"),
    **dict.fromkeys(["closed_call", "custom_jvp_call", "custom_vjp_call"], "call_jaxpr"),
}


@dataclass(eq=False)
class Value:
    """An array of the program.

    Attributes:
        node: The one that computes it. An argument and a constant have none.
        known: A constant's array, which may be a tracer of some outer transform.
        scalar: The number in all of its elements, if that is plain to see.
        users: How many times each live node reads it.
    """

    aval: Any
    node: "Node | None" = None
    known: Any = None
    scalar: float | None = None
    users: Counter["Node"] = field(default_factory=Counter)

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.aval.shape

    @property
    def dtype(self) -> Any:
        return self.aval.dtype

    @property
    def sole_user(self) -> "Node | None":
        return next(iter(self.users)) if len(self.users) == 1 == self.users.total() else None

    def made_by(self, *names: str) -> "Node | None":
        return self.node if self.node and self.node.name in names else None


class Op(Protocol):
    """What a rewrite puts in an equation's place."""

    @property
    def inputs(self) -> Sequence[Value]: ...

    def __call__(self, arrays: Sequence[Any], node: "Node") -> Sequence[Any]: ...


@dataclass(eq=False)
class Node:
    """`eqn`, or else the `op` that has taken its place. `index` is its place in the program."""

    eqn: Any
    inputs: Sequence[Value]
    source: Any
    index: int
    outputs: Sequence[Value] = ()
    op: Op | None = None
    is_live: bool = True

    @property
    def name(self) -> str:
        return self.eqn.primitive.name if self.eqn and not self.op else ""

    @property
    def params(self) -> dict[str, Any]:
        return self.eqn.params

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @contextmanager
    def context(self) -> Iterator[None]:
        """The names, source line, mesh and metadata that the equation was traced with."""
        names = source_info_util.current_name_stack() + self.source.name_stack
        with (
            source_info_util.user_context(self.source.traceback, name_stack=names),
            self.eqn.ctx.manager,
        ):
            yield

    def run(self, arrays: Sequence[Any]) -> Sequence[Any]:
        with self.context():
            return self.op(arrays, self) if self.op else bind(self.eqn, arrays, self.params)


def bind(eqn: JaxprEqn, arrays: Sequence[Any], params: dict[str, Any]) -> Sequence[Any]:
    results = eqn.primitive.bind(*arrays, **eqn.primitive.get_bind_params(params))
    return results if eqn.primitive.multiple_results else [results]


class Graph:
    """Its nodes are in the program's order. A node dies with its last user, unless it has effects.

    Args:
        jaxpr: Open or closed.
        inlines: Whether to inline `jit` calls.
    """

    def __init__(self, jaxpr: Any, *, inlines: bool = True) -> None:
        self._nodes: list[Node] = []
        self._inlines = inlines
        self.inputs = [Value(var.aval) for var in getattr(jaxpr, "jaxpr", jaxpr).invars]
        self.outputs = self._read(jaxpr, self.inputs, None, False)
        _use(Node(None, self.outputs, None, len(self._nodes)))
        for node in reversed(self._nodes):
            if _is_needed(node):
                _use(node)
            else:
                node.is_live = False

    def __iter__(self) -> Iterator[Node]:
        return (node for node in self._nodes if node.is_live)

    def run(self, *arrays: Any) -> list[Any]:
        return run_nodes(list(self), dict(zip(self.inputs, arrays, strict=True)), self.outputs)

    def apply(self, *rules: Callable[[Node], None]) -> None:
        """Each rule sees every live node in turn, and then the next rule does."""
        for rule in rules:
            for node in self:
                rule(node)

    def merge(self, nodes: Sequence[Node], op: Op) -> None:
        """Has `op` give all the nodes' results, in order. `sort` must follow."""
        *others, kept = nodes
        kept.outputs = [value for node in nodes for value in node.outputs]
        for value in kept.outputs:
            value.node = kept
        rewrite(kept, op)
        for node in others:
            node.is_live = False
            _release(node, node.inputs)

    def insert(self, op: Op, avals: Sequence[Any], like: Node) -> Sequence[Value]:
        """The results of a new node, which has the context of that one. `sort` must follow."""
        node = Node(like.eqn, list(op.inputs), like.source, -len(self._nodes), op=op)
        node.outputs = [Value(aval, node) for aval in avals]
        self._nodes.append(node)
        _use(node)
        return node.outputs

    def sort(self) -> None:
        """Puts every node after those that it reads, and otherwise keeps their order."""
        missing = {node: {value.node for value in node.inputs if value.node} for node in self}
        ready = [(node.index, node) for node, sources in missing.items() if not sources]
        heapq.heapify(ready)
        self._nodes = []
        while ready:
            self._nodes.append(node := heapq.heappop(ready)[1])
            for user in {user for value in node.outputs for user in value.users if user.eqn}:
                missing[user].remove(node)
                if not missing[user]:
                    heapq.heappush(ready, (user.index, user))
        for index, node in enumerate(self._nodes):
            node.index = index

    def _read(
        self, jaxpr: Any, inputs: Sequence[Value], call: Any, is_library: bool
    ) -> list[Value]:
        """`call` is the source of the call that is being inlined."""
        constants = map(_constant, getattr(jaxpr, "consts", ()))
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

        def read(atom: Any) -> Value:
            return _constant(atom.val, atom.aval) if isinstance(atom, Literal) else values[atom]

        for eqn in jaxpr.eqns:
            operands, source = list(map(read, eqn.invars)), eqn.source_info
            if call:  # a library's jitted function keeps the traceback of whoever called it first
                names = call.name_stack + source.name_stack
                source = (call if is_library else source).replace(name_stack=names)
            if self._inlines and _is_plain_call(eqn):
                body = eqn.params["jaxpr"]
                is_users = is_user_code(body.jaxpr.debug_info.func_filename or "")
                results = self._read(body, operands, source, not is_users)
            else:
                node = Node(eqn, operands, source, len(self._nodes))
                node.outputs = results = [Value(var.aval, node) for var in eqn.outvars]
                if len(results) == 1:
                    results[0].scalar = fold_scalars(eqn, [each.scalar for each in operands])
                self._nodes.append(node)
            values.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))


def rewrite(node: Node, op: Op) -> None:
    """Has `op` give the node's results. What only the old equation needed dies."""
    old, node.op, node.inputs = node.inputs, op, list(op.inputs)
    _use(node)
    _release(node, old)


def _release(node: Node, values: Sequence[Value]) -> None:
    released = [(node, value) for value in values]
    while released:
        user, value = released.pop()
        value.users[user] -= 1
        if not value.users[user]:
            del value.users[user]
        if (source := value.node) and source.is_live and not _is_needed(source):
            source.is_live = False
            released += [(source, each) for each in source.inputs]


def as_function(result: Value, *inputs: Value) -> Callable[..., Any]:
    """Computes `result` from `inputs`, as the graph does now. Later rewrites do not change it."""
    nodes = [replace(node) for node in ancestors(result, inputs)]
    return lambda *arrays: run_nodes(nodes, dict(zip(inputs, arrays, strict=True)), [result])[0]


def _constant(array: Any, aval: Any = None) -> Value:
    return Value(aval or jax.typeof(array), known=array, scalar=scalar_of(array))


def _is_plain_call(eqn: JaxprEqn) -> bool:
    """Whether it is a `jit` that says nothing about shardings, layouts, donation or compiling."""
    if eqn.primitive.name != "jit":
        return False
    p = eqn.params
    shardings = *p["in_shardings"], *p["out_shardings"]
    return (
        not any(isinstance(each, jax.sharding.Sharding) for each in shardings)
        and not any(
            (*p["in_layouts"], *p["out_layouts"], *p["donated_invars"], p["compiler_options_kvs"])
        )
        and all(each.ctx == eqn.ctx for each in p["jaxpr"].eqns)
    )


def _use(node: Node) -> None:
    for value in node.inputs:
        value.users[node] += 1


def _is_needed(node: Node) -> bool:
    return bool(node.eqn.effects) or any(value.users for value in node.outputs)


def ancestors(value: Value, inputs: Sequence[Value], most: float = math.inf) -> list[Node]:
    """In order. It stops at `inputs`, and once it has found more than `most`."""
    found: set[Node] = set()
    pending = [value]
    while pending and len(found) <= most:
        if (each := pending.pop()) not in inputs and each.node and each.node not in found:
            found.add(each.node)
            pending += each.node.inputs
    return sorted(found, key=lambda node: node.index)


def run_nodes(
    nodes: Sequence[Node], arrays: dict[Value, Any], results: Iterable[Value]
) -> list[Any]:
    """It lets go of each array after its last use, which matters outside `jit`."""
    last_user: dict[Value, Any] = {value: node for node in nodes for value in node.inputs}
    last_user |= dict.fromkeys(results)
    for node in nodes:
        outputs = node.run([arrays.get(value, value.known) for value in node.inputs])
        arrays.update(zip(node.outputs, outputs, strict=True))
        for value in node.inputs:
            if last_user[value] is node:
                arrays.pop(value, None)
    return [arrays.get(value, value.known) for value in results]
