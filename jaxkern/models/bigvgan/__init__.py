"""The BigVGAN vocoder's generator, its mel front end, its checkpoints, and serving."""

from jaxkern.models.bigvgan.checkpoint import load, save
from jaxkern.models.bigvgan.generator import Generator, init
from jaxkern.models.bigvgan.mel import mel_spectrogram
from jaxkern.models.bigvgan.vocoder import Vocoder

__all__ = ["Generator", "Vocoder", "init", "load", "mel_spectrogram", "save"]
