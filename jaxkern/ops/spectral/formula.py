"""The transforms in plain JAX. Their operands are the primitives'."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkern._core.sharding import result_type, spec_of, with_result_type
from jaxkern.ops.conv.folding import count_lines, pad_axis
from jaxkern.ops.snake.resampling import masked
from jaxkern.ops.spectral.fft import real_bins, rfft
from jaxkern.ops.spectral.spec import Framing, Magnitudes
from jaxkern.ops.spectral.windows import for_each_frame


def stft_type(x: Any, *_: Any, framing: Framing) -> Any:
    return _with_core(x, 1, (framing.frames, framing.bins), np.result_type(x.dtype, np.complex64))


def wave_type(z: Any, *_: Any, framing: Framing) -> Any:
    return _with_core(z, 2, (framing.samples,), np.finfo(z.dtype).dtype)


def spectrogram_type(x: Any, _: Any, *rest: Any, framing: Framing, magnitudes: Magnitudes) -> Any:
    outputs = rest[0].shape[1] if magnitudes.has_filters else framing.bins
    return _with_core(x, 1, (framing.frames, outputs), x.dtype)


def _with_core(aval: Any, rank: int, core: tuple[Any, ...], dtype: Any) -> Any:
    """The same clips, each of another shape."""
    spec = [*spec_of(aval)[:-rank], *[None] * len(core)]
    return result_type([aval], (*aval.shape[:-rank], *core), dtype, spec)


def stft_formula(x: Array, *rest: Array, framing: Framing) -> list[Array]:
    result = stft_type(jax.typeof(x), framing=framing)
    return [with_result_type(partial(_stft, framing), result, x, *rest)]


def stft_transpose_formula(z: Array, *rest: Array, framing: Framing) -> list[Array]:
    result = wave_type(jax.typeof(z), framing=framing)

    def transposed(z: Array, *rest: Array) -> Array:
        zeros = jnp.zeros_like(z, result.dtype, result.shape)
        return jax.linear_transpose(lambda x: _stft(framing, x, *rest), zeros)(z)[0]

    return [with_result_type(transposed, result, z, *rest)]


def spectrogram_formula(*operands: Array, framing: Framing, magnitudes: Magnitudes) -> list[Array]:
    def f(x: Array, windows: Array, *rest: Array) -> Array:
        filters, lengths = sort_operands(rest, framing, magnitudes)
        z = _stft(framing, x, windows, *lengths)
        return from_spectra(z, filters, lengths, framing, magnitudes)

    result = spectrogram_type(*map(jax.typeof, operands), framing=framing, magnitudes=magnitudes)
    return [with_result_type(f, result, *operands)]


def sort_operands(
    rest: Sequence[Array], framing: Framing, magnitudes: Magnitudes
) -> tuple[Array | None, Sequence[Array]]:
    """Of a spectrogram's operands after its windows: the filters, and the lengths or nothing."""
    filters = rest[0] if magnitudes.has_filters else None
    return filters, rest[magnitudes.has_filters :][: framing.has_lengths]


def from_spectra(
    z: Array, filters: Array | None, lengths: Sequence[Array], framing: Framing, m: Magnitudes
) -> Array:
    y = z.real**2 + z.imag**2 + m.epsilon
    if m.power == 1:
        is_silent = y == 0  # where the root has no derivative
        y = jnp.where(is_silent, 0, jnp.sqrt(jnp.where(is_silent, 1, y)))
    if filters is not None:
        y = jnp.matmul(y, filters, precision="highest")
    if m.log_floor is not None:
        y = jnp.log(jnp.maximum(y, m.log_floor))
    return masked(y, _count_frames(lengths[0], framing)) if lengths else y


def _stft(framing: Framing, x: Array, windows: Array, lengths: Array | None = None) -> Array:
    frames = _split(_pad(x, lengths, framing), framing)
    if lengths is not None:
        frames = masked(frames, _count_frames(lengths, framing))
    if framing.is_inverse:
        windows = for_each_frame(windows, framing.frames)
    z = rfft(frames * jnp.broadcast_to(windows, frames.shape))
    if not framing.is_inverse:
        return z
    shares = np.where(real_bins(framing.n_fft), 0.5, 1).astype(z.dtype)
    return z.conj() * jnp.broadcast_to(shares, z.shape)


def _count_frames(lengths: Array, framing: Framing) -> Array:
    lengths = lengths.clip(0, framing.samples)
    frames = (lengths + (2 * framing.padding - framing.n_fft)) // framing.hop + 1
    return jnp.where(lengths > 0, frames, 0)


def _pad(x: Array, lengths: Array | None, framing: Framing) -> Array:
    """No sample after a clip's length is read."""
    padding, samples = framing.padding, framing.samples
    if framing.is_inverse:
        return pad_axis(x, -1, padding, 0)
    if lengths is None and isinstance(samples, int):
        return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(padding, padding)], "reflect")
    if lengths is None:
        lengths = jnp.full(x.shape[:-1], samples, jnp.int32)
    period = jnp.maximum(2 * lengths.clip(0, samples)[..., None] - 2, 1)
    positions = lax.broadcasted_iota(jnp.int32, (*x.shape[:-1], framing.span), x.ndim - 1)
    phase = (positions - padding) % period
    return jnp.take_along_axis(x, jnp.minimum(phase, period - phase), -1, mode="promise_in_bounds")


def _split(padded: Array, framing: Framing) -> Array:
    """Into frames, by slices alone, whose transpose has no atomic sums. Each round joins a row to a
    later one, and so doubles the hops that it holds."""
    rounds = (count_lines(framing.n_fft, framing.hop) - 1).bit_length()
    rows = framing.frames + 2**rounds - 1
    frames = pad_axis(padded, -1, 0, rows * framing.hop - padded.shape[-1])
    frames = frames.reshape(*padded.shape[:-1], rows, framing.hop)
    for shift in (2**n for n in range(rounds)):
        rows -= shift
        halves = (lax.slice_in_dim(frames, at, at + rows, axis=-2) for at in (0, shift))
        frames = jnp.concatenate(list(halves), -1)
    return frames[..., : framing.n_fft]
