"""The generator's arithmetic: mel frames in, a waveform out, channels last throughout."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxkern import Snake, conv1d, conv_transpose1d
from jaxkern.models.bigvgan.config import QWEN, Activation, Architecture, Block, Convolution
from jaxkern.models.layers.module import bounded


def generate(
    model: Architecture,
    params: Mapping[str, Array],
    mel: Array,
    lengths: Array | None,
    implementation: str | None,
) -> Array:
    """`Generator.__call__` for checked arguments."""

    def operands(layer: Convolution) -> dict[str, Any]:
        weight = params[f"{layer.name}.weight"]
        return {
            "kernel": weight.transpose(2, 0, 1) if layer.rate else weight.T,
            "bias": params.get(f"{layer.name}.bias"),
            # Only Hopper has kernels for convolutions, and a generator takes "ffi" everywhere.
            "implementation": "xla" if implementation == "xla" else None,
        }

    def activation(layer: Activation) -> Any:
        if not model.has_snake:  # HiFi-GAN's last has torch's default slope
            return "leaky_relu", 0.01 if layer is model.last_activation else model.slope
        alpha, beta = params[f"{layer.name}.act.alpha"], params.get(f"{layer.name}.act.beta")
        return Snake(alpha, beta, log_scale=model.log_scale, anti_alias=True)

    def activate_and_convolve(x: Array, before: Activation, layer: Convolution, **more: Any) -> Any:
        return conv1d(
            x, input_activation=activation(before), lengths=lengths, dilation=layer.dilation,
            **operands(layer), **more,
        )  # fmt: skip

    def run_block(x: Array, block: Block, *others: Array) -> Array:
        """The mean of its result and the `others`, which its last convolution takes."""
        for branch in block:
            y, addends = x, others if branch is block[-1] else ()
            for pair in branch[:-1]:
                y = activate_and_convolve(y, *pair)
            x = activate_and_convolve(
                y, *branch[-1], residual=(x, *addends), scale=1 / (1 + len(addends))
            )
        return x

    x = _scaled(model, params, mel).astype(params["conv_pre.weight"].dtype)
    x = conv1d(x, lengths=lengths, **operands(model.first))
    for up, blocks in model.stages:
        # x already ends in zeros, and a block ignores what follows a clip. So only a stage with no
        # convolutions needs the lengths here.
        *others, last = sorted(blocks, key=bool)
        rate, ends = up.rate or 1, None if last else lengths
        before = None if model.has_snake else ("leaky_relu", model.slope)
        x = conv_transpose1d(
            x, stride=rate, input_activation=before, padding=up.padding, lengths=ends,
            **operands(up),
        )  # fmt: skip
        if lengths is not None:
            lengths = jnp.where(lengths > 0, lengths * rate + up.extra_steps, 0)
        x = run_block(x, last, *(run_block(x, block) for block in others))
    x = activate_and_convolve(x, model.last_activation, model.last)
    x = x[..., 0] if model.last.outputs == 1 else x
    return bounded(x, by_tanh=model.ends_in_tanh) if model.is_bounded else x


def _scaled(model: Architecture, params: Mapping[str, Array], mel: Array) -> Array:
    if model.normalizes:
        return (mel - params["mean"]) / params["scale"]
    if model.origin == QWEN:  # from -95 to 20 dB, as -1 to 1
        decibels = 20 / math.log(10) * mel
        return (2 * (decibels + 95) / 115 - 1).clip(-1, 1)
    return mel
