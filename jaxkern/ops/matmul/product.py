"""What a product computes, and its formula."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray

from jaxkern._core.dtypes import HALF_FLOATS, arithmetic_dtype
from jaxkern._core.primitive import Implementation
from jaxkern.ops import activations
from jaxkern.ops.activations import Activation
from jaxkern.ops.glu import NO_CLAMP, Clamp, glu

Gate = Literal["none", "first", "second", "separate"]
T = TypeVar("T")


@dataclass(frozen=True)
class Product:
    """`z = einsum(f"{a},{b}->{out}") + bias` for each weight. y is the activation or the gated
    unit of those, plus any residual.

    Labels make transposing a product a matter of swapping them, and `vmap` of adding one. Every
    label is in at least two of `a`, `b` and `out`. The last of `out`, the columns, is not in `a`.

    The operands are a, the weights, a bias for each weight unless `bias` is None, and the residual
    if that flag is set. The results are y and, if `save`, each z.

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
    activation: Activation | None = None
    gate: Gate = "none"
    clamp: Clamp = NO_CLAMP
    residual: bool = False
    save: bool = False

    @property
    def is_packed(self) -> bool:
        return self.gate in ("first", "second")

    @property
    def is_bare(self) -> bool:
        return self.bias is None and self.activation is None and not self.residual

    @property
    def unit(self) -> dict[str, Any]:
        """The options of `activate`."""
        return {"activation": self.activation, "gate": self.gate, "clamp": self.clamp}

    @property
    def sides(self) -> int:
        return 2 if self.gate == "separate" else 1

    @property
    def labels(self) -> list[str]:
        """Of each operand."""
        biases = [self.bias] * self.sides if self.bias else []
        return [self.a, *[self.b] * self.sides, *biases, *[self.out] * self.residual]

    def split(self, operands: Sequence[T]) -> tuple[T, Sequence[T], Sequence[T]]:
        """a, the weights and the biases."""
        biases = operands[1 + self.sides : len(operands) - self.residual]
        return operands[0], operands[1 : 1 + self.sides], biases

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
    zs: Sequence[Array],
    activation: Activation | None,
    gate: Gate,
    clamp: Clamp,
    implementation: Implementation = "xla",
) -> Array:
    """y from the pre-activations, in their dtype."""
    if activation is None or gate == "none":
        return activations.activate(zs[0], activation)
    return glu(
        zs[0],
        gate=zs[1] if gate == "separate" else None,
        activation=activation.argument,
        gate_first=gate == "first",
        **clamp._asdict(),
        implementation=implementation,
    )


def formula(*operands: Array, product: Product) -> list[Array]:
    """On a GPU it rounds the product to the result's dtype, as plain JAX does. XLA fuses nothing
    into a wider one, and writing that out can take longer than the product itself."""
    exact = partial(exact_formula, product=product)
    if _wide_dtype(product) == product.dtype:
        return exact(*operands)

    def widened(*operands: Array) -> list[Array]:
        """A CPU's mixed-precision product is up to 1.5 times slower than its float32 one."""
        wide = [v.astype(jnp.float32) if v.dtype in HALF_FLOATS else v for v in operands]
        return exact(*wide)

    narrow = partial(_multiply, product, product.dtype)
    return lax.platform_dependent(*operands, cuda=narrow, cpu=widened, default=exact)


def exact_formula(*operands: Array, product: Product) -> list[Array]:
    """It rounds once."""
    return _multiply(product, _wide_dtype(product), *operands)


def _wide_dtype(product: Product) -> Any:
    is_float = jnp.issubdtype(product.dtype, jnp.floating)
    return arithmetic_dtype(product.dtype) if is_float and not product.is_bare else product.dtype


def _multiply(product: Product, dtype: Any, *operands: Array) -> list[Array]:
    """`dtype` is that of the product."""
    a, weights, biases = product.split(operands)
    zs = [
        jnp.einsum(
            f"{product.a},{product.b}->{product.out}",
            a,
            weight,
            precision=product.precision,
            preferred_element_type=dtype,
            out_sharding=product.sharding,
        )
        for weight in weights
    ]
    for side, bias in enumerate(biases):
        dtype = dtype if bias.dtype == dtype else _wide_dtype(product)
        # Its gradient is summed in float32. In the other direction, XLA cancels the conversions.
        wide = product.align_bias(bias).astype(_wide_dtype(product))
        zs[side] = zs[side].astype(dtype) + jnp.broadcast_to(wide, zs[side].shape).astype(dtype)
    y = activate(zs, **product.unit)
    y = y + operands[-1].astype(dtype) if product.residual else y
    return [result.astype(product.dtype) for result in (y, *(zs if product.save else []))]
