"""The rules for products with a matrix of weights. They apply only where our default would take the
kernel on Hopper, since XLA fuses more around its own product."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray

from jaxkern._core.dtypes import KERNEL_FLOATS
from jaxkern._core.precision import unless_plain_precision
from jaxkern.ops.matmul import linear_glu, matmul
from jaxkern.ops.matmul.choice import kernel_pays
from jaxkern.ops.matmul.product import Gate, Product
from jaxkern.transforms.accelerate.activations import activation_after
from jaxkern.transforms.accelerate.layer import FusedLayer, has_unusual_type, type_name
from jaxkern.transforms.accelerate.views import CHANNELS, Read, View, slice_along
from jaxkern.transforms.graph import Node, Value, rewrite

MAX_STEPS_TO_GATE = 6  # from a product to its gated unit: a bias, and rearrangements


@dataclass(frozen=True, kw_only=True)
class Linear(FusedLayer):
    """`w` is `[K, N]` in our order. If the gate is "separate", `value` is the other product."""

    w: View
    gate: Gate = "none"
    value: "Linear | None" = None

    def weights(self) -> Iterator[Value | None]:
        yield self.w.value
        yield from (self.value.w.value, self.value.bias) if self.value else ()

    def apply(self, read: Read, *, apart: bool, **epilogue: Any) -> Array:
        x, w = self.x.to_ours(read(self.x.value), self.rank), self.w.to_ours(read(self.w.value), 2)
        bias, activation = epilogue["bias"], epilogue["activation"]
        options = {"activation": activation and activation.argument, "precision": self.precision}
        options |= {"implementation": self.implementation}
        if self.gate == "none":
            return matmul(
                x, w, bias=bias, residual=next(iter(epilogue["residuals"]), None), **options
            )
        if not (value := self.value):
            return linear_glu(x, w, bias=bias, gate_first=self.gate == "first", **options)
        return linear_glu(
            x, value.w.to_ours(read(value.w.value), 2), w_gate=w, gate_bias=bias,
            bias=self.as_vector(read(value.bias)) if value.bias else None, **options,
        )  # fmt: skip

    def as_vector(self, bias: Array) -> Array:
        return jnp.broadcast_to(jnp.ravel(bias), self.w.shape(2)[-1:])

    def describe(self) -> str:
        x = type_name(self.x.value.dtype, self.x.shape(self.rank))
        return f"product {x} by {type_name('', self.w.shape(2))}"

    def parts(self) -> Iterator[str]:
        yield from super().parts()
        yield from ["gate"] * (self.gate != "none")

    def takes(self, part: str) -> bool:
        return part in ("bias", "activation") or (part == "residual" and not self.residuals)

    @property
    def pays(self) -> bool:
        (*rows, depth), dtype = self.x.shape(self.rank), self.x.value.dtype
        product = Product(
            "mk", "kn", "mn", dtype, self.precision, None, activation=self.activation,
            bias="n" if self.bias else None, gate=self.gate, residual=bool(self.residuals),
        )  # fmt: skip
        sizes = {"m": math.prod(rows), "k": depth, "n": self.w.shape(2)[1]}
        operands = [ShapedArray(tuple(sizes[c] for c in each), dtype) for each in product.labels]
        return not product.is_bare and kernel_pays(product, operands)


def read_product(node: Node) -> Linear | None:
    if node.name == "matmul":
        return _read_ours(node)
    if node.name != "dot_general":
        return None
    p, values = node.params, [*node.inputs, node.output]
    summed, batch = p["dimension_numbers"]
    if (
        batch[0]
        or len(summed[0]) != 1
        or p["out_sharding"]
        or unless_plain_precision(p["precision"])
    ):
        return None
    if node.output.dtype not in KERNEL_FLOATS or len({value.dtype for value in values}) > 1:
        return None
    # Under `vmap`, `weights @ x` has the weights first, and a transpose after it.
    user, ranks = node.output.sole_user, [len(value.shape) for value in node.inputs]
    side = int(ranks[0] != 2 or (ranks[1] == 2 and not (user and user.name == "transpose")))
    if ranks[side] != 2 or has_unusual_type(*values) or any(v.aval.size == 0 for v in values):
        return None
    rank, (along_x,), (along_w,) = ranks[1 - side], summed[1 - side], summed[side]
    order = [*(axis for axis in range(rank) if axis != along_x), along_x]
    return Linear(
        x=View.of(node.inputs[1 - side], order).before(),
        w=View.of(node.inputs[side], [along_w, 1 - along_w]),
        y=View.of(node.output, None if side else [*range(1, rank), 0]),
        rank=rank, origin=node, precision=p["precision"] or lax.Precision.DEFAULT,
    )  # fmt: skip


def _read_ours(node: Node) -> Linear | None:
    product: Product = node.params["product"]
    x, (w, *_), biases = product.split(node.inputs)
    has_matrix = (product.a, product.b) == (product.out[:-1] + "k", "kn")
    is_simple = has_matrix and product.bias in (None, "n")
    if not is_simple or product.gate != "none" or product.save or product.sharding:
        return None
    return Linear(
        x=View.of(x).before(), w=View.of(w), y=View.of(node.output), rank=len(x.shape), origin=node,
        precision=product.precision, implementation=node.params["implementation"],
        bias=next(iter(biases), None), activation=product.activation,
        residuals=(View.of(node.inputs[-1]),) * product.residual,
    ) if product.dtype == x.dtype else None  # fmt: skip


def fuse_epilogue(node: Node) -> None:
    if layer := read_product(node):
        _commit(layer.with_epilogue(), node)


def fuse_gate(node: Node) -> None:
    if (layer := read_product(node)) and not (layer := layer.with_epilogue()).residuals:
        gated = _with_separate_gate(layer) if layer.activation else _with_packed_gate(layer)
        if gated and not gated.original:
            _commit(gated, node)


def _commit(layer: Linear, node: Node) -> None:
    if (last := layer.y.value.node) and (
        layer.pays or (node.name == "matmul" and last is not node)
    ):
        rewrite(last, layer)


def _other_factor(value: Value) -> tuple[Value, Value] | None:
    """What alone it is multiplied by, and their product."""
    if not (node := value.sole_user) or node.name != "mul":
        return None
    return node.inputs[node.inputs[0] is value], node.output


def _with_separate_gate(gate: Linear) -> Linear | None:
    if not (found := _other_factor(gate.y.value)):
        return None
    other, result = found
    pending = [other]
    for _ in range(MAX_STEPS_TO_GATE):
        if not pending or not (node := pending.pop(0).node):
            continue
        if not (value := read_product(node)):
            pending += [each for each in node.inputs if each.aval.size == other.aval.size]
            continue
        value = value.with_epilogue()
        is_twin = (value.x, value.y, value.precision) == (gate.x, gate.y.at(other), gate.precision)
        if is_twin and not (value.activation or value.residuals) and other.sole_user:
            is_alike = value.w.shape(2) == gate.w.shape(2)
            return (
                replace(gate, y=gate.y.at(result), gate="separate", value=value)
                if is_alike
                else None
            )
    return None


def _with_packed_gate(layer: Linear) -> Linear | None:
    halves = _halves(layer.y)
    orders: list[tuple[Gate, Any]] = [("first", halves), ("second", halves[::-1])]
    for place, (gate, value) in orders if halves else ():
        match = activation_after(gate)
        if (
            match
            and (found := _other_factor(match.result))
            and found[0] is value
            and value.sole_user
        ):
            changes: Any = {"activation": match.activation, "original": match.original}
            return replace(layer, y=layer.y.at(found[1]), gate=place, **changes)
    return None


def _halves(z: View) -> list[Value]:
    """Those of its channels, if nothing else reads it."""
    axis, users = z.axis(CHANNELS), list(z.value.users)
    if axis is None or not isinstance(size := z.value.shape[axis], int) or size < 4:
        return []
    if len(users) == 1 and users[0].name == "split":
        is_even = (
            users[0].params["axis"] == axis and list(users[0].params["sizes"]) == [size / 2] * 2
        )
        return list(users[0].outputs) if is_even else []
    slices = {slice_along(user, axis): user for user in users[:3]}
    wanted: Any = [(0, size / 2), (size / 2, size)]
    return (
        [slices[ends].output for ends in wanted]
        if len(users) == 2 and set(wanted) == set(slices)
        else []
    )
