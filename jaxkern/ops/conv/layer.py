"""What a layer computes, and the gradient of its weights. Its signal's gradient is a layer too."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray

from jaxkern._core.primitive import Implementation
from jaxkern._core.sharding import result_type, spec_like
from jaxkern.ops.activations import Activation, attributes_of
from jaxkern.ops.conv.window import Window


def swap_channels(kernel: Array, groups: int) -> Array:
    """From `[taps, a, groups * b]` to `[taps, b, groups * a]`."""
    if groups == 1:
        return kernel.mT
    taps, inner, outer = kernel.shape
    split = kernel.reshape(taps, inner, groups, outer // groups)
    return split.swapaxes(1, 3).reshape(taps, outer // groups, groups * inner)


class Operands(NamedTuple):
    """A layer's arrays, or their types, tangents or positions. Those that it lacks are None.

    Attributes:
        residuals: Each has the shape and dtype of y.
        alpha, beta: Those of a Snake: float32, with one for each input.
        packed: A copy of the kernel that was made ahead, in the order that a Hopper reads it. That
            is `kernels.anti_alias.pack`'s if it can pack it, or else float32's `[taps, out, in]`.
        x_lengths, y_lengths: For each clip, the steps after which the activated x, or y, is zeros.
        primal: Where a `Slope` is taken.
        segment_ids: int32, for each step of x. No tap joins two steps unless all are equal between.
    """

    x: Any
    kernel: Any
    bias: Any = None
    residuals: tuple[Any, ...] = ()
    alpha: Any = None
    beta: Any = None
    packed: Any = None
    x_lengths: Any = None
    y_lengths: Any = None
    primal: Any = None
    segment_ids: Any = None

    @staticmethod
    def positions(tree: Any) -> "Operands":
        """Where each is among a primitive's flat operands, which `tree` names."""
        return tree.unflatten(range(tree.num_leaves))

    @property
    def weights(self) -> list[Any]:
        """Those that all clips share. The others have x's leading axes."""
        shared = self.kernel, self.bias, self.alpha, self.beta, self.packed
        return [each for each in shared if each is not None]

    @property
    def has_lengths(self) -> bool:
        return self.x_lengths is not None or self.y_lengths is not None


@dataclass(frozen=True)
class SnakeForm:
    """A Snake, apart from its parameters.

    Attributes:
        implementation: The one that it has wherever it runs on its own.
    """

    anti_alias: bool
    log_scale: bool
    implementation: Implementation


@dataclass(frozen=True)
class Slope:
    """A factor that an input activation leaves in a layer's derivatives: its slope at the primal.

    Attributes:
        of_input: Whether it multiplies x, as in a tangent, or else the sums, as in a cotangent.
    """

    activation: Activation
    of_input: bool

    def transposed(self) -> "Slope":
        return Slope(self.activation, not self.of_input)


@dataclass(frozen=True)
class Layer:
    """The results are y and, if `save`, z:

        z = conv(input_activation(x), kernel) + bias
        y = scale * (activation(z) + sum(residuals))

    A layer with a `slope` has neither activation.

    Attributes:
        length: The steps of y.
        transposed: Whether the kernel is `[taps, out, in]` rather than `[taps, in, out]`, as it is
            in a signal's gradient. Either way, its middle axis has only one group's channels.
    """

    window: Window
    length: Any
    precision: Any
    groups: int = 1
    transposed: bool = False
    input_activation: Activation | SnakeForm | None = None
    slope: Slope | None = None
    activation: Activation | None = None
    scale: float = 1.0
    save: bool = False

    @property
    def snake(self) -> SnakeForm | None:
        return self.input_activation if isinstance(self.input_activation, SnakeForm) else None

    @property
    def named_input_activation(self) -> Activation | None:
        return self.input_activation if isinstance(self.input_activation, Activation) else None

    @property
    def input_attributes(self) -> dict[str, Any]:
        """x's activation, as a binding reads it."""
        if self.snake:
            return {"log_scale": self.snake.log_scale}
        named = self.named_input_activation
        return attributes_of(named, "input_") if named else {}

    def outputs(self, kernel: Array | ShapedArray) -> Any:
        return kernel.shape[1] * self.groups if self.transposed else kernel.shape[2]

    def inputs_first(self, kernel: Array) -> Array:
        return swap_channels(kernel, self.groups) if self.transposed else kernel

    def result(self, x: ShapedArray, kernel: ShapedArray) -> ShapedArray:
        """The type of y, which is sharded like x."""
        shape = (*x.shape[:-2], self.length, self.outputs(kernel))
        return result_type([x, kernel], shape, x.dtype, spec_like(x, shape))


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
    input_activation: Activation | None = None
    groups: int = 1

    def results(self, x: ShapedArray, g: ShapedArray) -> list[ShapedArray]:
        """Every shard holds all of each."""
        shape = self.window.taps, x.shape[-1] // self.groups, g.shape[-1]
        bias = [result_type([x, g], shape[2:], jnp.dtype(jnp.float32), [None])] * self.bias
        return [result_type([x, g], shape, self.dtype, [None] * 3), *bias]
