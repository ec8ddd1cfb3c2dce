"""Finds the input files, and reads each as mel frames."""

from pathlib import Path

import numpy as np

from jaxkern.models.bigvgan.config import Config, counts
from jaxkern.models.bigvgan.mel import mel_spectrogram
from jaxkern.models.pieces import Planner, bucket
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
    return [path]  # for `read_mel` to report


def read_mel(
    path: Path, config: Config, mel_axis: str | None, *, any_scale: bool = False
) -> np.ndarray:
    """`[frames, mels]`, with at least one frame."""
    if path.is_dir():
        raise ValueError("this folder has no audio files and no .npy files")
    if path.suffix.lower() != ".npy":
        return _analyse(decode(path, config["sampling_rate"]), config)
    frames = _read_frames(path, config["num_mels"], mel_axis)
    if not len(frames):
        raise ValueError("it has no frames")
    if not any_scale and frames.dtype.kind in "iuf" and np.isfinite(frames).all():
        _check_scale(frames.min(), frames.max())  # the vocoder explains what else is wrong
    return frames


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


def _read_frames(path: Path, mels: int, mel_axis: str | None) -> np.ndarray:
    with path.open("rb") as file:
        array = np.lib.format.read_array(file)
    frames = array[0] if array.ndim == 3 and len(array) == 1 else array
    orders = {"last": frames, "first": frames.T}
    candidates = [orders[mel_axis]] if mel_axis else orders.values()
    fitting = [each for each in candidates if each.shape[1:] == (mels,)]
    if not fitting:
        where = f"its {mel_axis} axis" if mel_axis else "one of two axes"
        raise ValueError(f"it has shape {array.shape}, but the model needs {mels} mels on {where}")
    if len(fitting) > 1:
        raise ValueError(f"either axis of {array.shape} could be the mels; pass --mel-axis")
    return fitting[0]


def _analyse(wave: np.ndarray, config: Config) -> np.ndarray:
    """`mel_spectrogram` in pieces of a few sizes, which bounds the compiling and the memory."""
    size, hop, mels = counts(config, "n_fft", "hop_size", "num_mels")
    frames = max((len(wave) - (size - hop) % 2) // hop, 0)
    if not frames:
        raise ValueError(f"it has {len(wave)} samples at the model's rate, too few for one frame")
    if not np.isfinite(wave).all():
        raise ValueError("it has samples that are not finite")
    planner, mel = Planner(context=size // hop + 1), np.empty((frames, mels), np.float32)
    for read, kept in planner.split(range(frames), frames):
        samples = wave[read.start * hop : (read.stop + 1) * hop]
        room = (bucket(max(len(read), planner.context)) + 1) * hop
        padded = np.pad(samples, (0, room - len(samples)))
        piece = np.asarray(mel_spectrogram(padded, config, lengths=len(samples)))
        mel[kept.start : kept.stop] = piece[kept.start - read.start : kept.stop - read.start]
    return mel
