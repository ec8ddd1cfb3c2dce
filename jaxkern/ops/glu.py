"""Gated units: a value times an activated gate."""

import math
from typing import Any, NamedTuple, cast

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxkern._core.arguments import as_axis, as_flag, as_float, as_number
from jaxkern._core.dispatch import jitted, operand
from jaxkern._core.dtypes import arithmetic_dtype
from jaxkern._core.library import JAXKERN
from jaxkern._core.primitive import Implementation
from jaxkern.extend import Op, Target
from jaxkern.ops.activations import Activation, ActivationLike, attributes_of, weak_after


@jitted(x=operand, gate=operand)
def glu(
    x: ArrayLike,
    *,
    gate: ArrayLike | None = None,
    activation: ActivationLike = "sigmoid",
    axis: int = -1,
    gate_first: bool = False,
    limit: float | None = None,
    value_offset: float = 0.0,
    implementation: Implementation = None,
) -> Array:
    """`value * activation(gate)`.

    In full it is `(clip(value, -limit, limit) + value_offset) * activation(min(gate, limit))`.

    Args:
        x: The value and then the gate, as halves along `axis`. With `gate`, the value alone.
        gate: The gate, of `x`'s shape, if it is a separate array.
        activation: "sigmoid", "gelu_erf", "gelu_tanh", "quick_gelu", "silu", "relu",
            "squared_relu", "elu", "tanh", "leaky_relu", or `("leaky_relu", slope)` for a slope
            other than 0.01.
        axis: The axis that holds the two halves.
        gate_first: Whether the gate is the first half, as in fused `gate_up` weights.
        limit: A positive constant, or None for no limit. At the limit the slope is 1, as in torch.
        value_offset: A constant.
        implementation: "ffi" for the kernel, "xla" for plain JAX, None for the kernel if any.

    Returns:
        An array of the value's shape.

    >>> print(glu(jnp.array([3.0, 4.0, -1.0, 2.0]), activation="relu"))
    [0. 8.]
    """
    checked = Activation.checked(activation)
    gate_first = as_flag("gate_first", gate_first)
    operands = [as_float("x", x)]
    shape = operands[0].shape
    if gate is None:
        packed_axis = as_axis("axis", axis, len(shape))
        if shape[packed_axis] % 2:
            raise ValueError(f"x must have an even size on axis {axis}, got shape {shape}")
    else:
        packed_axis = None
        operands.append(as_float("gate", gate))
        if gate_first:
            raise ValueError(
                "gate_first=True orders the halves of x, and cannot be used with gate="
            )
        if operands[1].shape != shape:
            raise ValueError(f"gate must have x's shape {shape}, got {operands[1].shape}")
    dtype = jnp.result_type(*operands)
    y = _glu(
        *(array.astype(dtype) for array in operands),
        **attributes_of(checked),
        axis=packed_axis,
        packed=gate is None,
        gate_first=gate_first,
        **Clamp.checked(limit, value_offset).attributes,
        implementation=implementation,
    )
    return weak_after([checked], y, x, gate)


def geglu(
    x: ArrayLike,
    *,
    gate: ArrayLike | None = None,
    approximate: bool = False,
    axis: int = -1,
    gate_first: bool = False,
    implementation: Implementation = None,
) -> Array:
    """`glu` with GELU: its erf form, or its tanh form if `approximate`.

    >>> x = jnp.array([1.0, -3.0])
    >>> print(f"{geglu(x)[0]:.7f} {geglu(x, approximate=True)[0]:.6f}")
    -0.0040497 -0.003637
    """
    activation = "gelu_tanh" if as_flag("approximate", approximate) else "gelu_erf"
    return glu(
        x,
        gate=gate,
        activation=activation,
        axis=axis,
        gate_first=gate_first,
        implementation=implementation,
    )


def swiglu(
    x: ArrayLike,
    *,
    gate: ArrayLike | None = None,
    axis: int = -1,
    gate_first: bool = False,
    implementation: Implementation = None,
) -> Array:
    """`glu` with SiLU.

    >>> x = jnp.array([1.0, 2.0])
    >>> print(f"{swiglu(x)[0]:.4f} {swiglu(x, gate_first=True)[0]:.4f}")
    1.7616 1.4621
    """
    return glu(
        x,
        gate=gate,
        activation="silu",
        axis=axis,
        gate_first=gate_first,
        implementation=implementation,
    )


class Clamp(NamedTuple):
    """What a gated unit does to its two sides first. The default is nothing."""

    limit: float | None = None
    value_offset: float = 0.0

    @classmethod
    def checked(cls, limit: Any, value_offset: Any) -> "Clamp":
        limit = None if limit is None else as_number("limit", limit)
        if limit is not None and limit <= 0:
            raise ValueError(f"limit must be positive, or None for no limit; got {limit}")
        if math.isinf(value_offset := as_number("value_offset", value_offset)):
            raise ValueError(f"value_offset must be finite, got {value_offset}")
        return cls(limit, value_offset)

    @property
    def attributes(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value}

    def apply(self, value: Array, gate: Array) -> tuple[Array, Array]:
        if self.limit is not None:  # `jnp.clip` would have a slope of 1/2 at the limit
            limit = jnp.full_like(value, self.limit)
            value = lax.select(abs(value) > limit, lax.select(value > 0, limit, -limit), value)
            gate = lax.select(gate > limit, limit, gate)
        return value + self.value_offset if self.value_offset else value, gate


NO_CLAMP = Clamp()


def _formula(
    *operands: Array,
    activation: str,
    axis: int | None,
    packed: bool,
    gate_first: bool,
    negative_slope: float | None = None,
    **clamp: float,
) -> Array:
    dtype = operands[0].dtype
    halves = jnp.split(operands[0], 2, cast(int, axis)) if packed else operands
    sides = (half.astype(arithmetic_dtype(dtype)) for half in halves[:: -1 if gate_first else 1])
    value, gate = Clamp(**clamp).apply(*sides)
    return (value * Activation(activation, negative_slope)(gate)).astype(dtype)


_glu = Op(
    _formula,
    JAXKERN,
    forward=Target("glu"),
    backward=Target("glu_cotangent"),
    jvp=Target("glu_tangent"),
    core_axes="axis",
)
