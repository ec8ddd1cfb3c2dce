"""All that serving knows of a model."""

from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxkern._core.primitive import Implementation


class Model:
    """Turns frames into samples. It is a pytree whose leaves are `params`, so it trains under
    `grad`. Get one from `load`, `init` or `from_function`.

    Attributes:
        params: The weights. Those of a checkpoint have its names and layouts.
        frame: The `jax.ShapeDtypeStruct` of one frame.
        dtype: That of its arithmetic.
        sample_rate: Of its samples, in hertz.
        codebook_size: If a frame is codes, the values that each can take. Otherwise None.
    """

    params: Any

    # For a model that takes `lengths`, the frames on either side that reach one frame's samples.
    # Serving can then cut a clip into overlapping pieces, and otherwise streams it.
    @property
    def context(self) -> int | None:
        return None

    @property
    def frame(self) -> jax.ShapeDtypeStruct:
        raise NotImplementedError

    @property
    def dtype(self) -> np.dtype:
        raise NotImplementedError

    @property
    def sample_rate(self) -> int | None:
        return None

    @property
    def codebook_size(self) -> int | None:
        return None

    # If a frame may leave out its later codes, which are then -1: the fewest that it may have.
    @property
    def least_codebooks(self) -> int | None:
        return None

    def __call__(self, frames: ArrayLike, /, *, implementation: Implementation = None) -> Array:
        """`[B, T, *frame.shape]` to `[B, samples]`."""
        raise NotImplementedError

    def encode(self, wave: ArrayLike) -> Array:
        """`[B, samples]` in [-1, 1] to frames. It is an error if the model has no encoder."""
        raise ValueError(f"this {type(self).__name__} has no encoder, so it takes only frames")

    # For a clip of so many frames. Only a model with a `context` must know it.
    def wave_shape(self, frames: int) -> tuple[int, ...]:
        raise NotImplementedError
