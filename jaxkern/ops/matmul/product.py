"""What a product computes, and its formula."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray

from jaxkern._core.dtypes import arithmetic_dtype
from jaxkern._core.primitive import Implementation
from jaxkern.ops import activations
from jaxkern.ops.glu import glu

Gate = Literal["none", "first", "second", "separate"]
T = TypeVar("T")


@dataclass(frozen=True)
class Product:
    """`z = einsum(f"{a},{b}->{out}") + bias` for each weight, then the activation or gated unit.

    Labels make transposing a product a matter of swapping them, and `vmap` of adding one. Every
    label is in at least two of `a`, `b` and `out`. The last of `out`, the columns, is not in `a`.

    The operands are a, the weights, and a bias for each weight unless `bias` is None. The results
    are y and, if `save`, each z.

    Attributes:
        gate: Which half of the columns is the gate, or whether it is a "separate" second weight.
        dtype: Of the results.
        sharding: Of the results, on an Explicit mesh.
    """

    a: str
    b: str
    out: str
    dtype: Any
    precision: Any
    sharding: jax.NamedSharding | None
    bias: str | None = None
    activation: str | None = None
    gate: Gate = "none"
    save: bool = False

    @property
    def is_packed(self) -> bool:
        return self.gate in ("first", "second")

    @property
    def is_bare(self) -> bool:
        return self.bias is None and self.activation is None

    @property
    def sides(self) -> int:
        return 2 if self.gate == "separate" else 1

    @property
    def labels(self) -> list[str]:
        """Of each operand."""
        return [self.a, *[self.b] * self.sides, *([self.bias] * self.sides if self.bias else [])]

    def split(self, operands: Sequence[T]) -> tuple[T, Sequence[T], Sequence[T]]:
        """a, the weights and the biases."""
        return operands[0], operands[1 : 1 + self.sides], operands[1 + self.sides :]

    def sizes(self, operands: Sequence[Array | ShapedArray]) -> dict[str, Any]:
        pairs = zip(self.labels, operands, strict=True)
        return {label: n for labels, v in pairs for label, n in zip(labels, v.shape, strict=True)}

    def align_bias(self, bias: Array) -> Array:
        """With a size of 1 on the result's other axes."""
        assert self.bias is not None
        order = [self.bias.index(label) for label in self.out if label in self.bias]
        missing = [axis for axis, label in enumerate(self.out) if label not in self.bias]
        return jnp.expand_dims(bias.transpose(order), missing)


def activate(
    zs: Sequence[Array], activation: str | None, gate: Gate, implementation: Implementation = "xla"
) -> Array:
    """y from the pre-activations, in their dtype."""
    if activation is None or gate == "none":
        return activations.activate(zs[0], activation)
    return glu(
        zs[0],
        gate=zs[1] if gate == "separate" else None,
        activation=activation,
        gate_first=gate == "first",
        implementation=implementation,
    )


def formula(*operands: Array, product: Product) -> list[Array]:
    a, weights, biases = product.split(operands)
    is_float = jnp.issubdtype(product.dtype, jnp.floating)
    wide = arithmetic_dtype(product.dtype) if is_float and not product.is_bare else product.dtype
    zs = [
        jnp.einsum(
            f"{product.a},{product.b}->{product.out}",
            a,
            weight,
            precision=product.precision,
            preferred_element_type=wide,
            out_sharding=product.sharding,
        )
        for weight in weights
    ]
    if biases:
        zs = [z + product.align_bias(bias).astype(wide) for z, bias in zip(zs, biases, strict=True)]
    results = [activate(zs, product.activation, product.gate), *(zs if product.save else [])]
    return [result.astype(product.dtype) for result in results]
