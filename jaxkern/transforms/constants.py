"""Computes a program's small constants, such as a filter or some indices, while it is traced."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params

from jaxkern._core.arguments import is_concrete
from jaxkern.transforms.graph import Graph, Node, Value, ancestors, bind

MAX_NODES = 500
MESH_CASTS = ("pvary", "reshard", "sharding_constraint")


class _NotConstant(Exception):
    pass


def evaluate_constant(value: Value) -> np.ndarray | None:
    """Its array, if a few plain equations compute that from constants."""
    if len(nodes := ancestors(value, (), MAX_NODES)) > MAX_NODES:
        return None
    has_x64 = jax.enable_x64.value

    def evaluate() -> np.ndarray | None:
        try:
            with jax.enable_x64(has_x64):
                return np.asarray(_evaluate(nodes, {}, [value])[0])
        except _NotConstant:
            return None

    with ThreadPoolExecutor(1) as pool:  # a new thread is outside every trace and mesh
        return pool.submit(evaluate).result()


def _evaluate(nodes: Sequence[Node], arrays: dict[Value, Any], results: Sequence[Value]) -> Any:
    def read(value: Value) -> Any:
        if value in arrays:
            return arrays[value]
        if value.known is None or not is_concrete(value.known):
            raise _NotConstant
        return value.known

    for node in nodes:
        arrays.update(zip(node.outputs, _run(node, list(map(read, node.inputs))), strict=True))
    return list(map(read, results))


def _run(node: Node, operands: list[Any]) -> Sequence[Any]:
    """On one device, whatever mesh it was traced on."""
    if node.name in MESH_CASTS:
        return operands
    if node.name == "custom_jvp_call":
        body = Graph(node.params["call_jaxpr"])
        return _evaluate(list(body), dict(zip(body.inputs, operands, strict=True)), body.outputs)
    is_static = all(isinstance(size, int) for value in node.outputs for size in value.shape)
    is_collective = "axis_name" in node.params or node.name.startswith(("psum", "pmax", "pmin"))
    has_bodies = any(True for _ in jaxprs_in_params(node.params))
    if node.op or node.eqn.effects or has_bodies or is_collective or not is_static:
        raise _NotConstant
    unsharded = dict.fromkeys({"sharding", "out_sharding"} & node.params.keys())
    return bind(node.eqn, operands, node.params | unsharded)
