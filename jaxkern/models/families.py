"""Picks a config's family, and gives it weights."""

import os
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxkern.models.bigvgan import Generator
from jaxkern.models.checkpoint.loader import load_model
from jaxkern.models.config import Config, as_json
from jaxkern.models.dac import Dac
from jaxkern.models.family import Family, Part
from jaxkern.models.mimi import Mimi
from jaxkern.models.qwen import Code2Wav, Qwen3TTS

FAMILIES: list[type[Family]] = [Mimi, Dac, Qwen3TTS, Code2Wav, Generator]


def load(
    source: str | os.PathLike[str],
    *,
    dtype: DTypeLike = jnp.float32,
    config: Config | None = None,
    prefix: str | None = None,
    revision: str | None = None,
) -> Family:
    """Reads the weights and the `config.json` beside them, without torch or running their code.

    Args:
        source: A folder, a weights file, an index of shards, or a Hugging Face Hub id.
        dtype: Of the weights and the activations. A Snake's parameters, the codebooks and an
            encoder stay at least float32.
        config: A mapping to use in place of `config.json`, such as a dict or an OmegaConf object.
        prefix: What precedes the model's keys in a larger model's weights.
        revision: The branch, tag or commit of a Hub id.
    """
    return load_model(identify, source, dtype, config, prefix, revision)


def init(key: Array, config: Config, *, dtype: DTypeLike = jnp.float32) -> Family:
    """A model with random weights.

    Args:
        key: A JAX random key.
        config: The dict in a `config.json`. A codec's needs only its `model_type`, and the sizes
            that differ from the published model's.
        dtype: As for `load`.
    """
    family, part = identify(as_json(config))
    return family.random(key, dict(part.config), dtype)


def identify(config: dict[str, Any]) -> tuple[type[Family], Part]:
    for family in FAMILIES:
        if part := family.find(config):
            return family, part
    raise ValueError(
        f"the config, whose model_type is {config.get('model_type')!r}, describes none of BigVGAN, "
        "HiFi-GAN, Mimi, DAC, Code2Wav and the 12 Hz tokenizer of Qwen3-TTS"
    )
