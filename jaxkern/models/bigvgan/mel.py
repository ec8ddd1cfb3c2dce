"""The log-mel frames that BigVGAN is trained on."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxkern._core.arguments import as_array, as_integers
from jaxkern._core.dispatch import integers, jitted, operand
from jaxkern._core.dtypes import arithmetic_dtype
from jaxkern.models.bigvgan.config import Config, counts, frequency

# Slaney's scale is linear up to 1 kHz, which is 15 mels, and gains 27 for each factor of 6.4 above.
_KNEE_HERTZ, _KNEE_MELS, _LOG_STEP = 1000, 15, np.log(6.4) / 27


@jitted(wave=operand, lengths=integers)
def mel_spectrogram(wave: ArrayLike, config: Config, *, lengths: ArrayLike | None = None) -> Array:
    """`[..., samples]` in [-1, 1] to `[..., frames, mels]`, a frame for each hop. Differentiable.

    Args:
        wave: Floats at the config's `sampling_rate`.
        config: Also gives `n_fft`, `win_size`, `hop_size`, `num_mels`, `fmin` and `fmax`.
        lengths: Counts of samples, of shape `wave.shape[:-1]`. Each clip gives the frames that it
            would alone, then zeros.

    >>> config = dict(sampling_rate=24000, n_fft=1024, win_size=1024, hop_size=256, num_mels=100)
    >>> mel_spectrogram(jnp.zeros((2, 8192)), {**config, "fmin": 0, "fmax": None}).shape
    (2, 32, 100)
    """
    size, width, hop = counts(config, "n_fft", "win_size", "hop_size")
    if max(width, hop) > size:
        raise ValueError(f"win_size {width} and hop_size {hop} may not exceed n_fft {size}")
    wave = as_array("wave", wave)
    if not jnp.issubdtype(wave.dtype, jnp.floating):
        raise TypeError(
            f"wave must be floats in [-1, 1], got {wave.dtype}; divide 16-bit samples by 32768"
        )
    dtype, padding = arithmetic_dtype(wave.dtype), (size - hop) // 2
    least = max(padding + 1, size - 2 * padding)
    if wave.ndim == 0 or wave.shape[-1] < least:
        raise ValueError(
            f"wave needs at least {least} samples on its last axis, got shape {wave.shape}"
        )

    wave = wave.astype(dtype)
    if lengths is None:
        padded = jnp.pad(wave, [(0, 0)] * (wave.ndim - 1) + [(padding, padding)], "reflect")
        return _log_mel(padded, config)
    lengths = as_integers("lengths", lengths)
    if lengths.shape != wave.shape[:-1]:
        raise ValueError(f"lengths must have shape {wave.shape[:-1]}, got {lengths.shape}")
    lengths = lengths.clip(0, wave.shape[-1]).astype(int)[..., None]
    mel = _log_mel(_reflect(wave, lengths, padding), config)
    frames = (lengths + 2 * padding - size) // hop + 1
    frame = jnp.expand_dims(jnp.arange(mel.shape[-2]), range(frames.ndim - 1))
    return jnp.where((frame < frames)[..., None], mel, 0)


def _reflect(wave: Array, lengths: Array, padding: int) -> Array:
    """Pads each clip as `jnp.pad` would pad it alone. No sample after its length is read."""
    period = jnp.maximum(2 * lengths - 2, 1)
    steps = jnp.arange(-padding, wave.shape[-1] + padding)
    phase = jnp.expand_dims(steps, range(wave.ndim - 1)) % period
    mirrored = jnp.take_along_axis(wave, jnp.minimum(phase, period - phase), -1)
    return jnp.where(lengths > 0, mirrored, 0)


def _log_mel(padded: Array, config: Config) -> Array:
    (size, width, hop), dtype = counts(config, "n_fft", "win_size", "hop_size"), padded.dtype
    starts = jnp.arange(0, padded.shape[-1] - size + 1, hop)
    frames = padded[..., starts[:, None] + jnp.arange(size)[None]]
    margin = (size - width) // 2
    window = np.pad(np.hanning(width + 1)[:-1], (margin, size - width - margin)).astype(dtype)
    spectrum = jnp.fft.rfft(frames * np.expand_dims(window, tuple(range(padded.ndim))))
    magnitude = jnp.sqrt(spectrum.real**2 + spectrum.imag**2 + 1e-9)
    mel = jnp.matmul(magnitude, _filter_bank(config, size).astype(dtype), precision="highest")
    return jnp.log(jnp.maximum(mel, 1e-5))


def _filter_bank(config: Config, size: int) -> np.ndarray:
    """`[bins, mels]`: triangles of equal area, evenly spaced on Slaney's scale, as in librosa."""
    rate, count = counts(config, "sampling_rate", "num_mels")
    low, high = frequency(config, "fmin"), frequency(config, "fmax") or rate / 2
    if low is None or not 0 <= low < high < np.inf:
        raise ValueError(f"the config needs 0 <= fmin < fmax, got {low} and {high}")
    mels = np.linspace(_to_mels(low), _to_mels(high), count + 2)
    edges = _KNEE_HERTZ * np.where(
        mels < _KNEE_MELS, mels / _KNEE_MELS, np.exp(_LOG_STEP * (mels - _KNEE_MELS))
    )
    bins = np.fft.rfftfreq(size, 1 / rate)
    triangles = [
        np.interp(bins, edges[i : i + 3], [0, 2 / (edges[i + 2] - edges[i]), 0])
        for i in range(count)
    ]
    return np.stack(triangles, 1)


def _to_mels(hertz: float) -> float:
    ratio = hertz / _KNEE_HERTZ
    return _KNEE_MELS * ratio if ratio < 1 else _KNEE_MELS + np.log(ratio) / _LOG_STEP
