"""A frame's window, and the windows that undo it. Each function keeps a NumPy window in NumPy."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxkern.ops.spectral.spec import Framing

LEAST_ENVELOPE = 1e-11  # of its largest value. torch has the same limit.


def as_window(window: Any, n_fft: int) -> Any:
    """`[n_fft]`."""
    if window is None:
        return np.hanning(n_fft + 1)[:-1] if n_fft > 1 else np.ones(1)
    if np.ndim(window) != 1 or not 0 < len(window) <= n_fft:
        raise ValueError(f"window must be 1 to {n_fft} values, got shape {np.shape(window)}")
    if jnp.iscomplexobj(window):
        raise TypeError(f"window must be real, got dtype {window.dtype}")
    margin = n_fft - len(window)
    return window.__array_namespace__().pad(window, (margin // 2, margin - margin // 2))


def synthesis_windows(window: Any, framing: Framing, dtype: DTypeLike) -> Array:
    """`[rows, n_fft]`: what a frame's transposed transform is multiplied by, so that the frames add
    up to the wave. The frames near the ends have rows of their own, as in `for_each_frame`."""
    xp, short = window.__array_namespace__(), _shortened(framing)
    if not isinstance(short.frames, int):
        xp, window = jnp, jnp.asarray(window, dtype)
    window = window.astype(np.float64 if xp is np else dtype)
    envelope, is_lost = _envelope(window, short)
    envelope = xp.where(envelope > 0, envelope, 1)  # where the padding is, it may be 0
    pieces = [envelope[n : n + short.frames] for n in range(-(-short.n_fft // short.hop))]
    divisor = xp.concatenate(pieces, 1)[:, : short.n_fft]
    windows = 2 / short.n_fft * window[None] / divisor
    return jnp.asarray(xp.where(is_lost.any(), np.nan, 1).astype(window.dtype) * windows, dtype)


def for_each_frame(windows: Array, frames: Any) -> Array:
    """Its row of `synthesis_windows`. A gather's gradient would not repeat its bits on a GPU."""
    frame, rows = jnp.arange(frames), windows.shape[0]
    row = jnp.where(frame < rows // 2, frame, jnp.maximum(frame - (frames - rows), rows // 2))
    return jnp.matmul(jax.nn.one_hot(row, rows, dtype=windows.dtype), windows, precision="highest")


def check_invertible(window: Any, framing: Framing) -> None:
    """`window` is concrete, or None."""
    short = _shortened(framing)
    if not (isinstance(short.frames, int) and isinstance(short.samples, int)):
        return
    window = as_window(None if window is None else np.asarray(window), framing.n_fft)
    if _envelope(window.astype(np.float64), short)[1].any():
        raise ValueError(
            f"this window cannot be inverted at hop={framing.hop} and padding={framing.padding}, "
            "because some samples get no weight from any frame; use a shorter hop, or more padding "
            "if those are at the ends"
        )


def _shortened(framing: Framing) -> Framing:
    """Without the frames in the middle, where the envelope only repeats."""
    frames = jax.core.min_dim(framing.frames, 2 * -(-framing.n_fft // framing.hop) + 1)
    short = replace(framing, frames=frames, padding=min(framing.padding, framing.n_fft))
    trimmed = jax.core.min_dim(framing.span - framing.padding - framing.samples, framing.n_fft)
    return replace(short, samples=short.span - short.padding - trimmed)


def sum_of_squares(window: Any, hop: int, frames: Any, begin: Any, end: Any) -> Any:
    """Over all that so many frames span, in rows of one hop: the sum of the squared windows of
    those from `begin` to `end`."""
    xp = window.__array_namespace__()
    pieces = xp.pad(window**2, (0, -len(window) % hop)).reshape(-1, hop)
    frame = xp.arange(frames + len(pieces) - 1)[:, None] - xp.arange(len(pieces))[None]
    with jax.default_matmul_precision("highest"):
        return ((frame >= begin) & (frame < end)).astype(pieces.dtype) @ pieces


def _envelope(window: Any, framing: Framing) -> tuple[Any, Any]:
    """`sum_of_squares` of all the frames, and which of the returned samples it leaves out."""
    xp = window.__array_namespace__()
    sums = sum_of_squares(window, framing.hop, framing.frames, 0, framing.frames)
    envelope = sums.reshape(-1)[: framing.span]
    sample = xp.arange(framing.span) - framing.padding
    is_returned = (sample >= 0) & (sample < framing.samples)
    return sums, is_returned & ~(envelope > LEAST_ENVELOPE * envelope.max())
