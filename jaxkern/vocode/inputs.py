"""Reads an input file as mel frames."""

from pathlib import Path

import jax
import numpy as np
import soundfile
import soxr

from jaxkern.models.bigvgan.config import Config, counts
from jaxkern.models.bigvgan.mel import mel_spectrogram
from jaxkern.models.pieces import Planner, bucket


def read_mel(path: Path, config: Config, mel_axis: str | None) -> np.ndarray:
    """`[frames, mels]`."""
    if path.suffix.lower() == ".npy":
        return _read_frames(path, config["num_mels"], mel_axis)
    return _analyse(_read_audio(path, config["sampling_rate"]), config)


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


def _read_audio(path: Path, rate: int) -> np.ndarray:
    with path.open("rb") as file:
        channels, own_rate = soundfile.read(file, dtype="float32", always_2d=True)
    if not np.isfinite(channels).all():
        raise ValueError("it has samples that are not finite")
    wave = channels.mean(1)
    return wave if own_rate == rate else soxr.resample(wave, own_rate, rate)


def _analyse(wave: np.ndarray, config: Config) -> np.ndarray:
    """`mel_spectrogram` in pieces of a few sizes, which bounds the compiling and the memory."""
    size, hop, mels = counts(config, "n_fft", "hop_size", "num_mels")
    frames = max((len(wave) - (size - hop) % 2) // hop, 0)
    planner, mel = Planner(context=size // hop + 1), np.empty((frames, mels), np.float32)
    for read, kept in planner.split(range(frames), frames):
        samples = wave[read.start * hop : (read.stop + 1) * hop]
        room = (bucket(max(len(read), planner.context)) + 1) * hop
        padded = np.pad(samples, (0, room - len(samples)))
        with jax.default_device(_cpu()):  # a shared GPU can fault on it: see docs/serving.md
            piece = np.asarray(mel_spectrogram(padded, config, lengths=len(samples)))
        mel[kept.start : kept.stop] = piece[kept.start - read.start : kept.stop - read.start]
    return mel


def _cpu() -> jax.Device | None:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves it out
        return None
