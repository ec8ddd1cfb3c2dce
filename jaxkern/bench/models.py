"""The published models' configs, and their cases with random weights."""

import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxkern._core.primitive import Implementation
from jaxkern.bench.case import Case, Input, Mode
from jaxkern.models.families import identify
from jaxkern.models.family import Parameter

_BLOCKS = {
    "resblock": "1",
    "resblock_kernel_sizes": [3, 7, 11],
    "resblock_dilation_sizes": [[1, 3, 5]] * 3,
}
# bigvgan_v2_24khz_100band_256x, which has 112M parameters.
BIGVGAN: dict[str, Any] = _BLOCKS | {
    "upsample_rates": [4, 4, 2, 2, 2, 2],
    "upsample_kernel_sizes": [8, 8, 4, 4, 4, 4],
    "upsample_initial_channel": 1536,
    "use_tanh_at_final": False,
    "use_bias_at_final": False,
    "activation": "snakebeta",
    "snake_logscale": True,
    "num_mels": 100,
    "sampling_rate": 24000,
}
HIFIGAN: dict[str, Any] = _BLOCKS | {
    "upsample_rates": [8, 8, 2, 2],
    "upsample_kernel_sizes": [16, 16, 4, 4],
    "upsample_initial_channel": 512,
    "num_mels": 80,
    "sampling_rate": 22050,
}
DAC: dict[str, Any] = {"model_type": "dac", "sampling_rate": 44100}
MIMI: dict[str, Any] = {"model_type": "mimi"}
QWEN3_TTS: dict[str, Any] = {"model_type": "qwen3_tts_tokenizer_12hz"}

TOLERANCE = 0.1  # for a chain of a hundred layers, whose convolutions a GPU rounds to TF32


def model_case(
    label: str,
    config: dict[str, Any],
    clips: tuple[int, int],
    dtype: DTypeLike,
    mode: Mode = "forward",
    **options: Any,
) -> Case:
    """For `clips` of (batch, frames). `options` are the `Case`'s."""
    family, part = identify(config)
    parameters = family.parameters(part.config)
    weights = [_weight(name, each, dtype) for name, each in parameters.items()]

    def model(params: Any) -> Any:
        return family(dict(part.config), dict(zip(parameters, params, strict=True)))

    def function(frames: Array, *params: Array, implementation: Implementation) -> Array:
        return model(params)(frames, implementation=implementation)

    types = model([each.struct for each in weights])
    size = types.codebook_size
    frames = Input((*clips, *types.frame.shape), jnp.int32 if size else dtype, high=size)
    options.setdefault("tolerance", TOLERANCE)
    return Case(label, function, [frames, *weights], mode, **options)


def _weight(name: str, parameter: Parameter, dtype: DTypeLike) -> Input:
    """Scaled so that the wave neither vanishes nor clips."""
    shape, dtype = parameter.shape, parameter.dtype(dtype)
    if name.endswith(".weight") and len(shape) > 1:
        return Input(shape, dtype, 0.4 * math.prod(shape[1:]) ** -0.5)
    return Input(shape, dtype, 1 if parameter.fill else 0.02)


def dac(frames: int, dtype: DTypeLike, channels: int = 1536) -> Case:
    """862 frames are ten seconds."""
    label, config = (
        f"DAC's 44 kHz decoder, {frames} frames",
        DAC | {"decoder_hidden_size": channels},
    )
    return model_case(label, config, (1, frames), dtype, implementation=None)


def dac_table() -> Iterator[Case]:
    return (dac(862, dtype) for dtype in (jnp.bfloat16, jnp.float32))
