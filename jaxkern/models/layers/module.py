"""A network asks for each of its weights where it uses it, by torch's name and with its shape."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkern import conv1d, conv_transpose1d
from jaxkern.models.family import Parameter

NORM_DTYPE = jnp.float32  # or wider


@dataclass(frozen=True)
class Module:
    """The weights under one name, and the usual layers on them. `module / "name"` is a child.

    Attributes:
        take: Gives a parameter's array by its full name.
        dtype: Of the arithmetic.
        is_wide: Whether all these weights stay float32 in a model of half precision.
    """

    take: Callable[[str, Parameter], Array]
    dtype: np.dtype
    implementation: Any = None
    is_wide: bool = False
    path: str = ""

    def __truediv__(self, name: str | int) -> "Module":
        return replace(self, path=f"{self.path}{name}.")

    def get(self, name: str, *shape: int, is_wide: bool = False, **start: Any) -> Array:
        """`start` is as for a `Parameter`."""
        parameter = Parameter(shape, is_wide=is_wide or self.is_wide, **start)
        return self.take(self.path + name, parameter).astype(parameter.dtype(self.dtype))

    def weights(self, *shape: int, bias: int = 0) -> tuple[Array, Array | None]:
        """A layer's weight, and its bias if that has a size."""
        fan_in = int(np.prod(shape[1:]))
        weight = self.get("weight", *shape, fan_in=fan_in)
        return weight, self.get("bias", bias, fan_in=fan_in) if bias else None

    def conv(
        self, x: Array, outputs: int, taps: int, *, has_bias: bool = True, **options: Any
    ) -> Array:
        """torch's `Conv1d`, with `conv1d`'s options."""
        inputs = x.shape[-1] // options.get("groups", 1)
        weight, bias = self.weights(outputs, inputs, taps, bias=outputs * has_bias)
        return conv1d(x, weight.T, bias=bias, implementation=self.implementation, **options)

    def upsample(
        self, x: Array, outputs: int, taps: int, *, has_bias: bool = True, **options: Any
    ) -> Array:
        """torch's `ConvTranspose1d`, with `conv_transpose1d`'s options."""
        shape = x.shape[-1], outputs // options.get("groups", 1), taps
        weight, bias = self.weights(*shape, bias=outputs * has_bias)
        kernel = weight.transpose(2, 0, 1)
        return conv_transpose1d(x, kernel, bias=bias, implementation=self.implementation, **options)

    def linear(
        self,
        x: Array,
        outputs: int,
        *,
        has_bias: bool = True,
        gain: Array | None = None,
        **options: Any,
    ) -> Array:
        """torch's `Linear`. A `gain` for each output goes into its weights, so that a residual can
        still be fused."""
        weight, bias = self.weights(outputs, x.shape[-1], bias=outputs * has_bias)
        if gain is not None:
            weight = (gain[:, None] * weight).astype(self.dtype)
            bias = None if bias is None else gain * bias
        return self.multiply(x, weight, bias=bias, **options)

    def multiply(self, x: Array, weight: Array, **options: Any) -> Array:
        """`x @ weight.T`. As a convolution it splits the sum when a stream has few steps."""
        return conv1d(x, weight.T[None], implementation=self.implementation, **options)

    def layer_norm(self, x: Array, epsilon: float) -> Array:
        wide = x.astype(jnp.promote_types(x.dtype, NORM_DTYPE))
        scaled = self._normalized(wide - wide.mean(-1, keepdims=True), epsilon)
        return (scaled + self.get("bias", x.shape[-1], fill=0)).astype(x.dtype)

    def rms_norm(self, x: Array, epsilon: float) -> Array:
        wide = x.astype(jnp.promote_types(x.dtype, NORM_DTYPE))
        return self._normalized(wide, epsilon).astype(x.dtype)

    def _normalized(self, x: Array, epsilon: float) -> Array:
        factor = lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon)
        return x * factor * self.get("weight", x.shape[-1], fill=1)


def bounded(wave: Array, *, by_tanh: bool) -> Array:
    """Within [-1, 1]. An overflow becomes NaN, so that it cannot pass for a loud sample."""
    return jnp.where(jnp.isinf(wave), jnp.nan, jnp.tanh(wave) if by_tanh else wave.clip(-1, 1))
