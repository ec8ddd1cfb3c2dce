"""The generator of BigVGAN and of HiFi-GAN, its mel front end, and its checkpoints."""

from jaxkern.models.bigvgan.generator import Generator, init, load
from jaxkern.models.bigvgan.mel import mel_spectrogram
from jaxkern.models.bigvgan.saving import save
from jaxkern.models.serving.vocoder import Vocoder

__all__ = ["Generator", "Vocoder", "init", "load", "mel_spectrogram", "save"]
