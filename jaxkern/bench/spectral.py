"""Spectrograms, `stft` and `istft`, in float32 with a Hann window and centred frames."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import jaxkern
from jaxkern.bench.case import TRAINING, Case, Input, Mode, Resize

RATE = 24000  # Hz, which only places the filters
SCALES = [(32 * 2**n, 5 * 2**n) for n in range(7)]  # the n_fft and mels of DAC's loss


class Waves(NamedTuple):
    clips: int
    samples: int
    n_fft: int
    hop: int

    @property
    def spectra(self) -> Input:
        return Input((self.clips, self.samples // self.hop + 1, self.n_fft // 2 + 1), jnp.complex64)

    @property
    def wave(self) -> Input:
        return Input(self[:2], jnp.float32)

    def label(self, *more: int) -> str:
        return f"{list(self[:2])}, {(*self[2:], *more)}"

    def resized(self, resize: Resize) -> "Waves":
        return Waves(resize(self.clips), resize(self.samples), self.n_fft, resize(self.hop))


# With their mels: those of BigVGAN, Whisper and a music model.
MODELS = {
    Waves(64, 240128, 1024, 256): 100,
    Waves(32, 480000, 400, 160): 128,
    Waves(32, 441344, 2048, 512): 128,
}
# No tile and no rule was fitted to these.
RAGGED = {
    Waves(13, 333337, 1280, 321): 80,
    Waves(997, 4801, 512, 147): 64,
    Waves(3, 1500001, 4096, 1001): 229,
    Waves(1, 24001, 1920, 480): 80,
}
LINEAR = [Waves(64, 240128, 1024, 256), Waves(16, 240005, 20, 5), Waves(7, 480001, 960, 241)]


def _log_mel(wave: Array, n_fft: int, hop: int, mels: int, implementation: Any) -> Array:
    return jaxkern.spectrogram(
        wave, n_fft, hop, epsilon=1e-9, filters=jaxkern.mel_filters(RATE, n_fft, mels),
        log_floor=1e-5, implementation=implementation,
    )  # fmt: skip


def log_mel(waves: Waves, mels: int, mode: Mode) -> Case:
    def function(wave: Array, implementation: Any) -> Array:
        return _log_mel(wave, waves.n_fft, waves.hop, mels, implementation)

    wave, result = waves.wave.bytes, Input((*waves.spectra.shape[:2], mels), jnp.float32).bytes
    return Case(
        f"log-mel of {waves.label(mels)}", function, [waves.wave], mode,
        traffic=wave + result if mode == "forward" else 3 * wave + 2 * result,
        implementation=None, tolerance=2e-3,  # the slope of a bin near zero is ill-conditioned
        resized=lambda resize: log_mel(waves.resized(resize), mels, mode),
    )  # fmt: skip


def mel_loss(clips: int, samples: int) -> Case:
    def function(wave: Array, target: Array, implementation: Any) -> Array:
        def distance(n_fft: int, mels: int) -> Array:
            ours, theirs = (
                _log_mel(x, n_fft, n_fft // 4, mels, implementation)
                for x in (wave, jax.lax.stop_gradient(target))
            )
            return abs(ours - theirs).mean()

        return jnp.stack([distance(*scale) for scale in SCALES]).sum()

    wave = Input((clips, samples), jnp.float32)
    label = f"L1 loss of two {list(wave.shape)} at {len(SCALES)} scales"
    return Case(label, function, [wave, wave], TRAINING[1], implementation=None, tolerance=0.02)


def stft(waves: Waves) -> Case:
    def function(wave: Array, implementation: Any) -> Array:
        return jaxkern.stft(wave, waves.n_fft, waves.hop, implementation=implementation)

    traffic = waves.wave.bytes + waves.spectra.bytes
    return Case(
        f"stft of {waves.label()}", function, [waves.wave], traffic=traffic, implementation=None
    )


def istft(waves: Waves) -> Case:
    def function(z: Array, implementation: Any) -> Array:
        return jaxkern.istft(z, *waves[2:], length=waves.samples, implementation=implementation)

    label = f"istft to {waves.label()}"
    return replace(stft(waves), label=label, function=function, inputs=[waves.spectra])


def quick(mode: Mode) -> Case:
    return log_mel(Waves(4, 24000, 1024, 256), 100, mode)


def table() -> Iterator[Case]:
    for mode, (waves, mels) in product(TRAINING, MODELS.items()):
        yield log_mel(waves, mels, mode)
    yield mel_loss(32, 65536)
    for make, waves in product((stft, istft), LINEAR):
        yield make(waves)
    for mode, (waves, mels) in product(TRAINING, RAGGED.items()):
        case = log_mel(waves, mels, mode)
        yield replace(case, label=f"ragged, {case.label}")
