"""The low-pass filters around an anti-aliased activation, and resampling by them in plain JAX."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def kaiser_sinc_filter(ratio: int = 2) -> np.ndarray:
    """A sinc of cutoff `0.5 / ratio` under a Kaiser window of half-width `0.6 / ratio`."""
    taps = 6 * ratio
    # Kaiser's formulas: the attenuation in decibels that this length reaches, then the window.
    decibels = 2.285 * (taps // 2 - 1) * np.pi * 4 * 0.6 / ratio + 7.95
    if decibels > 50:
        shape = 0.1102 * (decibels - 8.7)
    else:
        excess = max(decibels - 21, 0)
        shape = 0.5842 * excess**0.4 + 0.07886 * excess
    kernel = np.kaiser(taps, shape) * np.sinc((np.arange(taps) - (taps - 1) / 2) / ratio)
    return kernel / kernel.sum()


def upsample(x: Array, taps: Sequence[float], ratio: int, axis: int) -> list[Array]:
    """The upsampled signal u as its phases: element t of phase p is u[ratio * t + p]."""
    centre = (len(taps) - ratio) // 2
    reach = -(-len(taps) // (2 * ratio))
    padded = _extend(x, _end(x, 0, axis), _end(x, -1, axis), reach, axis)
    return [
        _weighted_sum(
            [
                (ratio * tap, _window(padded, reach + (phase + centre - k) // ratio, x, axis))
                for k, tap in enumerate(taps)
                if (phase + centre - k) % ratio == 0
            ]
        )
        for phase in range(ratio)
    ]


def downsample(phases: Sequence[Array], taps: Sequence[float], axis: int) -> Array:
    """Filters the signal that `phases` interleave to, and keeps one sample in `len(phases)`."""
    ratio, centre = len(phases), (len(taps) - 1) // 2
    reach = -(-len(taps) // (2 * ratio))
    first, last = _end(phases[0], 0, axis), _end(phases[-1], -1, axis)
    padded = [_extend(phase, first, last, reach, axis) for phase in phases]
    places = (divmod(k - centre, ratio) for k in range(len(taps)))
    windows = [_window(padded[phase], reach + shift, phases[0], axis) for shift, phase in places]
    return _weighted_sum(list(zip(taps, windows, strict=True)))


def _end(x: Array, index: int, axis: int) -> Array:
    start = 0 if index == 0 else x.shape[axis] - 1
    return lax.slice_in_dim(x, start, start + 1, axis=axis)


def _extend(x: Array, first: Array, last: Array, count: int, axis: int) -> Array:
    return jnp.concatenate([jnp.repeat(first, count, axis), x, jnp.repeat(last, count, axis)], axis)


def _window(padded: Array, start: int, like: Array, axis: int) -> Array:
    return lax.slice_in_dim(padded, start, start + like.shape[axis], axis=axis)


def _weighted_sum(terms: Sequence[tuple[float, Array]]) -> Array:
    first, *rest = (weight * term for weight, term in terms)
    return sum(rest, first)
