"""The generator's arithmetic: mel frames in, a waveform out, channels last throughout."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxkern import Snake, accelerate, conv1d, conv_transpose1d
from jaxkern.models.bigvgan.config import Activation, Architecture, Block, Convolution
from jaxkern.models.bigvgan.weights import kernel_of

# A CUDA graph runs a stage's blocks side by side. Once the first signal has more elements than
# this, that is faster than a shared launch.
MAX_SHARED = 2**18


def generate(
    model: Architecture,
    weights: Mapping[str, Array],
    mel: Array,
    lengths: Array | None,
    implementation: str | None,
    *,
    in_cuda_graph: bool = False,
) -> Array:
    """`Generator.__call__` for checked arguments, and `weights` from `arrange`."""
    runs_side_by_side = (
        in_cuda_graph and math.prod(mel.shape[:2]) * model.first.outputs > MAX_SHARED
    )
    f = _generate if implementation == "xla" or runs_side_by_side else _with_shared_launches
    return f(model, weights, mel, lengths, implementation)


def _generate(
    model: Architecture,
    weights: Mapping[str, Array],
    mel: Array,
    lengths: Array | None,
    implementation: str | None,
) -> Array:

    def operands(layer: Convolution) -> dict[str, Any]:
        return {
            "kernel": kernel_of(weights, layer),
            "bias": weights.get(f"{layer.name}.bias"),
            # Only Hopper has kernels for convolutions, and a generator takes "ffi" everywhere.
            "implementation": "xla" if implementation == "xla" else None,
        }

    def activate_and_convolve(
        x: Array, activation: Activation, layer: Convolution, **epilogue: Any
    ) -> Array:
        alpha, beta = (
            weights[f"{activation.name}.act.alpha"],
            weights.get(f"{activation.name}.act.beta"),
        )
        snake = Snake(alpha, beta, log_scale=model.log_scale, anti_alias=True)
        return conv1d(
            x, input_activation=snake, lengths=lengths, dilation=layer.dilation, **operands(layer),
            **epilogue,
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

    x = conv1d(mel, lengths=lengths, **operands(model.first))
    for up, blocks in model.stages:
        # x already ends in zeros, and a block ignores what follows a clip. So only a stage with no
        # convolutions needs the lengths here.
        *others, last = sorted(blocks, key=bool)
        rate, ends = up.rate or 1, None if last else lengths
        x = conv_transpose1d(x, stride=rate, padding=up.padding, lengths=ends, **operands(up))
        if lengths is not None:
            lengths = jnp.where(lengths > 0, lengths * rate + up.extra_steps, 0)
        x = run_block(x, last, *(run_block(x, block) for block in others))
    x = activate_and_convolve(x, model.last_activation, model.last)
    x = x.reshape(*x.shape[:2], *model.sample_shape)
    if not model.is_bounded:
        return x
    # An overflow must not pass for a loud sample.
    return jnp.where(jnp.isinf(x), jnp.nan, jnp.tanh(x) if model.ends_in_tanh else x.clip(-1, 1))


# A stage's blocks are independent, so `accelerate` can run a layer of each in one launch.
_with_shared_launches = accelerate(_generate)
