"""The Descript Audio Codec, as transformers stores it."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxkern import Snake
from jaxkern.models.codec import Codec
from jaxkern.models.config import Config, settings
from jaxkern.models.family import Part
from jaxkern.models.layers.module import Module, bounded
from jaxkern.models.layers.quantizer import look_up, nearest

DEFAULTS = {
    "sampling_rate": 16000, "encoder_hidden_size": 64, "decoder_hidden_size": 1536,
    "hidden_size": 0, "downsampling_ratios": (2, 4, 8, 8), "upsampling_ratios": (),
    "n_codebooks": 9, "codebook_size": 1024, "codebook_dim": 8,
}  # fmt: skip
DILATIONS = 1, 3, 9


class Dac(Codec):
    takes_fewer = True

    @classmethod
    def find(cls, config: Config) -> Part | None:
        return Part(config) if config.get("model_type") == "dac" else None

    @staticmethod
    def settings(config: Config) -> Any:
        c = settings(config, DEFAULTS)
        c.hidden_size = c.hidden_size or c.encoder_hidden_size << len(c.downsampling_ratios)
        c.upsampling_ratios = c.upsampling_ratios or c.downsampling_ratios[::-1]
        c.codebooks = c.n_codebooks
        return c

    @staticmethod
    def decoder(m: Module, c: Any, codes: Array) -> Array:
        # One product sums all the codebooks' projections. A column of ones brings each one's bias.
        tables, projections = [], []
        for index in range(c.codebooks):
            table, weight, bias = _codebook(m / "quantizer.quantizers" / index, c)
            tables.append(jnp.pad(table, [(0, 0), (0, 1)], constant_values=1))
            projections += [weight, bias[:, None]]
        vectors = look_up(jnp.stack(tables).astype(m.dtype), codes)
        x = m.multiply(lax.collapse(vectors, 2), jnp.concatenate(projections, 1))

        m /= "decoder"
        x = (m / "conv1").conv(x, c.decoder_hidden_size, 7)
        for index, stride in enumerate(c.upsampling_ratios):
            block = m / "block" / index
            x = (block / "conv_t1").upsample(
                x, x.shape[-1] // 2, 2 * stride, stride=stride, padding=(stride + 1) // 2,
                input_activation=_snake(block / "snake1", x),
            )  # fmt: skip
            x = _residual_units(block, x)
        x = (m / "conv2").conv(x, 1, 7, input_activation=_snake(m / "snake1", x))
        return bounded(x[..., 0], by_tanh=True)

    @staticmethod
    def encoder(m: Module, c: Any, wave: Array) -> Array:
        layers, hop = m / "encoder", math.prod(c.downsampling_ratios)
        wave = jnp.pad(wave, [(0, 0), (0, -wave.shape[1] % hop)])  # as its publishers do first
        x = (layers / "conv1").conv(wave[..., None], c.encoder_hidden_size, 7)
        for index, stride in enumerate(c.downsampling_ratios):
            block = layers / "block" / index
            x = _residual_units(block, x)
            x = (block / "conv1").conv(
                x, 2 * x.shape[-1], 2 * stride, stride=stride, padding=(stride + 1) // 2,
                input_activation=_snake(block / "snake1", x),
            )  # fmt: skip
        snake = _snake(layers / "snake1", x)
        rest = (layers / "conv2").conv(x, c.hidden_size, 3, input_activation=snake)

        codes = []
        for index in range(c.codebooks):
            quantizer = m / "quantizer.quantizers" / index
            table, weight, bias = _codebook(quantizer, c)
            query = (quantizer / "in_proj").conv(rest, c.codebook_dim, 1)
            codes.append(nearest(_direction(table), _direction(query)))
            rest -= m.multiply(table[codes[-1]], weight, bias=bias)
        return jnp.stack(codes, -1)


def _snake(m: Module, x: Array) -> Snake:
    return Snake(m.get("alpha", 1, x.shape[-1], 1, fill=1, is_wide=True).ravel())


def _residual_units(m: Module, x: Array) -> Array:
    width = x.shape[-1]
    for index, dilation in enumerate(DILATIONS, 1):
        unit = m / f"res_unit{index}"
        first, second = (_snake(unit / name, x) for name in ("snake1", "snake2"))
        y = (unit / "conv1").conv(x, width, 7, dilation=dilation, input_activation=first)
        x = (unit / "conv2").conv(y, width, 1, input_activation=second, residual=x)
    return x


def _codebook(m: Module, c: Any) -> tuple[Array, Array, Any]:
    """Its vectors, and the weight and bias that project one back."""
    table = (m / "codebook").get("weight", c.codebook_size, c.codebook_dim, is_wide=True)
    weight, bias = (m / "out_proj").weights(c.hidden_size, c.codebook_dim, 1, bias=c.hidden_size)
    return table, weight[..., 0], bias


def _direction(x: Array) -> Array:
    return x / jnp.sqrt(jnp.square(x).sum(-1, keepdims=True)).clip(1e-12)
