"""The constant parameters of a transform, and their checks."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxkern._core.arguments import as_count, as_float, as_integer, as_number, is_concrete


@dataclass(frozen=True)
class Framing:
    """Frame t of a wave starts at its sample `t * hop - padding`.

    Attributes:
        samples, frames: Either may be symbolic.
        is_inverse: Whether it is `istft`'s. Its padding is zeros, and each frame has a window from
            `synthesis_windows`. Its spectra are conjugated, and its real bins are halved.
    """

    n_fft: int
    hop: int
    padding: int
    samples: Any
    frames: Any
    has_lengths: bool = False
    is_inverse: bool = False

    @classmethod
    def of_wave(
        cls, shape: tuple[Any, ...], n_fft: Any, hop: Any, padding: Any, *, has_lengths: bool
    ) -> "Framing":
        n_fft, hop, padding = _checked_sizes(n_fft, hop, padding)
        least = max(padding + 1, n_fft - 2 * padding)
        if not shape or (isinstance(shape[-1], int) and shape[-1] < least):
            why = f"reflect its padding of {padding}" if least == padding + 1 else "fill a frame"
            raise ValueError(
                f"the wave needs at least {least} samples on its last axis, to {why}; "
                f"got shape {shape}"
            )
        frames = jax.core.max_dim((shape[-1] + 2 * padding - n_fft) // hop + 1, 1)
        return cls(n_fft, hop, padding, shape[-1], frames, has_lengths)

    @classmethod
    def of_spectra(
        cls, shape: tuple[Any, ...], n_fft: Any, hop: Any, padding: Any, length: Any
    ) -> "Framing":
        n_fft, hop, padding = _checked_sizes(n_fft, hop, padding)
        if len(shape) < 2 or shape[-1] != n_fft // 2 + 1 or shape[-2] == 0:
            raise ValueError(
                f"z must have shape [..., frames, {n_fft // 2 + 1}] for n_fft={n_fft}, with at "
                f"least one frame; got {shape}"
            )
        if hop > n_fft:
            raise ValueError(f"frames of {n_fft} samples cannot be inverted at a hop of {hop}")
        if length is None:
            length = (shape[-2] - 1) * hop + n_fft - 2 * padding
            if isinstance(length, int) and length < 0:
                raise ValueError(f"{shape[-2]} frames are too few to trim a padding of {padding}")
        elif not jax.export.is_symbolic_dim(length):
            length = as_count("length", length)
        return cls(n_fft, hop, padding, jax.core.max_dim(length, 0), shape[-2], is_inverse=True)

    @property
    def bins(self) -> int:
        return self.n_fft // 2 + 1

    @property
    def span(self) -> Any:
        """From the start of the first frame to the end of the last."""
        return (self.frames - 1) * self.hop + self.n_fft


def _checked_sizes(n_fft: Any, hop: Any, padding: Any) -> tuple[int, int, int]:
    n_fft, hop = as_count("n_fft", n_fft), as_count("hop", hop)
    padding = n_fft // 2 if padding is None else as_integer("padding", padding)
    if padding < 0:
        raise ValueError(f"padding must not be negative, got {padding}")
    return n_fft, hop, padding


@dataclass(frozen=True)
class Magnitudes:
    """What follows the transform in a spectrogram.

    Attributes:
        bands: The bytes of `find_bands`, if the filters are constants.
    """

    power: int
    epsilon: float
    log_floor: float | None
    has_filters: bool
    bands: bytes | None = field(repr=False)

    @classmethod
    def checked(cls, power: Any, epsilon: Any, log_floor: Any, filters: Any) -> "Magnitudes":
        if as_number("power", power) not in (1, 2):
            raise ValueError(f"power must be 1 or 2, got {power}")
        if not 0 <= (epsilon := as_number("epsilon", epsilon)) < np.inf:
            raise ValueError(f"epsilon must be finite and not negative, got {epsilon}")
        if log_floor is not None:
            log_floor, least = as_number("log_floor", log_floor), np.finfo(np.float32).tiny
            if not least <= log_floor < np.inf:
                raise ValueError(f"log_floor must be finite and over {least:.2g}, got {log_floor}")
        is_known = np.ndim(filters) == 2 and np.size(filters) and is_concrete(filters)
        bands = find_bands(np.asarray(filters)).tobytes() if is_known else None
        return cls(int(power), epsilon, log_floor, filters is not None, bands)


def as_filters(filters: ArrayLike, framing: Framing) -> Array:
    bank = as_float("filters", filters)
    if bank.ndim != 2 or bank.shape[0] != framing.bins:
        raise ValueError(
            f"filters must have shape [{framing.bins}, outputs] for n_fft={framing.n_fft}, "
            f"got {bank.shape}"
        )
    return bank


def find_bands(filters: Any) -> Any:
    """Where the weights that are not zero begin and end: in each filter, and then in each bin.

    It runs in NumPy or in JAX, as `filters` does. No band is empty, so a NaN passes every filter.
    """
    xp = filters.__array_namespace__()

    def of_rows(is_used: Any) -> Any:
        end = is_used.shape[1] - is_used[:, ::-1].argmax(1)
        return xp.stack([is_used.argmax(1), xp.where(is_used.any(1), end, 1)], 1)

    return xp.concatenate([of_rows(filters.T != 0), of_rows(filters != 0)]).astype(jnp.int32)
