"""Vocoders and codecs: one loader for all of them, and one way to serve them."""

from jaxkern.models.families import init, load
from jaxkern.models.function import from_function
from jaxkern.models.model import Model
from jaxkern.models.serving.streams import Streams
from jaxkern.models.serving.vocoder import Vocoder

__all__ = ["Model", "Streams", "Vocoder", "from_function", "init", "load"]
