"""Writes a generator in checkpoint format 1."""

import json
import os
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from jaxkern.models.bigvgan.generator import Generator
from jaxkern.models.checkpoint.folder import write
from jaxkern.models.checkpoint.locate import CONFIG, SAVED
from jaxkern.models.checkpoint.state_dict import VERSION, VERSION_KEY
from jaxkern.models.checkpoint.tensors import finite, row_norms
from jaxkern.models.config import as_json


def save(generator: Generator, folder: str | os.PathLike[str]) -> None:
    """Writes `config.json` and `bigvgan_generator.safetensors`, with a published state dict's keys.

    Whatever other saves run beside it, and even if it is killed, `load` gives one whole model.
    """
    if not isinstance(generator, Generator):
        raise TypeError(f"save takes a BigVGAN or a HiFi-GAN, got {type(generator).__name__}")
    generator.check()
    state = {
        name: finite(f"generator.params[{name!r}]", np.asarray(jnp.asarray(value)))
        for name, value in generator.params.items()
    }
    for name in [name for name in state if name.endswith(".weight")]:
        weight = state.pop(name)
        state[f"{name}_g"] = norm = finite(f"the norm of {name}", row_norms(weight))
        # torch divides the direction by its norm, so it must not be zero.
        state[f"{name}_v"] = np.where(norm == 0, np.ones_like(weight), weight)
    state |= generator.constants(generator.config)

    tensors = {name: np.ascontiguousarray(value) for name, value in state.items()}
    write(
        Path(folder, SAVED),
        safetensors.numpy.save(tensors, {"format": "pt", VERSION_KEY: VERSION}),
        Path(folder, CONFIG),
        (json.dumps(as_json(generator.config), indent=1) + "\n").encode(),
    )
