"""The BigVGAN vocoder's generator, its mel front end, and its checkpoints."""

from jaxkern.models.bigvgan.checkpoint import load, save
from jaxkern.models.bigvgan.generator import Generator, init
from jaxkern.models.bigvgan.mel import mel_spectrogram

__all__ = ["Generator", "init", "load", "mel_spectrogram", "save"]
