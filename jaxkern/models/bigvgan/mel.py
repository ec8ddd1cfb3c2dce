"""The log-mel frames that BigVGAN is trained on."""

from typing import Any

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxkern import mel_filters, spectrogram
from jaxkern._core.dispatch import integers, jitted, operand
from jaxkern.models.bigvgan.config import frequency
from jaxkern.models.config import Config, counts


@jitted(wave=operand, lengths=integers)
def mel_spectrogram(wave: ArrayLike, config: Config, *, lengths: ArrayLike | None = None) -> Array:
    """`[..., samples]` in [-1, 1] to `[..., frames, mels]`, a frame for each hop. Differentiable.

    Args:
        wave: Floats at the config's `sampling_rate`.
        config: Also gives `n_fft`, `win_size`, `hop_size`, `num_mels`, `fmin` and `fmax`.
        lengths: Counts of samples, of shape `wave.shape[:-1]`. Each clip gives the frames that it
            would alone, then zeros.

    >>> config = dict(sampling_rate=24000, n_fft=1024, win_size=1024, hop_size=256, num_mels=100)
    >>> mel_spectrogram(np.zeros((2, 8192)), {**config, "fmin": 0, "fmax": None}).shape
    (2, 32, 100)
    """
    size, width, hop = counts(config, "n_fft", "win_size", "hop_size")
    if max(width, hop) > size:
        raise ValueError(f"win_size {width} and hop_size {hop} may not exceed n_fft {size}")
    rate, mels = counts(config, "sampling_rate", "num_mels")
    low: Any = frequency(config, "fmin")
    filters = mel_filters(rate, size, mels, fmin=low, fmax=frequency(config, "fmax") or None)
    return spectrogram(
        wave, size, hop, window=np.hanning(width + 1)[:-1], padding=(size - hop) // 2,
        lengths=lengths, epsilon=1e-9, filters=filters, log_floor=1e-5,
    )  # fmt: skip
