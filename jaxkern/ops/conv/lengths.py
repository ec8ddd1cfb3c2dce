"""Clips of different lengths in one batch: each must give what it would alone."""

import jax.numpy as jnp
from jax import Array

from jaxkern.ops.conv.folding import count_lines, pad_axis
from jaxkern.ops.conv.window import Window


def convolved_lengths(lengths: Array, steps: int, stride: int, growth: int) -> Array:
    """y's, where a clip of n steps has `n + growth` places for the window."""
    if stride == 1 and growth == 0:
        return lengths  # the kernels clamp them
    _check_range(steps + max(growth, 0) + stride)
    return jnp.maximum(count_lines(jnp.clip(lengths, 0, steps) + growth, stride), 0)


def upsampled_lengths(lengths: Array, steps: int, stride: int, growth: int) -> Array:
    """y's, where a clip of n steps gives `n * stride + growth`, unless it has none."""
    _check_range(steps * stride + max(growth, 0))
    lengths = jnp.clip(lengths, 0, steps)
    return jnp.where(lengths > 0, jnp.maximum(lengths * stride + growth, 0), 0)


def _check_range(steps: int) -> None:
    if isinstance(steps, int) and steps >= 2**31:
        raise ValueError(f"lengths count steps in 32 bits, but this layer has {steps} of them")


def same_padding_range(window: Window) -> tuple[int, int]:
    """The least and the most that "SAME" puts on the left. With a stride it varies by length."""
    return max(window.reach + 1 - window.stride, 0) // 2, window.reach // 2


def shift_for_same_padding(x: Array, lengths: Array, window: Window) -> Array:
    """Puts the zeros before each clip that "SAME" would, beyond the least. x ends in zeros."""
    least, most = same_padding_range(window)
    last_phase = (jnp.clip(lengths, 0, x.shape[-2]) - 1) % window.stride
    shifts = jnp.maximum(window.reach - last_phase, 0)[..., None, None] // 2 - least
    x = pad_axis(x, -2, 0, most - least)
    for bit in range((most - least).bit_length()):
        x = jnp.where(shifts >> bit & 1, pad_axis(x, -2, 2**bit, -(2**bit)), x)
    return x
