"""Recognises activations in any spelling, by their algebra.

A few elementwise equations of one array are expanded to a polynomial in x and in functions of x,
for negative x and for positive x. Those are compared with the polynomials of our activations.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxkern.ops.activations import Activation
from jaxkern.transforms.accelerate import polynomials as poly
from jaxkern.transforms.accelerate.polynomials import Polynomial, Unknown, X
from jaxkern.transforms.accelerate.views import IDENTITIES
from jaxkern.transforms.graph import Graph, Node, Value, as_function

MAX_NODES = 20
CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")


class Match(NamedTuple):
    """`result` is the activation of `x`.

    Attributes:
        original: Computes it as the program does, if its derivative is not ours: the program may
            have a rule of its own, or another slope at zero, as `jnp.maximum(x, 0)` has.
    """

    activation: Activation
    x: Value
    result: Value
    original: Callable[[Any], Any] | None


def activation_before(result: Value) -> Match | None:
    """The one that takes in the most of the equations that lead to `result`."""
    nodes: list[Node] = []
    frontier, found = {result}, None
    while len(nodes) < MAX_NODES:
        latest = max(frontier, key=lambda value: value.node.index if value.node else -1)
        if not (latest.node and _is_elementwise(latest.node)):
            break
        nodes.insert(0, latest.node)
        frontier = (frontier - {latest}) | set(_variables(latest.node))
        if not frontier:
            break
        if len(frontier) == 1:
            found = _match(nodes, *frontier) or found
    return found


def activation_after(x: Value) -> Match | None:
    """The same for the equations that follow x, if nothing else reads x or any step between."""
    nodes: list[Node] = []
    values, found = [x], None
    while len(nodes) < MAX_NODES and all(len(value.users) <= MAX_NODES for value in values):
        users = {user for value in values for user in value.users}.difference(nodes)
        node = min(users, key=lambda user: user.index, default=None)
        if not (node and _is_elementwise(node) and set(_variables(node)) <= set(values)):
            break
        nodes.append(node)
        values.append(node.output)
        if len(users) == 1:
            found = _match(nodes, x) or found
    return found


def _variables(node: Node) -> Iterator[Value]:
    return (value for value in node.inputs if value.scalar is None)


def _is_elementwise(node: Node) -> bool:
    return (
        (node.name in _OPERATIONS or node.name in CUSTOM_RULES)
        and len(node.outputs) == 1
        and not node.eqn.effects
        and all(value.shape == node.output.shape for value in _variables(node))
    )


def _match(nodes: Sequence[Node], x: Value) -> Match | None:
    result = nodes[-1].output
    if result.dtype != x.dtype or not jnp.issubdtype(x.dtype, jnp.floating):
        return None
    try:
        form = _Form.of(nodes, x)
    except Unknown:
        return None
    if all(not monomial for monomial, _ in form.at_nan):  # it hides a NaN, and ours do not
        return None
    tolerance = max(float(jnp.finfo(x.dtype).eps), 5e-7)  # for constants that were rounded
    for activation, negative, positive in _candidates(form):
        if poly.is_close((form.negative, form.positive), (negative, positive), tolerance):
            at_zero = form.positive if activation.name == "leaky_relu" else form.negative
            is_ours = not form.has_own_rule and form.at_zero == at_zero
            return Match(activation, x, result, None if is_ours else as_function(result, x))
    return None


class _Form(NamedTuple):
    """`at_zero` is the branch whose derivative applies there."""

    negative: Polynomial
    positive: Polynomial
    at_zero: Polynomial
    at_nan: Polynomial
    has_own_rule: bool = False

    @classmethod
    def of(cls, nodes: Sequence[Node], x: Value) -> "_Form":
        expansions = [_Expansion(sign, x.dtype) for sign in (-1, 1, 0, math.nan)]
        a, b, c, d = (each.run(nodes, {x: X}, nodes[-1].output) for each in expansions)
        return cls(a, b, c, d, expansions[0].has_own_rule)


def _candidates(form: _Form) -> Iterator[tuple[Activation, Polynomial, Polynomial]]:
    """Each of ours, for negative x and for positive x."""
    if (slope := poly.slope(form.negative)) not in (None, 0, 1):
        yield Activation("leaky_relu", slope), form.negative, X
    yield from _fixed_activations()


@cache
def _fixed_activations() -> list[tuple[Activation, Polynomial, Polynomial]]:
    one = poly.constant(1)

    def sigmoids(factor: float) -> list[Polynomial]:
        exponential = poly.function("exp", poly.scaled(X, -factor))
        logistic = poly.function("logistic", poly.scaled(X, factor))
        return [logistic, poly.reciprocal(poly.add(one, exponential))]

    def gelu(step: Polynomial) -> Polynomial:
        return poly.multiply(poly.scaled(X, 0.5), poly.add(one, step))

    cubic = poly.scaled(poly.add(X, poly.scaled(poly.power(X, 3), 0.044715)), (2 / math.pi) ** 0.5)
    smooth = {
        "tanh": [poly.function("tanh", X)],
        "sigmoid": sigmoids(1),
        "silu": [poly.multiply(X, each) for each in sigmoids(1)],
        "quick_gelu": [poly.multiply(X, each) for each in sigmoids(1.702)],
        "gelu_tanh": [gelu(poly.function("tanh", cubic))],
        "gelu_erf": [gelu(poly.erf(poly.scaled(X, 0.5**0.5)))],
    }
    return [
        *((Activation(name), each, each) for name in smooth for each in smooth[name]),
        (Activation("relu"), (), X),
        (Activation("squared_relu"), (), poly.power(X, 2)),
        (Activation("elu"), poly.add(poly.function("exp", X), poly.constant(-1)), X),
    ]


class _Expansion:
    """Runs equations on polynomials, for x of one sign. A comparison gives a plain bool."""

    def __init__(self, sign: float, dtype: Any) -> None:
        self.sign, self.dtype, self.has_own_rule = sign, dtype, False

    def run(self, nodes: Sequence[Node], known: dict[Value, Any], result: Value) -> Any:
        def read(value: Value) -> Any:
            if value not in known and value.scalar is None:
                raise Unknown
            return known[value] if value in known else poly.constant(value.scalar or 0)

        for node in nodes:
            if not _is_elementwise(node) or not self._keeps_precision(node):
                raise Unknown
            operands = list(map(read, node.inputs))
            if node.name in CUSTOM_RULES:
                known[node.output] = self._call(node, operands)
            else:
                known[node.output] = _OPERATIONS[node.name](self, node, *operands)
        return read(result)

    def signed(self, a: Polynomial, b: Polynomial) -> float:
        """A number with the sign of `a - b`, which must be a multiple of x."""
        if not (slope := poly.slope(poly.add(a, poly.scaled(b, -1)))):
            raise Unknown
        return slope * self.sign

    def choose(self, a: Polynomial, b: Polynomial, order: float) -> Polynomial:
        """`a` if `order` is positive. At a tie, JAX gives each side half of the derivative."""
        if math.isnan(order):
            return X
        return a if order > 0 else b if order < 0 else poly.scaled(poly.add(a, b), 0.5)

    def _keeps_precision(self, node: Node) -> bool:
        dtype = node.output.dtype
        if node.name in ("gt", "ge", "lt", "le"):
            return True
        is_float = jnp.issubdtype(dtype, jnp.floating) and node.inputs[-1].dtype != bool
        return is_float and (dtype == self.dtype or dtype.itemsize > self.dtype.itemsize)

    def _call(self, node: Node, operands: Sequence[Polynomial]) -> Polynomial:
        jaxpr = node.params["call_jaxpr"]
        if len(jaxpr.eqns) > MAX_NODES:
            raise Unknown
        body = Graph(jaxpr)
        nodes = [each for each in body if each.output.scalar is None]
        defined_in = (jaxpr.jaxpr.debug_info.func_filename or "").replace("\\", "/")
        if [each.name for each in nodes] == ["max"] and defined_in.endswith(
            "jax/_src/nn/functions.py"
        ):
            order = self.signed(operands[0], ())  # it is JAX's ReLU, whose slope at 0 is 0
            return self.choose(operands[0], (), order or -1)
        self.has_own_rule = True
        return self.run(nodes, dict(zip(body.inputs, operands, strict=True)), body.outputs[0])


def _select(which: Any, *cases: Polynomial) -> Polynomial:
    if not isinstance(which, bool):
        raise Unknown
    return cases[which]


# Each takes the expansion, the node and the operands.
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys([*IDENTITIES, "convert_element_type"], lambda e, n, a: a),
    **dict.fromkeys(["tanh", "logistic", "exp"], lambda e, n, a: poly.function(n.name, a)),
    "add": lambda e, n, a, b: poly.add(a, b),
    "sub": lambda e, n, a, b: poly.add(a, poly.scaled(b, -1)),
    "neg": lambda e, n, a: poly.scaled(a, -1),
    "mul": lambda e, n, a, b: poly.multiply(a, b),
    "div": lambda e, n, a, b: poly.multiply(a, poly.reciprocal(b)),
    "square": lambda e, n, a: poly.power(a, 2),
    "integer_pow": lambda e, n, a: poly.power(a, n.params["y"]),
    "pow": lambda e, n, a, b: poly.power(a, n.inputs[1].scalar),
    "expm1": lambda e, n, a: poly.add(poly.function("exp", a), poly.constant(-1)),
    "erf": lambda e, n, a: poly.erf(a),
    "erfc": lambda e, n, a: poly.add(poly.constant(1), poly.scaled(poly.erf(a), -1)),
    "max": lambda e, n, a, b: e.choose(a, b, e.signed(a, b)),
    "min": lambda e, n, a, b: e.choose(a, b, e.signed(b, a)),
    "gt": lambda e, n, a, b: e.signed(a, b) > 0,
    "ge": lambda e, n, a, b: e.signed(a, b) >= 0,
    "lt": lambda e, n, a, b: e.signed(a, b) < 0,
    "le": lambda e, n, a, b: e.signed(a, b) <= 0,
    "select_n": lambda e, n, *operands: _select(*operands),
}
