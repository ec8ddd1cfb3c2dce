"""What a convolution computes. Its signal's gradient is a convolution too."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray

from jaxkern._core.sharding import result_type, spec_like

T = TypeVar("T")


@dataclass(frozen=True)
class Window:
    """Tap k joins step t of y to step u of x where

        u * upsampling = t * stride + k * dilation - before

    The stride or the upsampling is 1, and neither shares a factor with the dilation.

    Attributes:
        flipped: Whether the kernel holds the taps last to first.
    """

    taps: int
    stride: int = 1
    upsampling: int = 1
    dilation: int = 1
    before: int = 0
    flipped: bool = False

    @property
    def reach(self) -> int:
        """From the first tap to the last."""
        return (self.taps - 1) * self.dilation

    @property
    def period(self) -> int:
        return self.stride * self.upsampling

    def transposed(self) -> "Window":
        """The same links, from y to x."""
        return replace(
            self,
            stride=self.upsampling,
            upsampling=self.stride,
            before=self.reach - self.before,
            flipped=not self.flipped,
        )


@dataclass(frozen=True)
class Convolution:
    """`z = conv(x, kernel) + bias`, then `y = activation(z) + residual`.

    The operands are x, the kernel, then the bias and the residual if those flags are set. The
    results are y and, if `save`, z.

    Attributes:
        length: The steps of y.
        transposed: Whether the kernel is `[taps, out, in]` rather than `[taps, in, out]`.
    """

    window: Window
    length: Any
    precision: Any
    groups: int = 1
    transposed: bool = False
    bias: bool = False
    activation: str | None = None
    residual: bool = False
    save: bool = False

    def split(self, operands: Sequence[T]) -> tuple[T, T, T | None, T | None]:
        """x, the kernel, the bias and the residual."""
        bias, residual = operands[2] if self.bias else None, operands[-1] if self.residual else None
        return operands[0], operands[1], bias, residual

    def outputs(self, kernel: Array | ShapedArray) -> Any:
        return kernel.shape[1 if self.transposed else 2]

    def inputs_first(self, kernel: Array) -> Array:
        return jnp.swapaxes(kernel, 1, 2) if self.transposed else kernel

    def result(self, x: ShapedArray, kernel: ShapedArray) -> ShapedArray:
        """The type of y, which is sharded like x."""
        shape = (*x.shape[:-2], self.length, self.outputs(kernel))
        return result_type([x, kernel], shape, x.dtype, spec_like(x, shape))


class Snake(NamedTuple):
    """Its parameters are float32, with one for each input."""

    alpha: Array
    beta: Array
    log_scale: bool


class Extras(NamedTuple):
    """What the forward kernel can do around a `Convolution`.

    Attributes:
        snake: The activation of x.
        addends, scale: y becomes `(y + sum(addends)) * scale`.
        lengths: For each clip, the steps after which the activated x and y are zeros.
    """

    snake: Snake | None = None
    addends: Sequence[Array] = ()
    scale: float = 1.0
    lengths: Array | None = None


@dataclass(frozen=True)
class WeightGradient:
    """From x and y's cotangent: the kernel's gradient and, if `bias`, the bias's in float32.

    Attributes:
        dtype: Of the kernel's gradient.
    """

    window: Window
    precision: Any
    dtype: Any
    bias: bool = False

    def results(self, x: ShapedArray, g: ShapedArray) -> list[ShapedArray]:
        """Every shard holds all of each."""
        shape = self.window.taps, x.shape[-1], g.shape[-1]
        bias = [result_type([x, g], shape[2:], jnp.dtype(jnp.float32), [None])] * self.bias
        return [result_type([x, g], shape, self.dtype, [None] * 3), *bias]
