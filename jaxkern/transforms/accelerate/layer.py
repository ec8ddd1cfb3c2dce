"""What convolutions and products have in common: a signal in, and an epilogue that takes in the
equations that follow."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxkern._core.derivatives import restrict
from jaxkern._core.special_arrays import unusual_type
from jaxkern.ops.activations import Activation
from jaxkern.transforms.accelerate.activations import activation_after
from jaxkern.transforms.accelerate.views import CHANNELS, Read, View, per_channel
from jaxkern.transforms.graph import Node, Value


@dataclass(frozen=True, kw_only=True)
class FusedLayer:
    """`y` is `scale * (activation(sums of x + bias) + residuals)`.

    Attributes:
        rank: Of x and y, in our order of axes.
        origin: The node of the sums.
        original: The program's own form of the activation, if its derivative is not ours.
            Nothing follows it in the layer.
    """

    x: View
    y: View
    rank: int
    origin: Node = field(repr=False)
    precision: Any
    implementation: Any = None
    bias: Value | None = None
    activation: Activation | None = None
    original: Any = None
    residuals: tuple[View, ...] = ()
    scale: float = 1.0

    def weights(self) -> Iterator[Value | None]:
        """Its other inputs."""
        raise NotImplementedError

    def apply(self, read: Read, *, apart: bool, **epilogue: Any) -> Array:
        """y in our order. `apart` asks that a prologue with its own derivative be run apart."""
        raise NotImplementedError

    def describe(self) -> str:
        raise NotImplementedError

    def takes(self, part: str) -> bool:
        """Whether it can add a "bias", "activation", "residual" or "scale"."""
        raise NotImplementedError

    def trimmed(self, node: Node) -> Self | None:
        """With that slice of y, if it can take it."""
        return None

    @property
    def has_our_derivative(self) -> bool:
        return self.original is None

    @property
    def inputs(self) -> list[Value]:
        values = self.x.value, self.bias, *(each.value for each in self.residuals), *self.weights()
        return list(dict.fromkeys(filter(None, values)))

    def parts(self) -> Iterator[str]:
        """What it has fused."""
        yield from ["bias"] * (self.bias is not None)
        yield from [self.activation.name] if self.activation else []
        yield from ["residual"] * len(self.residuals) + ["scale"] * (self.scale != 1)

    def __call__(self, arrays: Sequence[Any], node: Node) -> list[Array]:
        if self.has_our_derivative:
            return [self._run(False, *arrays)]
        fused = with_derivative_of(partial(self._run, True), partial(self._run, False))
        return [fused(*arrays)]

    def _run(self, apart: bool, *arrays: Any) -> Array:
        read = dict(zip(self.inputs, arrays, strict=True)).__getitem__
        original = self.original if apart else None
        epilogue = self.epilogue(read) | ({"activation": None} if original else {})
        y = self.apply(read, apart=apart, **epilogue)
        return original(self.y.from_ours(y)) if original else self.y.from_ours(y)

    def epilogue(self, read: Read) -> dict[str, Any]:
        return {
            "bias": self.bias and self.as_vector(read(self.bias)),
            "activation": self.activation,
            "residuals": tuple(r.to_ours(read(r.value), self.rank) for r in self.residuals),
        }

    def as_vector(self, bias: Array) -> Array:
        return jnp.broadcast_to(jnp.ravel(bias), self.y.shape(self.rank)[-1:])

    def with_epilogue(self) -> Self:
        """With all that follows y and fits. No value that anything else reads is taken in."""
        layer = self
        while not layer.original and (longer := layer._with_activation() or layer._with_next()):
            layer = longer
        return layer

    def _with_activation(self) -> Self | None:
        if self.activation or self.residuals or self.scale != 1 or not self.takes("activation"):
            return None
        match = activation_after(self.y.value)
        if not match or not self._shares_context(match.result.node):
            return None
        y = self.y.at(match.result)
        return replace(self, y=y, activation=match.activation, original=match.original)

    def _with_next(self) -> Self | None:
        node = self.y.value.sole_user
        if not (node and node.name and self._shares_context(node)):
            return None
        if y := self.y.after(node):
            return replace(self, y=y)
        if node.name == "slice":
            return None if self.residuals else self.trimmed(node)
        if (
            node.name not in ("add", "add_any", "mul", "div")
            or node.output.shape != self.y.value.shape
        ):
            return None
        (other,) = (value for value in node.inputs if value is not self.y.value)
        longer = self._with_addend(other) if "add" in node.name else self._with_factor(node, other)
        return longer and replace(longer, y=self.y.at(node.output))

    def _with_addend(self, other: Value) -> Self | None:
        if other.scalar == 0:  # where a sum starts
            return self
        if self.scale != 1 or has_unusual_type(other):
            return None
        if bias := per_channel(other, self.y.axis(CHANNELS)):
            has_room = self.takes("bias") and not (self.bias or self.activation)
            return replace(self, bias=bias) if has_room else None
        if other.shape != self.y.value.shape or not self.takes("residual"):
            return None
        residual = self.y.at(other).before()
        if residual.value.made_by("broadcast_in_dim"):  # which would have to be written out
            return None
        return replace(self, residuals=(*self.residuals, residual))

    def _with_factor(self, node: Node, other: Value) -> Self | None:
        divides_by_y = node.name == "div" and other is node.inputs[0]
        if divides_by_y or not (other.scalar and self.takes("scale")):
            return None
        scale = self.scale * (other.scalar if node.name == "mul" else 1 / other.scalar)
        return replace(self, scale=scale) if 2**-100 < abs(scale) < 2**100 else None

    def _shares_context(self, node: Any) -> bool:
        return node.eqn.ctx == self.origin.eqn.ctx


def with_derivative_of(other: Any, f: Callable[..., Any]) -> Callable[..., Any]:
    """`f`, but `other` runs in its place wherever it is differentiated."""

    def jvp(primals: Any, tangents: Any) -> Any:
        live = tuple(type(each) is not SymbolicZero for each in tangents)
        chosen = list(compress(primals, live))
        return jax.jvp(restrict(other, primals, live), chosen, list(compress(tangents, live)))

    custom = jax.custom_jvp(f)
    custom.defjvp(jvp, symbolic_zeros=True)
    return custom


def has_unusual_type(*values: Value) -> bool:
    return unusual_type(value.aval for value in values) is not None


def type_name(dtype: Any, shape: Sequence[Any]) -> str:
    return f"{dtype}[{','.join(map(str, shape))}]"
