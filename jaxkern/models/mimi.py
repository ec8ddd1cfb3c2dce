"""Kyutai's Mimi, as transformers stores it. Every layer is causal."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxkern.models.codec import Codec
from jaxkern.models.config import Config, settings
from jaxkern.models.family import Part
from jaxkern.models.layers.module import Module
from jaxkern.models.layers.quantizer import centroids, dequantize, nearest
from jaxkern.models.layers.transformer import transformer

DEFAULTS = {
    "sampling_rate": 24000, "frame_rate": 0.0, "hidden_size": 512, "upsample_groups": 512,
    "num_filters": 64, "upsampling_ratios": (8, 6, 5, 4), "kernel_size": 7, "last_kernel_size": 3,
    "num_residual_layers": 1, "residual_kernel_size": 3, "dilation_growth_rate": 2, "compress": 2,
    "num_quantizers": 32, "num_semantic_quantizers": 1, "codebook_size": 2048, "codebook_dim": 256,
    "num_hidden_layers": 8, "intermediate_size": 2048, "norm_eps": 1e-5, "rope_theta": 1e4,
    "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 0, "sliding_window": 250,
}  # fmt: skip
FIXED = {
    "audio_channels": 1, "use_causal_conv": True, "pad_mode": "constant", "trim_right_ratio": 1,
    "use_conv_shortcut": False, "hidden_act": "gelu", "attention_bias": False,
}  # fmt: skip


class Mimi(Codec):
    unused = r"\.initialized$"
    takes_fewer = True

    @classmethod
    def find(cls, config: Config) -> Part | None:
        return Part(config) if config.get("model_type") == "mimi" else None

    @staticmethod
    def settings(config: Config) -> Any:
        c = settings({"frame_rate": config.get("_frame_rate"), **config}, DEFAULTS, **FIXED)
        latent_rate = math.ceil(c.sampling_rate / math.prod(c.upsampling_ratios))
        c.stride = int(latent_rate / c.frame_rate) if c.frame_rate else 2  # latents in a frame
        if c.stride < 2 or c.num_semantic_quantizers >= c.num_quantizers:
            raise ValueError(
                "the config's frame_rate must be at most half of the convolutions' rate, and its "
                "num_semantic_quantizers less than num_quantizers"
            )
        c.codebooks = c.num_quantizers
        return c

    @staticmethod
    def decoder(m: Module, c: Any, codes: Array) -> Array:
        groups = [
            (tables, _projection(group / "output_proj", c.hidden_size, c.codebook_dim))
            for group, tables in _quantizers(m, c)
        ]
        x, stride = dequantize(m, groups, codes), c.stride
        x = (m / "upsample.conv").upsample(
            x, c.hidden_size, 2 * stride, stride=stride, padding=(0, stride),
            groups=c.upsample_groups, has_bias=False,
        )  # fmt: skip
        x = _transformer(m / "decoder_transformer", c, x)

        layers = (m / "decoder.layers" / index for index in count())
        x = _conv(next(layers), x, c.num_filters << len(c.upsampling_ratios), c.kernel_size)
        for stride in c.upsampling_ratios:
            x = (_after_elu(layers) / "conv").upsample(
                x, x.shape[-1] // 2, 2 * stride, stride=stride, padding=(0, stride),
                input_activation="elu",
            )  # fmt: skip
            x = _residual_units(layers, c, x)
        return _conv(_after_elu(layers), x, 1, c.last_kernel_size, input_activation="elu")[..., 0]

    @staticmethod
    def encoder(m: Module, c: Any, wave: Array) -> Array:
        layers = (m / "encoder.layers" / index for index in count())
        x = _conv(next(layers), wave[..., None], c.num_filters, c.kernel_size)
        for stride in reversed(c.upsampling_ratios):
            x = _residual_units(layers, c, x)
            x = _conv(
                _after_elu(layers), x, 2 * x.shape[-1], 2 * stride, stride, input_activation="elu"
            )
        x = _conv(_after_elu(layers), x, c.hidden_size, c.last_kernel_size, input_activation="elu")
        x = _transformer(m / "encoder_transformer", c, x)
        x = jnp.pad(x, [(0, 0), (c.stride, c.stride - 1), (0, 0)], "edge")
        x = (m / "downsample.conv").conv(
            x, c.hidden_size, 2 * c.stride, stride=c.stride, padding="VALID", has_bias=False
        )

        codes = []
        for group, tables in _quantizers(m, c):
            rest = m.multiply(x, _projection(group / "input_proj", c.codebook_dim, c.hidden_size))
            for table in tables:
                codes.append(nearest(table, rest))
                rest -= table[codes[-1]]
        return jnp.stack(codes, -1)


def _conv(
    m: Module, x: Array, outputs: int, taps: int, stride: int = 1, dilation: int = 1, **options: Any
) -> Array:
    """The zeros on the right fill up a last stride."""
    padding = (taps - 1) * dilation + 1 - stride, stride - 1
    return (m / "conv").conv(
        x, outputs, taps, stride=stride, dilation=dilation, padding=padding, **options
    )


def _after_elu(layers: Iterator[Module]) -> Module:
    """torch counts an activation as a layer."""
    next(layers)
    return next(layers)


def _residual_units(layers: Iterator[Module], c: Any, x: Array) -> Array:
    width = x.shape[-1]
    for index in range(c.num_residual_layers):
        unit, conv = next(layers) / "block", partial(_conv, input_activation="elu")
        dilation = c.dilation_growth_rate**index
        y = conv(unit / 1, x, width // c.compress, c.residual_kernel_size, dilation=dilation)
        x = conv(unit / 3, y, width, 1, residual=x)
    return x


def _transformer(m: Module, c: Any, x: Array) -> Array:
    def mlp(m: Module, x: Array, **options: Any) -> Array:
        x = (m / "fc1").linear(x, c.intermediate_size, has_bias=False, activation="gelu_erf")
        return (m / "fc2").linear(x, c.hidden_size, has_bias=False, **options)

    return transformer(m, c, x, partial(Module.layer_norm, epsilon=c.norm_eps), mlp)


def _quantizers(m: Module, c: Any) -> Iterator[tuple[Module, list[Array]]]:
    """Two residual quantisers see the same signal. Each comes with its codebooks."""
    semantic = c.num_semantic_quantizers
    for name, books in {"semantic": semantic, "acoustic": c.num_quantizers - semantic}.items():
        group = m / f"quantizer.{name}_residual_vector_quantizer"
        modules = (group / f"layers.{index}.codebook" for index in range(books))
        yield group, [centroids(m, "embed_sum", c.codebook_size, c.codebook_dim) for m in modules]


def _projection(m: Module, outputs: int, inputs: int) -> Array:
    if outputs == inputs:
        return jnp.eye(outputs, dtype=m.dtype)
    return m.weights(outputs, inputs, 1)[0][..., 0]
