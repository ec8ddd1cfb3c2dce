"""What a convolution can apply to its signal as it reads it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from jaxkern.ops.activations import Activation
from jaxkern.ops.conv.kernels.anti_alias import FILTERS
from jaxkern.ops.conv.snake import Snake
from jaxkern.transforms.accelerate.activations import activation_before
from jaxkern.transforms.accelerate.snakes import SnakeMatch, snake_before
from jaxkern.transforms.accelerate.views import CHANNELS, TIME, Read, View, per_channel
from jaxkern.transforms.graph import Node, Value


class Prologue(Protocol):
    """One that does not have our derivative must also have `apart`, which applies it by itself."""

    @property
    def name(self) -> str: ...

    @property
    def inputs(self) -> list[Value]: ...

    @property
    def has_our_derivative(self) -> bool: ...

    def argument(self, read: Read) -> Activation | Snake: ...


@dataclass(frozen=True)
class Named:
    activation: Activation
    original: Callable[[Any], Any] | None = None

    @property
    def name(self) -> str:
        return self.activation.name

    @property
    def inputs(self) -> list[Value]:
        return []

    @property
    def has_our_derivative(self) -> bool:
        return self.original is None

    def argument(self, read: Read) -> Activation:
        return self.activation

    def apart(self, x: View, rank: int, read: Read) -> Array:
        assert self.original
        return x.to_ours(self.original(read(x.value)), rank)


@dataclass(frozen=True)
class OurSnake:
    """The leaves of `snake` are values."""

    snake: Any
    has_our_derivative = True

    @property
    def name(self) -> str:
        return "anti-aliased " * self.anti_alias + "Snake"

    @property
    def anti_alias(self) -> bool:
        return self.snake.anti_alias

    @property
    def inputs(self) -> list[Value]:
        return jax.tree.leaves(self.snake)

    def argument(self, read: Read) -> Snake:
        return jax.tree.map(lambda value: jnp.ravel(read(value)), self.snake)


@dataclass(frozen=True)
class TheirSnake:
    match: SnakeMatch
    anti_alias: bool = False

    @property
    def name(self) -> str:
        return "anti-aliased " * self.anti_alias + "Snake"

    @property
    def inputs(self) -> list[Value]:
        return self.match.inputs

    @property
    def has_our_derivative(self) -> bool:
        return self.match.has_our_derivative

    def argument(self, read: Read) -> Snake:
        return replace(self.match.argument(read), anti_alias=self.anti_alias)

    def apart(self, x: View, rank: int, read: Read) -> Array:
        return self.match.apart(x.to_ours(read(x.value), rank), read)


def prologue_before(signal: View, layer: Node) -> tuple[View, Prologue] | None:
    """What gives `signal` to that layer alone, and what it is given."""
    if not _is_read_by_one(signal.value, layer):
        return None
    if match := activation_before(signal.value):
        x, prologue = signal.at(match.x), Named(match.activation, match.original)
        return (x if match.original else x.before()), prologue

    # A Snake of float32 parameters is rounded on its way to a 16-bit convolution.
    rounding = signal.value.made_by("convert_element_type")
    wide = signal.at(rounding.inputs[0]).before() if rounding else signal
    found = _is_read_by_one(wide.value, layer) and _snake_before(wide)
    return found if found and found[0].value.dtype == signal.value.dtype else None


def _is_read_by_one(value: Value, layer: Node) -> bool:
    return bool(value.sole_user and value.node and value.node.eqn.ctx == layer.eqn.ctx)


def _snake_before(result: View) -> tuple[View, Prologue] | None:
    node: Any = result.value.node
    if hasattr(node.op, "as_prologue"):
        return node.op.as_prologue(result)
    if node.name in ("snake", "anti_alias_snake"):
        return _read_ours(node, result)
    match = snake_before(result)
    return match and (result.at(match.x).before(), TheirSnake(match))


def _read_ours(node: Node, result: View) -> tuple[View, Prologue] | None:
    attributes, (x, *parameters) = dict(node.params["attributes"]), node.inputs
    vectors: Any = [per_channel(each, result.axis(CHANNELS)) for each in parameters]
    if anti_alias := node.name == "anti_alias_snake":
        is_along_time = attributes["axis"] + len(x.shape) == result.axis(TIME)
        if not (is_along_time and FILTERS.items() <= attributes.items()):
            return None
    if len(vectors) != 2 or not all(vectors):
        return None
    snake = Snake(*vectors, log_scale=attributes["log_scale"], anti_alias=anti_alias)
    return result.at(x).before(), OurSnake(snake)
