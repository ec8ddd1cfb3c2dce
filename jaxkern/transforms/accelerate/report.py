"""`explain`'s table."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields
from typing import Any

import jax

from jaxkern._core import routes
from jaxkern._core.primitive import KernelPrimitive
from jaxkern.transforms.accelerate import convolution, product
from jaxkern.transforms.accelerate.joint import Joint
from jaxkern.transforms.accelerate.layer import FusedLayer, type_name
from jaxkern.transforms.graph import Node, Op, Value, bind, rewrite
from jaxkern.transforms.source import source_line

LAYER_SCOPE = "jaxkern_layer_"


@dataclass
class Row:
    source: str
    layer: str
    fused: str = ""
    runs: str = "unchanged"
    why: str = ""


class Report(list[Row]):
    def __repr__(self) -> str:
        table = [[each.name for each in fields(Row)], *map(astuple, self)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        on_kernels = sum(row.runs != "unchanged" and not row.why for row in self)
        return "\n".join([*lines, f"{on_kernels} of {len(self)} layers run wholly on kernels."])


class Reporter:
    """Gives each layer a name scope, by which its route is known once the program is lowered."""

    def __init__(self) -> None:
        self._rows: dict[str, list[Row]] = {}

    def add(self, node: Node) -> None:
        if isinstance(node.op, Joint):
            rows = list(map(_describe_layer, node.op.layers))
        else:
            rows = list(filter(None, [_describe(node)]))
        if rows:
            self._rows[scope := f"{LAYER_SCOPE}{len(self._rows)}"] = rows
            if not rows[0].why:
                rewrite(node, _InScope(node.inputs, node.op, scope))

    def report(self, log: routes.Log) -> Report:
        pairs = [(scope, row) for scope, rows in self._rows.items() for row in rows]
        for scope, row in pairs:
            if route := log.routes.get(scope):
                names = (
                    name.removeprefix("jaxkern_").rpartition("_v")[0] for name in route.kernels
                )
                row.runs = " + ".join([*dict.fromkeys(names), *["formula"] * bool(route.reasons)])
                row.why = "; ".join(dict.fromkeys(route.reasons))
        return Report(row for _, row in pairs)


@dataclass(frozen=True)
class _InScope:
    inputs: Sequence[Value]
    op: Op | None
    scope: str

    def __call__(self, arrays: Sequence[Any], node: Node) -> Sequence[Any]:
        routes.note_scope(self.scope)
        with jax.named_scope(self.scope):
            return self.op(arrays, node) if self.op else bind(node.eqn, arrays, node.params)


def _describe_layer(layer: FusedLayer) -> Row:
    return Row(source_line(layer.origin.source), layer.describe(), ", ".join(layer.parts()))


def _describe(node: Node) -> Row | None:
    op: Any = node.op
    if isinstance(op, FusedLayer):
        return _describe_layer(op)
    if op:
        return Row(source_line(node.source), op.describe())
    is_ours = isinstance(node.eqn.primitive, KernelPrimitive) and node.eqn.primitive.has_kernel
    if not (is_ours or node.name in (*convolution.LAX, "dot_general")):
        return None
    line, types = source_line(node.source), [type_name(v.dtype, v.shape) for v in node.inputs[:2]]
    if is_ours:
        return Row(line, f"{node.name} {types[0]}")
    if node.name != "dot_general":
        return Row(line, f"convolution {' by '.join(types)}", why=convolution.obstacle(node) or "")
    if not (linear := product.read_product(node)):
        return Row(line, f"product {' by '.join(types)}", why="it is no plain product with weights")
    has_epilogue = any(linear.with_epilogue().parts())
    why = "XLA is as fast at these sizes" if has_epilogue else "there is nothing to fuse into it"
    return Row(line, linear.describe(), why=why)
