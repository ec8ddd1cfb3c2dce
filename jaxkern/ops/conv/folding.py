"""Folds consecutive steps into channels, which costs nothing in a channels-last signal.

A stride then folds into the inputs, upsampling into the outputs, and a narrow layer becomes a wide
one. What is left is a plain convolution with a rearranged kernel, in which some weights are zeros.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxkern.ops.conv.window import Window


@dataclass(frozen=True)
class Folding:
    """x in lines of `x_steps` steps, and y in lines of `y_steps`.

    Attributes:
        periods: How many of the window's periods make a line.
    """

    original: Window
    periods: int

    @property
    def x_steps(self) -> int:
        return self.periods * self.original.stride

    @property
    def y_steps(self) -> int:
        return self.periods * self.original.upsampling

    @property
    def window(self) -> Window:
        """Between lines."""
        w, span = self.original, self.periods * self.original.period
        before = (w.before + (self.x_steps - 1) * w.upsampling) // span
        after = (w.reach - w.before + (self.y_steps - 1) * w.stride) // span
        return Window(before + 1 + after, before=before)

    def kernel(self, kernel: Array) -> Array:
        """`[taps, x_steps * in, y_steps * out]`, with a shifted copy for each period."""
        w, taps, span = self.original, self.window.taps, self.periods * self.original.period
        first = span * self.window.before + w.upsampling - 1 - w.before
        _, inputs, outputs = kernel.shape
        kernel = jnp.flip(kernel, 0) if w.flipped else kernel

        def copy(start: int) -> Array:
            edges = start, taps * span - start - w.reach - 1, w.dilation - 1
            spread = lax.pad(kernel, jnp.zeros((), kernel.dtype), [edges, (0, 0, 0), (0, 0, 0)])
            return spread.reshape(taps, self.x_steps, w.upsampling, inputs, outputs)

        copies = jnp.stack([copy(first + n * w.period) for n in range(self.periods)], 2)
        phases_last = jnp.moveaxis(jnp.flip(copies, 3), 4, 2)
        return phases_last.reshape(taps, self.x_steps * inputs, self.y_steps * outputs)


def count_lines(length: Any, steps: int) -> Any:
    return (length + steps - 1) // steps


def to_lines(signal: Array, steps: int) -> Array:
    """`[B, T, C]` as `[B, lines, steps * C]`, with zeros to fill the last line."""
    batch, length, channels = signal.shape
    return resize(signal, (batch, count_lines(length, steps), steps * channels))


def resize(signal: Array, shape: tuple[Any, ...]) -> Array:
    """Reshapes each clip, which loses its end or gains zeros there if the sizes differ."""
    size, wanted = math.prod(signal.shape[1:]), math.prod(shape[1:])
    if size == wanted:
        return signal.reshape(shape)
    return pad_axis(signal.reshape(shape[0], size), 1, 0, wanted - size).reshape(shape)


def pad_axis(array: Array, axis: int, before: Any, after: Any, between: int = 0) -> Array:
    """With zeros. Negative counts trim."""
    edges = [(0, 0, 0)] * array.ndim
    edges[axis] = before, after, between
    return lax.pad(array, jnp.zeros((), array.dtype), edges) if edges[axis] != (0, 0, 0) else array
