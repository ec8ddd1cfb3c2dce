"""The short-time Fourier transform, its inverse, and spectrograms."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxkern._core.arguments import as_array, as_lengths, is_concrete
from jaxkern._core.dispatch import integers, jitted, operand
from jaxkern._core.dtypes import arithmetic_dtype, weak_like
from jaxkern._core.primitive import KEEPS_OPS, Implementation
from jaxkern.ops.spectral.primitives import istft_p, spectrogram_p, stft_p, stft_transpose_p
from jaxkern.ops.spectral.spec import Framing, Magnitudes, as_filters
from jaxkern.ops.spectral.windows import as_window, check_invertible, synthesis_windows


@jitted(x=operand, window=operand, lengths=integers)
def stft(
    x: ArrayLike,
    n_fft: int,
    hop: int,
    *,
    window: ArrayLike | None = None,
    padding: int | None = None,
    lengths: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """The Fourier transform of each windowed frame of a wave.

    Args:
        x: Floats, `[..., samples]`.
        n_fft: The samples in a frame.
        hop: The samples from the start of one frame to the next.
        window: Up to `n_fft` values, centred in the frame. None is a periodic Hann window.
        padding: The samples that are reflected at each end. None is `n_fft // 2`, as with torch's
            `center=True`.
        lengths: Counts of samples, of shape `x.shape[:-1]`. Each clip gives the frames that it
            would alone, then zeros.
        implementation: "ffi" for the kernel, "xla" for plain JAX, None for the kernel if any.

    Returns:
        `[..., frames, n_fft // 2 + 1]` in complex64, or in complex128 for float64. There are
        `(samples + 2 * padding - n_fft) // hop + 1` frames.

    >>> z = stft(jnp.ones(64), 16, 4)
    >>> print(z.shape, f"{z[0, 0].real:.1f} {z[0, 1].real:.1f}")
    (17, 9) 8.0 -4.0
    """
    wave = _as_wave(x)
    framing = Framing.of_wave(wave.shape, n_fft, hop, padding, has_lengths=lengths is not None)
    windows = jnp.asarray(as_window(window, framing.n_fft)[None], wave.dtype)
    (z,) = stft_p(
        wave, windows, *_lengths(lengths, wave), framing=framing, implementation=implementation
    )
    return weak_like(z, x, window)


def istft(
    z: ArrayLike,
    n_fft: int,
    hop: int,
    *,
    window: ArrayLike | None = None,
    padding: int | None = None,
    length: int | None = None,
    implementation: Implementation = None,
) -> Array:
    """The inverse of `stft`. It windows each frame again, adds the frames up, and divides by the
    sum of the squared windows.

    Args:
        z: Complex, `[..., frames, n_fft // 2 + 1]`.
        n_fft, hop, window: As for `stft`. Windows that leave a sample out raise ValueError, or
            if they are traced give NaN.
        padding: The samples to trim from each end. None is `n_fft // 2`.
        length: The samples to return, in place of the trim at the end. Any that no frame reaches
            are zeros.
        implementation: "ffi" for the kernel, "xla" for plain JAX, None for the kernel if any.

    Returns:
        `[..., length]`. By default that is `(frames - 1) * hop + n_fft - 2 * padding`.

    >>> x = jnp.arange(50.0)
    >>> bool(abs(istft(stft(x, 16, 4), 16, 4, length=50) - x).max() < 1e-4)
    True
    """
    z = operand("z", z)
    framing = Framing.of_spectra(np.shape(z), n_fft, hop, padding, length)
    window = None if window is None else operand("window", window)
    if is_concrete(window):
        check_invertible(window, framing)
    return _istft(z, framing, window, implementation)


@jitted(z=operand, window=operand)
def _istft(z: Any, framing: Framing, window: Any = None, implementation: Any = None) -> Array:
    spectra = as_array("z", z)
    if not jnp.iscomplexobj(spectra):
        raise TypeError(f"z must be complex, got {spectra.dtype}")
    weights, dtype = as_window(window, framing.n_fft), spectra.real.dtype
    # Only a clip's length tells which window undoes a frame, so `streaming` needs the original.
    if KEEPS_OPS.value and jax.export.is_symbolic_dim(framing.frames):
        primitive, windows = istft_p, jnp.asarray(weights[None], dtype)
    else:
        primitive, windows = stft_transpose_p, synthesis_windows(weights, framing, dtype)
    (x,) = primitive(spectra, windows, framing=framing, implementation=implementation)
    return weak_like(x, z, window)


def spectrogram(
    x: ArrayLike,
    n_fft: int,
    hop: int,
    *,
    window: ArrayLike | None = None,
    padding: int | None = None,
    lengths: ArrayLike | None = None,
    power: int = 1,
    epsilon: float = 0.0,
    filters: ArrayLike | None = None,
    log_floor: float | None = None,
    implementation: Implementation = None,
) -> Array:
    """`log(maximum((abs(stft(x))**2 + epsilon) ** (power / 2) @ filters, log_floor))`.

    Its gradient is finite on silence.

    Args:
        x, n_fft, hop, window, padding, lengths: As for `stft`.
        power: 1 for magnitudes, or 2 for their squares.
        epsilon: A constant that is not negative.
        filters: `[n_fft // 2 + 1, outputs]`, such as `mel_filters` gives. None keeps the bins.
        log_floor: A positive constant. None takes no logarithm.
        implementation: "ffi" for the kernel, "xla" for plain JAX, None for the kernel if any.

    Returns:
        `[..., frames, outputs]` in float32, or in float64 for float64.

    >>> from jaxkern import mel_filters
    >>> bank = mel_filters(16000, 400, 80)
    >>> spectrogram(jnp.zeros((2, 16000)), 400, 160, filters=bank, log_floor=1e-5).shape
    (2, 101, 80)
    """
    filters = None if filters is None else operand("filters", filters)
    magnitudes = Magnitudes.checked(power, epsilon, log_floor, filters)
    return _spectrogram(
        x, n_fft, hop, padding, magnitudes, window, filters, lengths, implementation
    )


@jitted(x=operand, window=operand, filters=operand, lengths=integers)
def _spectrogram(
    x: Any,
    n_fft: int,
    hop: int,
    padding: int | None,
    magnitudes: Magnitudes,
    window: Any = None,
    filters: Any = None,
    lengths: Any = None,
    implementation: Implementation = None,
) -> Array:
    wave = _as_wave(x)
    framing = Framing.of_wave(wave.shape, n_fft, hop, padding, has_lengths=lengths is not None)
    (y,) = spectrogram_p(
        wave,
        jnp.asarray(as_window(window, framing.n_fft)[None], wave.dtype),
        *([] if filters is None else [as_filters(filters, framing).astype(wave.dtype)]),
        *_lengths(lengths, wave),
        framing=framing,
        magnitudes=magnitudes,
        implementation=implementation,
    )
    return weak_like(y, x, window, filters)


def _as_wave(x: ArrayLike) -> Array:
    wave = as_array("x", x)
    if not jnp.issubdtype(wave.dtype, jnp.floating):
        advice = "; divide 16-bit samples by 32768" * jnp.issubdtype(wave.dtype, jnp.integer)
        raise TypeError(f"the wave must be real floats, got {wave.dtype}{advice}")
    return wave.astype(arithmetic_dtype(wave.dtype))


def _lengths(lengths: ArrayLike | None, wave: Array) -> list[Array]:
    return [] if lengths is None else [as_lengths(lengths, wave, core_rank=1)]
