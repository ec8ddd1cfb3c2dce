"""The generator's arithmetic: mel frames in, a waveform out, channels last throughout."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxkern._core.primitive import Implementation
from jaxkern.models.bigvgan.config import Activation, Architecture, Block, Convolution
from jaxkern.ops.conv import conv1d, conv_transpose1d
from jaxkern.ops.snake_conv.apply import snake_convolve
from jaxkern.ops.snake_conv.separate import masked
from jaxkern.ops.snake_conv.weights import pack_together


def arrange(model: Architecture, params: Mapping[str, Array]) -> dict[str, Array]:
    """A checkpoint's parameters as the ops take them.

    Each convolution's `weight` becomes a `kernel` of `[taps, in, out]`. One that is narrow enough
    to fuse with its Snake gains a `packed` copy.
    """
    weights = dict(params)
    for layer in model.layers():
        if isinstance(layer, Convolution):
            weight = weights.pop(f"{layer.name}.weight")
            weights[f"{layer.name}.kernel"] = weight.transpose(2, 0, 1) if layer.rate else weight.T
    groups = [
        [layer.name for branch in block for _, layer in branch]
        for _, blocks in model.stages
        for block in blocks
    ]
    for names in [*groups, [model.last.name]]:
        copies = zip(names, pack_together([params[f"{n}.weight"] for n in names]), strict=True)
        weights |= {f"{name}.packed": copy for name, copy in copies if copy is not None}
    return weights


def generate(
    model: Architecture,
    weights: Mapping[str, Array],
    mel: Array,
    lengths: Array | None,
    implementation: Implementation,
) -> Array:
    """`Generator.__call__` for checked arguments, and `weights` from `arrange`."""
    # Only Hopper has kernels for convolutions, and a generator takes "ffi" everywhere.
    conv_implementation: Implementation = "xla" if implementation == "xla" else None

    def operands(layer: Convolution) -> dict[str, Any]:
        arrays = {key: weights.get(f"{layer.name}.{key}") for key in ("kernel", "bias")}
        return {**arrays, "implementation": conv_implementation}

    def activate_and_convolve(
        x: Array, activation: Activation, layer: Convolution, **epilogue: Any
    ) -> Array:
        name = f"{activation.name}.act"
        return snake_convolve(
            x, weights[f"{name}.alpha"], weights.get(f"{name}.beta"), anti_alias=True,
            log_scale=model.log_scale, lengths=lengths, dilation=layer.dilation,
            packed=weights.get(f"{layer.name}.packed"), snake_implementation=implementation,
            **operands(layer), **epilogue,
        )  # fmt: skip

    def run_block(x: Array, block: Block, **last_epilogue: Any) -> Array:
        for branch in block:
            y = x
            for pair in branch[:-1]:
                y = activate_and_convolve(y, *pair)
            epilogue = {"residual": x, **(last_epilogue if branch is block[-1] else {})}
            x = activate_and_convolve(y, *branch[-1], **epilogue)
        return x

    # A convolution must see zeros after each clip. One that follows a Snake leaves those.
    x = masked(conv1d(masked(mel, lengths), **operands(model.first)), lengths)
    for up, blocks in model.stages:
        rate = up.rate or 1
        x = conv_transpose1d(x, stride=rate, padding=up.padding, **operands(up))
        if lengths is not None:
            lengths = jnp.where(lengths > 0, lengths * rate + up.extra_steps, 0)
        # The last convolution of all takes the mean of the blocks, so its block must have one.
        *others, last = sorted(blocks, key=bool)
        mean = {"addends": [run_block(x, block) for block in others], "scale": 1 / len(blocks)}
        x = run_block(x, last, **mean) if last else masked(x, lengths)
    x = activate_and_convolve(x, model.last_activation, model.last)
    x = x.reshape(*x.shape[:2], *model.sample_shape)
    if not model.is_bounded:
        return x
    # An overflow must not pass for a loud sample.
    return jnp.where(jnp.isinf(x), jnp.nan, jnp.tanh(x) if model.ends_in_tanh else x.clip(-1, 1))
