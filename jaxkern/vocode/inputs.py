"""Finds the input files, and reads each as frames."""

from pathlib import Path
from typing import Any

import numpy as np

from jaxkern.models import Model, Vocoder
from jaxkern.vocode.audio import FORMATS, decode

_AUDIO_SUFFIXES = {
    *FORMATS,
    *(".aac", ".aifc", ".amr", ".ape", ".au", ".caf", ".m4a", ".m4b", ".mka", ".mp2", ".mp4"),
    *(".oga", ".rf64", ".sph", ".w64", ".wave", ".webm", ".wma", ".wv"),
}
# Natural logarithms of magnitudes lie between the usual floors, 1e-5 to 1e-10, and about 3 for a
# tone at full scale. Decibels are 8.7 times as far from zero.
_LEAST_LOG, _MOST_LOG = -25, 10


def files_in(path: Path) -> list[Path]:
    """A folder's audio files or, if it has none, its .npy files. Any other path is itself."""
    if not path.is_dir():
        return [path]
    files = sorted(p for p in path.iterdir() if not (p.name.startswith(".") or p.is_dir()))
    for suffixes in (_AUDIO_SUFFIXES, {".npy"}):
        if found := [file for file in files if file.suffix.lower() in suffixes]:
            return found
    return [path]  # for `Reader` to report


class Reader:
    """Gives a file as the frames of one model.

    Args:
        axis: "first" or "last", where a .npy file has its mels or codebooks. None takes what fits.
        any_scale: Whether to take mel frames that seem not to be natural logarithms.
    """

    def __init__(
        self, model: Model, vocoder: Vocoder, axis: str | None, *, any_scale: bool
    ) -> None:
        self._vocoder, self._axis = vocoder, axis
        self._rate: Any = model.sample_rate
        self._has_codes = model.codebook_size is not None
        self._checks_scale = not (any_scale or self._has_codes)
        (most,) = model.frame.shape
        self._widths = range(model.least_codebooks or most, most + 1)

    def read(self, path: Path) -> tuple[np.ndarray, int | None]:
        """At least one frame. If a codec has filled up its last, also the samples that count."""
        if path.is_dir():
            raise ValueError("this folder has no audio files and no .npy files")
        if path.suffix.lower() == ".npy":
            return self._read_frames(path), None
        wave = decode(path, self._rate)
        if not np.isfinite(wave).all():
            raise ValueError("it has samples that are not finite")
        if (length := len(wave)) and self._has_codes:
            wave = np.pad(wave, (0, self._vocoder._shortfall()))  # so that all of it comes back
        if not len(frames := self._vocoder.encode(wave)):
            raise ValueError(f"it has {length} samples at the model's rate, too few for one frame")
        return frames, length if self._has_codes else None

    def _read_frames(self, path: Path) -> np.ndarray:
        with path.open("rb") as file:
            array = np.lib.format.read_array(file)
        if not len(frames := self._with_time_first(array)):
            raise ValueError("it has no frames")
        if self._checks_scale and frames.dtype.kind in "iuf" and np.isfinite(frames).all():
            _check_scale(frames.min(), frames.max())  # the vocoder explains what else is wrong
        return frames

    def _with_time_first(self, array: np.ndarray) -> np.ndarray:
        frames, widths = array[0] if array.ndim == 3 and len(array) == 1 else array, self._widths
        orders = {"last": frames, "first": frames.T}
        candidates = [orders[self._axis]] if self._axis else orders.values()
        fitting = [each for each in candidates if each.ndim == 2 and each.shape[1] in widths]
        noun = "codebooks" if self._has_codes else "mels"
        if not fitting:
            count = f"{widths[0]} to {widths[-1]}" if len(widths) > 1 else widths[0]
            where = f"its {self._axis} axis" if self._axis else "one of two axes"
            raise ValueError(
                f"it has shape {array.shape}, but the model needs {count} {noun} on {where}"
            )
        if len(fitting) > 1:
            raise ValueError(f"either axis of {array.shape} could be the {noun}; pass --mel-axis")
        return fitting[0]


def _check_scale(least: float, most: float) -> None:
    if 0 <= least < most:
        scale, fix = "magnitudes with no logarithm", "take np.log(np.maximum(mel, 1e-5))"
    elif least < _LEAST_LOG or most > _MOST_LOG:
        scale, fix = "decibels", "multiply dB by np.log(10) / 20"
    else:
        return
    raise ValueError(
        f"its values, from {least:.3g} to {most:.3g}, look like {scale}, but the model needs the "
        f"natural logarithm's scale; {fix}, or pass --any-scale if it was trained on these"
    )
