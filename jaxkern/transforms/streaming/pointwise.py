"""The rules for equations that treat each step on its own."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxkern._core.primitive import KernelPrimitive, vary_alike
from jaxkern._core.rowwise import RowwisePrimitive
from jaxkern.transforms.graph import Node, bind
from jaxkern.transforms.streaming.clock import EPOCH, Positions
from jaxkern.transforms.streaming.signal import Signal, Stage, Timing, aligned, along
from jaxkern.transforms.streaming.timeline import Timeline, Unstreamable, time_axis

LINEAR = (
    "add", "add_any", "broadcast_in_dim", "concatenate", "copy", "neg", "reshape", "slice",
    "squeeze", "stack", "sub", "tile", "transpose",
)  # fmt: skip

# If one of these works along time, its result has another size there, which is checked.
POINTWISE = (
    "abs", "acos", "acosh", "and", "argmax", "argmin", "asin", "asinh", "atan", "atan2", "atanh",
    "bessel_i0e", "bessel_i1e", "bitcast_convert_type", "cbrt", "ceil", "clamp", "clz", "complex",
    "conj", "convert_element_type", "cosh", "digamma", "div", "dot_general", "dynamic_slice", "eq",
    "erf", "erf_inv", "erfc", "exp", "exp2", "expm1", "floor", "ge", "gt", "igamma", "igammac",
    "imag", "integer_pow", "is_finite", "le", "lgamma", "log", "log1p", "log2", "logistic", "lt",
    "lt_to", "le_to", "eq_to", "matmul", "max", "min", "mul", "name", "ne", "nextafter", "not",
    "one_minus_square", "or", "polygamma", "population_count", "pow", "real", "reduce_and",
    "reduce_max", "reduce_min", "reduce_or", "reduce_precision", "reduce_prod", "reduce_sum",
    "reduce_xor", "rem", "round", "rsqrt", "select_n", "shift_left", "shift_right_arithmetic",
    "shift_right_logical", "sign", "sinh", "snake", "split", "sqrt", "square", "stop_gradient",
    "tan", "tanh", "unstack", "xor", "zeta",
)  # fmt: skip

# These can mix steps and keep their number. Each gives the axes that it works along.
WORKS_ALONG: dict[str, Callable[[dict[str, Any]], Iterable[int]]] = {
    "fft": lambda p: range(-len(p["fft_lengths"]), 0),
    "rev": lambda p: p["dimensions"],
    "sort": lambda p: [p["dimension"]],
    "top_k": lambda p: [p.get("axis", -1)],
}


def pointwise(
    f: Callable[..., Sequence[Array]],
    operands: Sequence[Any],
    avals: Sequence[Any],
    degree: float = math.inf,
) -> list[Signal]:
    """Results of those types, from `f(steps, *arrays)`. An operand is a signal or an array."""
    signals = [each for each in operands if isinstance(each, Signal)]
    timing = aligned(signals)
    if any(aval.shape[time_axis(aval.shape)] != timing.size for aval in avals):
        raise Unstreamable("it works along time")

    def apply(steps: int, arrays: Iterable[Array]) -> Sequence[Array]:
        remaining = iter(arrays)
        return f(steps, *(next(remaining) if isinstance(x, Signal) else x for x in operands))

    if not all(each.generate for each in signals):
        stage = Stage(signals, lambda chunk, *arrays: apply(chunk.steps, arrays))
        return stage.results(timing, *avals)

    @cache
    def at(positions: Positions) -> Sequence[Array]:
        generators: Any = [each.generate for each in signals]
        return apply(len(positions.offset), [generate(positions) for generate in generators])

    degree = degree if any(each.degree for each in signals) else 0
    return [
        Signal(aval, timing, generate=lambda positions, n=n: at(positions)[n], degree=degree)  # type: ignore[misc]
        for n, aval in enumerate(avals)
    ]


def each_step(node: Node, *operands: Any) -> list[Signal]:
    """The equation itself, at the chunk's size."""
    if node.name in WORKS_ALONG:
        check_not_along(WORKS_ALONG[node.name](node.params), operands)
    avals = [value.aval for value in node.outputs]
    return pointwise(replay(node), operands, avals, _degree(node, operands))


def replay(node: Node) -> Callable[..., Sequence[Array]]:
    """Takes the steps, and then the operands."""

    def run(steps: int, *arrays: Array) -> Sequence[Array]:
        def resized(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(map(resized, value))
            return steps if jax.export.is_symbolic_dim(value) else value

        with node.context():
            params = {name: resized(value) for name, value in node.params.items()}
            return bind(node.eqn, vary_alike(arrays), params)

    return run


def check_not_along(axes: Iterable[int], operands: Sequence[Any]) -> None:
    axes = list(axes)
    for x in operands:
        if isinstance(x, Signal) and (x.axis in axes or x.axis - x.aval.ndim in axes):
            raise Unstreamable("it works along time")


def from_positions(node: Node, timeline: Timeline, *operands: Array) -> list[Signal]:
    """`arange` along time, or an array that is repeated along it."""
    if node.name not in ("iota", "broadcast_in_dim"):
        raise Unstreamable("it makes a signal out of nothing but the clip's length")
    aval, axis = node.output.aval, time_axis(node.output.shape)
    counts = node.name == "iota" and node.params["dimension"] == axis

    def generate(positions: Positions) -> Array:
        (array,) = replay(node)(len(positions.offset), *operands)
        if not counts:
            return array
        return jnp.broadcast_to(along(positions.astype(aval.dtype), axis, aval.ndim), array.shape)

    timing = Timing.of_size(timeline, aval.shape[axis])
    return [Signal(aval, timing, generate=generate, degree=counts)]


def sinusoid(node: Node, angle: Signal) -> list[Signal]:
    """A rotary position's angle keeps its precision: whole turns are taken out of each epoch."""
    if angle.degree != 1 or angle.aval.dtype != jnp.float32 or not (at := angle.generate):
        return each_step(node, angle)

    def generate(positions: Positions) -> Array:
        zero = jnp.zeros(1, jnp.int32)
        gain = at(Positions(zero, zero + EPOCH)) - at(Positions(zero, zero))
        epochs = along(positions.epoch.astype(jnp.float32), angle.axis, angle.aval.ndim)
        within = at(Positions(jnp.zeros_like(positions.epoch), positions.offset))
        return within + epochs * jnp.arctan2(jnp.sin(gain), jnp.cos(gain))

    return each_step(node, Signal(angle.aval, angle.timing, generate=generate))


def _degree(node: Node, operands: Sequence[Any]) -> float:
    degrees = [each.degree if isinstance(each, Signal) else 0 for each in operands]
    is_float = jnp.issubdtype(node.outputs[0].dtype, jnp.floating)
    if node.name in LINEAR or (node.name == "convert_element_type" and is_float):
        return max(degrees)
    if node.name in ("mul", "dot_general") or (node.name == "div" and is_float and not degrees[1]):
        return sum(degrees)
    return math.inf


def gather(node: Node, table: Any, indices: Any) -> list[Signal]:
    """Such as an embedding."""
    is_ours = isinstance(node.eqn.primitive, KernelPrimitive)
    p = node.params
    check_not_along([p["axis"]] if is_ours else p["dimension_numbers"].start_index_map, [table])
    if not is_ours and isinstance(table, Signal) and isinstance(indices, Signal):
        _check_batched(table, p["dimension_numbers"])
    return each_step(node, table, indices)


def scatter(node: Node, x: Any, indices: Any, updates: Any) -> list[Signal]:
    """Such as `x.at[..., :2].set(0)`."""
    numbers = node.params["dimension_numbers"]
    if not (isinstance(x, Signal) and isinstance(updates, Signal)):
        raise Unstreamable("it writes to particular steps")
    check_not_along(numbers.scatter_dims_to_operand_dims, [x])
    if isinstance(indices, Signal):
        _check_batched(x, numbers)
    return each_step(node, x, indices, updates)


def _check_batched(x: Signal, numbers: Any) -> None:
    if x.axis not in numbers.operand_batching_dims:
        raise Unstreamable("one step's indices reach other steps")


def dynamic_update_slice(node: Node, x: Any, update: Any, *starts: Any) -> list[Signal]:
    if not isinstance(update, Signal):
        raise Unstreamable("it writes to particular steps")
    return each_step(node, x, update, *starts)


def rowwise(node: Node, *operands: Any) -> list[Signal]:
    """One of our ops, or an extension's. It says which of its axes are independent."""
    primitive: RowwisePrimitive = node.eqn.primitive
    params = {name: value for name, value in node.params.items() if name != "implementation"}
    core = primitive.core(*(value.aval for value in node.inputs), **params)
    weights = primitive.weights(**params).operands
    for index, x in enumerate(operands):
        if isinstance(x, Signal):
            check_not_along(range(x.aval.ndim) if index in weights else core.axes(x.aval.ndim), [x])
    return each_step(node, *operands)
