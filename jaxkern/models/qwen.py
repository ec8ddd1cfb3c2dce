"""The decoders of Qwen3-TTS's 12 Hz codec and of Qwen3-Omni, which differ in their first layers."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxkern import Snake
from jaxkern.models.codec import Codec
from jaxkern.models.config import Config, section, settings
from jaxkern.models.family import Part
from jaxkern.models.layers.module import Module, bounded
from jaxkern.models.layers.quantizer import centroids, dequantize, look_up
from jaxkern.models.layers.transformer import project, transformer

OMNI = {
    "sampling_rate": 24000, "num_quantizers": 16, "codebook_size": 2048, "hidden_size": 1024,
    "num_hidden_layers": 8, "intermediate_size": 3072, "rms_norm_eps": 1e-5, "rope_theta": 1e4,
    "num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 0, "sliding_window": 72,
    "upsampling_ratios": (2, 2), "decoder_dim": 1536, "upsample_rates": (8, 5, 4, 3),
}  # fmt: skip
TTS = OMNI | {"codebook_dim": 512, "latent_dim": 1024}
PUBLISHED_TTS = {"hidden_size": 512, "intermediate_size": 1024, "head_dim": 64}
DILATIONS = 1, 3, 9


class Qwen3TTS(Codec):
    unused = r"^encoder\.|\.rvq_\w+\.input_proj\."

    @classmethod
    def find(cls, config: Config) -> Part | None:
        return Part(config) if config.get("model_type") == "qwen3_tts_tokenizer_12hz" else None

    @staticmethod
    def settings(config: Config) -> Any:
        own = section({"decoder_config": PUBLISHED_TTS, **config}, "decoder_config")
        c = _settings({**own, "sampling_rate": config.get("output_sample_rate")}, TTS)
        if c.codebooks < 2:
            raise ValueError("the config's num_quantizers must be at least 2")
        return c

    @staticmethod
    def decoder(m: Module, c: Any, codes: Array) -> Array:
        m, dim, groups = m / "decoder", c.codebook_dim // 2, []
        for name, books in {"rvq_first": 1, "rvq_rest": c.codebooks - 1}.items():
            group = m / "quantizer" / name
            modules = (group / f"vq.layers.{index}._codebook" for index in range(books))
            tables = [centroids(each, "embedding_sum", c.codebook_size, dim) for each in modules]
            weight, _ = (group / "output_proj").weights(c.codebook_dim, dim, 1)
            groups.append((tables, weight[..., 0]))
        x = _conv(m / "pre_conv", dequantize(m, groups, codes), c.latent_dim, 3)
        x = (m / "pre_transformer.input_proj").linear(x, c.hidden_size)
        x = _transformer(m / "pre_transformer", c, x)
        x = (m / "pre_transformer.output_proj").linear(x, c.latent_dim)
        return _synthesize(m, c, x, trims_both_ends=False)


class Code2Wav(Codec):
    unused = r"^code_offset$"

    @classmethod
    def find(cls, config: Config) -> Part | None:
        """On its own, its config has no `model_type`."""
        if config.get("model_type") == "qwen3_omni_moe":
            return Part(section({"code2wav_config": {}, **config}, "code2wav_config"), "code2wav.")
        return Part(config) if {"decoder_dim", "num_quantizers"} <= config.keys() else None

    @staticmethod
    def settings(config: Config) -> Any:
        return _settings(config, OMNI)

    @staticmethod
    def decoder(m: Module, c: Any, codes: Array) -> Array:
        table = (m / "code_embedding").get("weight", c.codebooks * c.codebook_size, c.hidden_size)
        x = look_up(table.reshape(c.codebooks, c.codebook_size, -1), codes).mean(-2)
        return _synthesize(m, c, _transformer(m / "pre_transformer", c, x), trims_both_ends=True)


def _settings(config: Config, defaults: Config) -> Any:
    c = settings(config, defaults, hidden_act="silu", attention_bias=False)
    c.codebooks = c.num_quantizers
    return c


def _transformer(m: Module, c: Any, x: Array) -> Array:
    def mlp(m: Module, x: Array, **options: Any) -> Array:
        both = project(m, x, gate_proj=c.intermediate_size, up_proj=c.intermediate_size)
        gate, value = jnp.split(both, 2, -1)
        gated = jax.nn.silu(gate) * value
        return (m / "down_proj").linear(gated, c.hidden_size, has_bias=False, **options)

    norm = partial(Module.rms_norm, epsilon=c.rms_norm_eps)
    return norm(m / "norm", transformer(m, c, x, norm, mlp))


def _synthesize(m: Module, c: Any, x: Array, *, trims_both_ends: bool) -> Array:
    for index, stride in enumerate(c.upsampling_ratios):
        stage = m / "upsample" / index
        x = (stage / "0.conv").upsample(x, x.shape[-1], stride, stride=stride)
        x = _convnext(stage / 1, x)

    m /= "decoder"
    x = _conv(m / 0, x, c.decoder_dim, 7)
    for index, stride in enumerate(c.upsample_rates, 1):
        block = m / index / "block"
        x = (block / "1.conv").upsample(
            x, x.shape[-1] // 2, 2 * stride, stride=stride,
            padding=(stride * trims_both_ends, stride), input_activation=_snake(block / 0, x),
        )  # fmt: skip
        for place, dilation in enumerate(DILATIONS, 2):
            x = _residual_unit(block / place, x, dilation)
    last = len(c.upsample_rates) + 2
    x = _conv(m / last, x, 1, 7, input_activation=_snake(m / (last - 1), x))
    return bounded(x[..., 0], by_tanh=False)


def _convnext(m: Module, x: Array) -> Array:
    width = x.shape[-1]
    y = (m / "norm").layer_norm(_conv(m / "dwconv", x, width, 7, groups=width), 1e-6)
    y = (m / "pwconv1").linear(y, 4 * width, activation="gelu_erf")
    gain = m.get("gamma", width, fill=1e-6, is_wide=True)
    return (m / "pwconv2").linear(y, width, gain=gain, residual=x)


def _residual_unit(m: Module, x: Array, dilation: int) -> Array:
    first, second = (_snake(m / name, x) for name in ("act1", "act2"))
    y = _conv(m / "conv1", x, x.shape[-1], 7, dilation=dilation, input_activation=first)
    return _conv(m / "conv2", y, x.shape[-1], 1, input_activation=second, residual=x)


def _conv(m: Module, x: Array, outputs: int, taps: int, **options: Any) -> Array:
    return (m / "conv").conv(x, outputs, taps, padding="CAUSAL", **options)


def _snake(m: Module, x: Array) -> Snake:
    alpha, beta = (m.get(name, x.shape[-1], fill=0, is_wide=True) for name in ("alpha", "beta"))
    return Snake(alpha, beta, log_scale=True)
