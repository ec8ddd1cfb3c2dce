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
    up to the wave. The frames near the ends have rows of their own, as in `window_rows`."""
    xp, short = window.__array_namespace__(), _shortened(framing)
    if not isinstance(short.frames, int):
        xp, window = jnp, jnp.asarray(window, dtype)
    window = window.astype(np.float64 if xp is np else dtype)
    envelope, is_lost = _envelope(window, short)
    positions = xp.arange(short.frames)[:, None] * short.hop + xp.arange(short.n_fft)[None]
    divisor = xp.where(envelope > 0, envelope, 1)[positions]  # where the padding is, it may be 0
    windows = 2 / short.n_fft * window[None] / divisor
    return jnp.asarray(xp.where(is_lost.any(), np.nan, 1).astype(window.dtype) * windows, dtype)


def window_rows(rows: Any, frames: Any) -> Array:
    """For each frame, its row of `synthesis_windows`."""
    frame, middle = jnp.arange(frames), rows // 2
    return jnp.where(frame < middle, frame, jnp.maximum(frame - (frames - rows), middle))


def check_invertible(window: Any, framing: Framing) -> None:
    """`window` is concrete, or None."""
    if not (isinstance(framing.frames, int) and isinstance(framing.samples, int)):
        return
    window = as_window(None if window is None else np.asarray(window), framing.n_fft)
    if _envelope(window.astype(np.float64), _shortened(framing))[1].any():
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


def _envelope(window: Any, framing: Framing) -> tuple[Any, Any]:
    """The sum of the frames' squared windows, and where it leaves out a sample that is returned."""
    xp, hop = window.__array_namespace__(), framing.hop
    pieces = xp.pad(window**2, (0, -framing.n_fft % hop)).reshape(-1, hop)
    frame = xp.arange(framing.frames + len(pieces) - 1)[:, None] - xp.arange(len(pieces))[None]
    with jax.default_matmul_precision("highest"):
        sums = ((frame >= 0) & (frame < framing.frames)).astype(pieces.dtype) @ pieces
    envelope = sums.reshape(-1)[: framing.span]
    sample = xp.arange(framing.span) - framing.padding
    is_returned = (sample >= 0) & (sample < framing.samples)
    return envelope, is_returned & ~(envelope > LEAST_ENVELOPE * envelope.max())
