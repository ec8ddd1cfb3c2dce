"""BigVGAN's and HiFi-GAN's generator as a model."""

import os
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxkern import accelerate, anti_alias_snake, kaiser_sinc_filter
from jaxkern._core.arguments import as_float, as_integers, check_implementation
from jaxkern._core.dtypes import arithmetic_dtype
from jaxkern._core.primitive import Implementation
from jaxkern.models.bigvgan.config import QWEN, SPEECHT5, Activation, Architecture, with_defaults
from jaxkern.models.bigvgan.mel import mel_spectrogram
from jaxkern.models.bigvgan.network import generate
from jaxkern.models.checkpoint.loader import load_model
from jaxkern.models.config import Config, as_json, counts, section
from jaxkern.models.family import Family, Parameter, Part

_FILTER = kaiser_sinc_filter().astype(np.float32).reshape(1, 1, -1)

# A stage's blocks are independent, so `accelerate` can run a layer of each in one launch.
_accelerated = accelerate(generate)


class Generator(Family):
    """A pytree whose leaves are `params`. Get one from `load` or `init`.

    Attributes:
        config: The dict in `config.json`.
        params: Arrays with the checkpoint's names and layouts, and the weight norm folded.
    """

    def __call__(
        self,
        mel: ArrayLike,
        *,
        lengths: ArrayLike | None = None,
        dtype: DTypeLike | None = None,
        implementation: Implementation = None,
    ) -> Array:
        """`[B, frames, mels]` to `[B, samples]`.

        If the config has several `out_channels`, those are a third axis.

        Args:
            mel: Log-mel frames, as `mel_spectrogram` makes them.
            lengths: `[B]` counts of frames. Each clip gives what it would alone, then zeros.
            dtype: That of the arithmetic and the result, by default the weights'. To fine-tune in
                bfloat16, keep the weights in float32 and give it here. Gradients have the weights'.
            implementation: That of the activations. "xla" applies to the convolutions too.
        """
        self.check()
        model = Architecture(self.config)
        params = {name: jnp.asarray(value) for name, value in self.params.items()}
        if dtype is not None:
            kinds = model.parameters()
            params = {name: p.astype(kinds[name].dtype(dtype)) for name, p in params.items()}
        x = as_float("mel", mel)
        _check_route(implementation, params["conv_pre.weight"].dtype)
        if x.ndim != 3 or x.shape[2] != model.first.inputs:
            raise ValueError(f"mel must be [B, frames, {model.first.inputs}], got shape {x.shape}")
        ends = None if lengths is None else as_integers("lengths", lengths).clip(0, x.shape[1])
        if ends is not None and ends.shape != x.shape[:1]:
            raise ValueError(f"lengths must have shape {x.shape[:1]}, got {ends.shape}")
        f = generate if implementation == "xla" else _accelerated
        return f(model, params, x, ends, implementation)

    def encode(self, wave: ArrayLike) -> Array:
        """`mel_spectrogram`, if the config says how its frames are made."""
        if "n_fft" not in self.config:
            raise ValueError("the config has no 'n_fft', so this model takes only frames")
        return mel_spectrogram(wave, self.config)

    @property
    def context(self) -> int:
        """The frames on either side that reach one frame's samples."""
        return Architecture(self.config).context

    @property
    def frame(self) -> jax.ShapeDtypeStruct:
        mels = Architecture(self.config).first.inputs
        return jax.ShapeDtypeStruct((mels,), arithmetic_dtype(self.dtype))

    @property
    def sample_rate(self) -> int:
        """It is the config's only if a frame becomes as many samples as it was made from."""
        config, hop = with_defaults(self.config), Architecture(self.config).hop
        if config.get("hop_size", hop) != hop:
            raise ValueError(
                f"the config's hop_size is {config['hop_size']!r}, but its upsample_rates multiply "
                f"to {hop}, so the audio would play at the wrong speed; correct the config"
            )
        return counts(config, "sampling_rate")[0]

    def wave_shape(self, frames: int) -> tuple[int, ...]:
        model = Architecture(self.config)
        return model.samples(frames), *[model.last.outputs] * (model.last.outputs > 1)

    @classmethod
    def find(cls, config: Config) -> Part | None:
        kind, prefix = config.get("model_type"), "code2wav_bigvgan_model."
        if kind == "qwen2_5_omni":
            config, prefix = section(config, "token2wav_config"), f"token2wav.{prefix}"
        if kind in ("qwen2_5_omni", "qwen2_5_omni_token2wav"):
            return Part({**section(config, "bigvgan_config"), "model_type": QWEN}, prefix)
        is_ours = kind in (SPEECHT5, QWEN) or any(key.startswith("resblock") for key in config)
        return Part(config) if is_ours else None

    @classmethod
    def parameters(cls, config: Config) -> dict[str, Parameter]:
        return Architecture(config).parameters()

    @classmethod
    def constants(cls, config: Config) -> dict[str, np.ndarray]:
        model = Architecture(config)
        return {
            f"{layer.name}.{end}": _FILTER
            for layer in model.layers()
            if isinstance(layer, Activation) and model.has_snake
            for end in ("upsample.filter", "downsample.lowpass.filter")
        }


def load(
    folder: str | os.PathLike[str],
    *,
    dtype: DTypeLike = jnp.float32,
    config: Config | None = None,
    prefix: str | None = None,
    revision: str | None = None,
) -> Generator:
    """`models.load`, for a checkpoint that must hold a generator."""
    return load_model(_identify, folder, dtype, config, prefix, revision)


def init(key: Array, config: Config, *, dtype: DTypeLike = jnp.float32) -> Generator:
    """`models.init`, for a generator. Its weights are as torch's, and alpha and beta are 1."""
    return Generator.random(key, dict(_identify(as_json(config))[1].config), dtype)


def _identify(config: Config) -> tuple[type[Generator], Part]:
    return Generator, Generator.find(config) or Part(config)


def _check_route(implementation: Implementation, dtype: DTypeLike) -> None:
    """With "ffi", raises unless the activations have their kernel on the default device."""
    check_implementation(implementation)
    if implementation == "ffi":
        probe = jax.jit(partial(anti_alias_snake, alpha=1.0, implementation="ffi"))
        probe.lower(jax.ShapeDtypeStruct((1, 1, 1), dtype))
