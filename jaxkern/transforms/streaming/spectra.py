"""The rules for `stft`, `spectrogram` and `istft`."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxkern.ops.conv.window import Window
from jaxkern.ops.spectral.primitives import stft_transpose_p
from jaxkern.ops.spectral.spec import Framing
from jaxkern.ops.spectral.windows import sum_of_squares
from jaxkern.transforms.graph import Node, bind
from jaxkern.transforms.streaming.extending import extended
from jaxkern.transforms.streaming.pointwise import rowwise
from jaxkern.transforms.streaming.run import Chunk
from jaxkern.transforms.streaming.signal import Signal, along, windowed
from jaxkern.transforms.streaming.timeline import Unstreamable


def analysis(node: Node, x: Any, *weights: Any) -> list[Signal]:
    framing: Framing = node.params["framing"]
    if any(isinstance(each, Signal) for each in weights) or x.axis != x.aval.ndim - 1:
        return rowwise(node, x, *weights)
    if framing.has_lengths:
        raise Unstreamable("it has lengths of its own. Give those to `step`")
    if framing.is_inverse:
        raise Unstreamable("it is the transpose of istft")
    if padding := framing.padding:
        x = extended(x, padding, "reflect", "reflect", x.timing.size + 2 * padding)

    def run(chunk: Chunk, wave: Array, _: Window) -> Array:
        own = replace(framing, padding=0, samples=wave.shape[-1], frames=chunk.steps)
        return bind(node.eqn, [wave, *weights], node.params | {"framing": own})[0]

    return [windowed(x, Window(framing.n_fft, framing.hop), node.output.aval, run)]


def synthesis(node: Node, z: Signal, windows: Array) -> list[Signal]:
    """It adds up the windowed frames, and divides by the squared windows of those that exist."""
    framing: Framing = node.params["framing"]
    n_fft, hop = framing.n_fft, framing.hop

    def run(chunk: Chunk, frames: Array, w: Window) -> Array:
        count, first = frames.shape[-2], w.reach - w.before
        own = replace(framing, padding=first, samples=chunk.steps, frames=count)
        (y,) = stft_transpose_p(
            frames, windows * (2 / n_fft), framing=own,
            implementation=node.params["implementation"],
        )  # fmt: skip
        envelope = sum_of_squares(windows[0], hop, count, *chunk.bounds()).ravel()
        envelope = envelope[first : first + chunk.steps]
        return y / along(jnp.where(envelope > 0, envelope, 1), y.ndim - 1, y.ndim)

    window_of_frames = Window(n_fft, upsampling=hop, before=n_fft - 1 - framing.padding)
    return [windowed(z, window_of_frames, node.output.aval, run, needs_zeros=True)]
