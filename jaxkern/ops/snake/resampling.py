"""The low-pass filters around an anti-aliased activation, and resampling by them in plain JAX.

Signals are kept as phases: element t of phase p of r is sample r * t + p. Filtering is then a sum
of shifted slices, which XLA runs ten times faster than depthwise convolutions.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkern._core.arguments import as_count
from jaxkern._core.broadcasting import with_size
from jaxkern._core.dtypes import arithmetic_dtype


def kaiser_sinc_filter(ratio: int = 2, taps: int | None = None) -> np.ndarray:
    """A sinc of cutoff `0.5 / ratio` under a Kaiser window of half-width `0.6 / ratio`.

    Args:
        ratio: The factor of resampling.
        taps: The filter's length. None means `6 * ratio`.

    Returns:
        `[taps]` in float64, summing to 1.

    >>> print(kaiser_sinc_filter()[3:6].round(4))
    [-0.0577  0.1286  0.4432]
    """
    ratio = as_count("ratio", ratio)
    taps = 6 * ratio if taps is None else as_count("taps", taps)
    # Kaiser's formulas: the attenuation in decibels that this length reaches, then the window.
    decibels = 2.285 * (taps // 2 - 1) * np.pi * 4 * 0.6 / ratio + 7.95
    if decibels > 50:
        shape = 0.1102 * (decibels - 8.7)
    else:
        excess = max(decibels - 21, 0)
        shape = 0.5842 * excess**0.4 + 0.07886 * excess
    time = np.arange(taps) - (taps - 1) / 2
    kernel = _kaiser_window(time, shape) * np.sinc(time / ratio)
    return kernel / kernel.sum()


def _kaiser_window(time: np.ndarray, shape: float) -> np.ndarray:
    """Up to a factor. `np.kaiser` divides two Bessel functions, which overflow for long filters."""
    z = shape * np.sqrt(1 - (time / (time[-1] or 1)) ** 2)
    small, large = np.minimum(z, 700), np.maximum(z, 700)
    asymptote = large - np.log(2 * np.pi * large) / 2 + 1 / (8 * large) + 1 / (4 * large) ** 2
    log_bessel = np.where(z < 700, np.log(np.i0(small)), asymptote)
    return np.exp(log_bessel - log_bessel.max())


@dataclass(frozen=True, repr=False)
class Resampler:
    ratio: int
    taps: tuple[float, ...]

    @classmethod
    def checked(cls, name: str, ratio: Any, taps: Any) -> "Resampler":
        """From the arguments `{name}_ratio` and `{name}_filter`."""
        ratio = as_count(f"{name}_ratio", ratio)
        if isinstance(taps, jax.core.Tracer):
            raise TypeError(
                f"{name}_filter must be a concrete array, such as a NumPy one; got a traced value"
            )
        taps = kaiser_sinc_filter(ratio) if taps is None else np.asarray(taps)
        if not (jnp.issubdtype(taps.dtype, jnp.floating) or taps.dtype.kind in "iu"):
            raise TypeError(f"{name}_filter must be real, got dtype {taps.dtype}")
        if taps.ndim == 0 or taps.shape[:-1] not in ((), (1, 1)):
            raise ValueError(f"{name}_filter must have shape [K] or [1, 1, K], got {taps.shape}")
        if taps.size < (least := 2 * ratio if name == "up" else 1):
            raise ValueError(f"{name}_filter needs at least {least} taps, got {taps.size}")
        return cls(ratio, tuple(taps.astype(np.float64).ravel().tolist()))

    def __repr__(self) -> str:
        return f"Resampler(ratio={self.ratio}, {len(self.taps)} taps)"

    @property
    def _reach(self) -> int:
        return -(-len(self.taps) // (2 * self.ratio))

    def upsample(self, x: Array, axis: int) -> list[Array]:
        padded = _extend(x, _end(x, 0, axis), self._reach, _end(x, -1, axis), self._reach, axis)
        return self._interpolate(padded, axis)

    def downsample(self, phases: Sequence[Array], axis: int) -> Array:
        first, last = _end(phases[0], 0, axis), _end(phases[-1], -1, axis)
        if len(phases) != self.ratio:
            signal = lax.collapse(jnp.stack(phases, axis), axis - 1, axis + 1 or None)
            signal = _extend(signal, first, 0, last, -signal.shape[axis] % self.ratio, axis)
            phases = [
                lax.slice_in_dim(signal, p, None, self.ratio, axis) for p in range(self.ratio)
            ]
        padded = [_extend(phase, first, self._reach, last, self._reach, axis) for phase in phases]
        return self._decimate(padded, axis)

    def _interpolate(self, padded: Array, axis: int) -> list[Array]:
        centre = (len(self.taps) - self.ratio) // 2
        return [
            _weighted_sum(
                [
                    (self.ratio * tap, self._window(padded, shift // self.ratio, axis))
                    for k, tap in enumerate(self.taps)
                    if (shift := phase + centre - k) % self.ratio == 0
                ]
            )
            for phase in range(self.ratio)
        ]

    def _decimate(self, padded: Sequence[Array], axis: int) -> Array:
        places = (divmod(k - (len(self.taps) - 1) // 2, self.ratio) for k in range(len(self.taps)))
        windows = [self._window(padded[phase], shift, axis) for shift, phase in places]
        return _weighted_sum(list(zip(self.taps, windows, strict=True)))

    def _window(self, padded: Array, shift: int, axis: int) -> Array:
        end = padded.shape[axis] - self._reach + shift
        return lax.slice_in_dim(padded, self._reach + shift, end, axis=axis)


def resample_with_margins(
    f: Callable[[Array], Array], x: Array, up: Resampler, down: Resampler, axis: int
) -> Array:
    """`down.downsample(map(f, up.upsample(x)))` in float32 or wider, for equal ratios.

    It selects the repeated ends, where those methods concatenate them. On a GPU, XLA runs this
    nearly twice as fast, but its transpose a fifth slower.
    """

    def with_ends(padded: Array, first: Array, last: Array, margin: int) -> Array:
        is_head, is_inside = (
            is_before(jnp.full([1] * x.ndim, end, jnp.int32), padded, axis)
            for end in (margin, margin + x.shape[axis])
        )
        return jnp.where(is_head, first, jnp.where(is_inside, padded, last))

    margin = up._reach + down._reach
    widths = with_size([(0, 0, 0)] * x.ndim, axis, (margin, margin, 0))
    padded = lax.pad(x, jnp.zeros_like(x, shape=()), widths)
    padded = lax.optimization_barrier(
        with_ends(padded, _end(x, 0, axis), _end(x, -1, axis), margin)
    )
    phases = list(map(f, up._interpolate(padded.astype(arithmetic_dtype(x.dtype)), axis)))
    first, last = _end(phases[0], down._reach, axis), _end(phases[-1], -1 - down._reach, axis)
    phases = [with_ends(phase, first, last, down._reach) for phase in phases]
    return down._decimate(lax.optimization_barrier(phases), axis)


def is_before(lengths: Array, x: Array, axis: int) -> Array:
    """Whether each time step of `x` is before its row's length, which has size 1 on that axis."""
    shape = with_size([1] * x.ndim, axis, x.shape[axis])
    return lax.broadcasted_iota(lengths.dtype, shape, x.ndim + axis) < lengths


def masked(x: Array, lengths: Array | None) -> Array:
    """`[..., T, C]`, with zeros after each clip's length."""
    return x if lengths is None else jnp.where(is_before(lengths[..., None, None], x, -2), x, 0)


def hold_last(phases: Sequence[Array], lengths: Array, axis: int) -> list[Array]:
    """Replaces what follows each row's length with its last sample, or zeros if it has none."""
    inside = is_before(lengths, phases[0], axis)
    is_last = inside & ~is_before(lengths - 1, phases[0], axis)
    last = jnp.where(is_last, phases[-1], 0).sum(axis, keepdims=True)
    # Offloaded to a GPU's host, the gradient of a `jnp.where` that broadcasts here aborts XLA.
    inside, last = (jnp.broadcast_to(value, phases[0].shape) for value in (inside, last))
    return [lax.select(inside, phase, last) for phase in phases]


def _end(x: Array, index: int, axis: int) -> Array:
    start = index if index >= 0 else x.shape[axis] + index
    return lax.slice_in_dim(x, start, start + 1, axis=axis)


def _extend(x: Array, first: Array, before: int, last: Array, after: int, axis: int) -> Array:
    return jnp.concatenate(
        [jnp.repeat(first, before, axis), x, jnp.repeat(last, after, axis)], axis
    )


def _weighted_sum(terms: Sequence[tuple[float, Array]]) -> Array:
    first, *rest = (weight * term for weight, term in terms)
    return sum(rest, first)
