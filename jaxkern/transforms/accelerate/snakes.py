"""Recognises `x + sin(alpha * x) ** 2 / divisor`, with an alpha and a divisor for each channel."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxkern.ops.conv.snake import Snake
from jaxkern.ops.snake.formula import EPSILON
from jaxkern.transforms.accelerate.views import CHANNELS, IDENTITIES, Read, View, per_channel
from jaxkern.transforms.graph import Value

MAX_FACTORS = 8

Factor = tuple[Value, int]  # and its exponent


class SnakeMatch(NamedTuple):
    """Alpha and the divisor are each a product of factors, which have a value for each channel."""

    x: Value
    alpha: list[Factor]
    divisor: list[Factor]

    @property
    def inputs(self) -> list[Value]:
        return [value for value, _ in self.alpha + self.divisor]

    @property
    def has_our_derivative(self) -> bool:
        """A factor of the sine may be 0. Our beta is then infinite, and gives it no gradient."""
        return all(exponent > 0 or value.scalar for value, exponent in self.divisor)

    def argument(self, read: Read) -> Snake:
        beta = _multiply(self.divisor, read) - EPSILON
        return Snake(_multiply(self.alpha, read), beta)

    def apart(self, x: Array, read: Read) -> Array:
        """In plain JAX, for x with its channels last."""
        factor = _multiply([(value, -exponent) for value, exponent in self.divisor], read)
        alpha, factor = (
            jnp.broadcast_to(v, x.shape) for v in (_multiply(self.alpha, read), factor)
        )
        wide = x.astype(jnp.float32)
        return (wide + factor * jnp.sin(alpha * wide) ** 2).astype(x.dtype)


def snake_before(result: View) -> SnakeMatch | None:
    """Its x may be narrower than it, as when float32 parameters meet a 16-bit signal."""
    axis = result.axis(CHANNELS)
    if not (node := result.value.made_by("add")) or result.value.dtype.itemsize > 4:
        return None
    for x, term in node.inputs, node.inputs[::-1]:
        x, (squares, scales) = before_widening(x), _sort_factors(term, axis)
        if x.shape != result.value.shape or len({value for value, _ in squares}) != 1:
            continue
        sine = squares[0][0].made_by("sin")
        if sine and sum(exponent for _, exponent in squares) == 2:
            signals, alpha = _sort_factors(sine.inputs[0], axis, x)
            if signals == [(x, 1)]:
                return SnakeMatch(x, alpha, [(value, -exponent) for value, exponent in scales])
    return None


def before_widening(value: Value) -> Value:
    while node := value.made_by("convert_element_type", *IDENTITIES):
        source = node.inputs[0]
        is_exact = source.dtype == value.dtype or source.dtype.itemsize < value.dtype.itemsize
        if not (
            is_exact and jnp.issubdtype(source.dtype, jnp.floating) and source.dtype.itemsize > 1
        ):
            break
        value = source
    return value


def _sort_factors(
    product: Value, axis: int | None, x: Value | None = None
) -> tuple[list[Factor], list[Factor]]:
    """The factors that are signals, and those of the channels. `x` is not taken apart."""
    signals, scales, pending = [], [], [(product, 1)]
    for _ in range(MAX_FACTORS):
        if not pending:
            break
        value, exponent = pending.pop()
        value = before_widening(value)
        if value is not x and not value.made_by("sin") and (vector := per_channel(value, axis)):
            scales += [(each, n * exponent) for each, n in _without_reciprocal(vector)]
        elif value is not x and (parts := list(_parts(value))):
            pending += [(each, n * exponent) for each, n in parts]
        else:
            signals.append((value, exponent))
    return signals + pending, scales


def _parts(value: Value) -> Iterator[Factor]:
    if node := value.made_by("mul", "div"):
        yield from zip(node.inputs, (1, 1 if node.name == "mul" else -1), strict=True)
    elif node := value.made_by("square", "integer_pow", "pow"):
        exponent = node.inputs[1].scalar if node.name == "pow" else node.params.get("y", 2)
        if exponent in (-1, 2):
            yield node.inputs[0], int(exponent)


def _without_reciprocal(vector: Value) -> list[Factor]:
    """`1 / (beta + epsilon)` is often made first. Its parts have its shape, or a single element."""
    vector = before_widening(vector)
    while node := vector.made_by("reshape", "broadcast_in_dim"):
        if node.inputs[0].aval.size != vector.aval.size:
            break
        vector = before_widening(node.inputs[0])
    parts = list(_parts(vector))
    is_vector = sum(size != 1 for size in vector.shape) <= 1
    return parts if is_vector and any(n < 0 for _, n in parts) else [(vector, 1)]


def _multiply(factors: list[Factor], read: Read) -> Any:
    powers = (jnp.ravel(read(value)).astype(jnp.float32) ** n for value, n in factors)
    return math.prod(powers, start=jnp.ones(1, jnp.float32))
