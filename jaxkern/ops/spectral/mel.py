"""Banks of triangular filters, evenly spaced in pitch."""

from typing import Any, Literal

import numpy as np

from jaxkern._core.arguments import as_count, as_number, check_choice

# Slaney's scale is linear up to 1 kHz, which is 15 mels, and gains 27 for each factor of 6.4 above.
_KNEE_HERTZ, _KNEE_MELS, _LOG_STEP = 1000, 15, np.log(6.4) / 27
_HTK_CORNER = 700  # Hz. HTK's scale is in proportion to log(1 + hertz / this).


def mel_filters(
    sample_rate: float,
    n_fft: int,
    mels: int,
    *,
    fmin: float = 0.0,
    fmax: float | None = None,
    scale: Literal["slaney", "htk"] = "slaney",
    norm: Literal["slaney"] | None = "slaney",
) -> np.ndarray:
    """The filters for a mel `spectrogram`. The defaults are librosa's.

    Args:
        sample_rate: In Hz.
        n_fft: The samples in a frame.
        mels: The number of filters. One that is narrower than a bin may be all zeros.
        fmin, fmax: Where the filters begin and end, in Hz. None is half the rate.
        scale: "slaney" is linear below 1 kHz. "htk" is torchaudio's default.
        norm: "slaney" gives each filter the same area, and None the same height of 1.

    Returns:
        A float64 NumPy array, `[n_fft // 2 + 1, mels]`.

    >>> mel_filters(8000, 8, 2, norm=None).round(2)[:, 0].tolist()
    [0.0, 0.78, 0.0, 0.0, 0.0]
    """
    check_choice("scale", scale, ("slaney", "htk"))
    check_choice("norm", norm, ("slaney", None))
    if not 0 < (rate := as_number("sample_rate", sample_rate)) < np.inf:
        raise ValueError(f"sample_rate must be positive, got {sample_rate}")
    low, high = as_number("fmin", fmin), rate / 2 if fmax is None else as_number("fmax", fmax)
    if not 0 <= low < high < np.inf:
        raise ValueError(f"the filters need 0 <= fmin < fmax, got {low} and {high}")

    to_mels, to_hertz = _SCALES[scale]
    edges = to_hertz(np.linspace(to_mels(low), to_mels(high), as_count("mels", mels) + 2))
    starts, peaks, ends = edges[:-2], edges[1:-1], edges[2:]
    hertz = np.fft.rfftfreq(as_count("n_fft", n_fft), 1 / rate)[:, None]
    rising, falling = (hertz - starts) / (peaks - starts), (ends - hertz) / (ends - peaks)
    return np.minimum(rising, falling).clip(0) * (2 / (ends - starts) if norm else 1)


def _to_slaney(hertz: float) -> float:
    ratio = hertz / _KNEE_HERTZ
    return _KNEE_MELS * ratio if ratio < 1 else _KNEE_MELS + np.log(ratio) / _LOG_STEP


def _from_slaney(mels: np.ndarray) -> np.ndarray:
    above = np.exp(_LOG_STEP * (mels - _KNEE_MELS))
    return _KNEE_HERTZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, above)


_SCALES: dict[str, Any] = {
    "slaney": (_to_slaney, _from_slaney),
    "htk": (lambda hertz: np.log1p(hertz / _HTK_CORNER), lambda mels: _HTK_CORNER * np.expm1(mels)),
}
