"""A user's own function as a model."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxkern import accelerate
from jaxkern._core.arguments import as_array, as_count, check_implementation
from jaxkern._core.primitive import Implementation
from jaxkern.models.model import Model


def from_function(
    f: Callable[[Any, Array], Array],
    params: Any,
    frame: Any,
    *,
    sample_rate: int | None = None,
    codebook_size: int | None = None,
) -> Model:
    """A model that runs `accelerate(f)`, and that a `Vocoder` serves like any other.

    Args:
        f, params, frame: As for `streaming`.
        sample_rate: Of the result.
        codebook_size: For frames of integers. A `Vocoder` then refuses any outside
            `[0, codebook_size)`.

    >>> frame = jax.ShapeDtypeStruct((2,), jnp.float32)
    >>> model = from_function(lambda gain, x: gain * x.reshape(len(x), -1), np.float32(3), frame)
    >>> print(model(jnp.ones((1, 2, 2))))
    [[3. 3. 3. 3.]]
    """
    if not callable(f):
        raise TypeError(f"from_function takes a function, got {type(f).__name__}")
    if not (hasattr(frame, "shape") and hasattr(frame, "dtype")):
        raise TypeError(f"frame must be the jax.ShapeDtypeStruct of x[0, 0], got {frame!r}")
    frame = jax.ShapeDtypeStruct(frame.shape, jax.dtypes.canonicalize_dtype(frame.dtype))
    if codebook_size is not None and not jnp.issubdtype(frame.dtype, jnp.integer):
        raise TypeError(f"codebook_size is for frames of integers, got {frame.dtype}")
    rate = None if sample_rate is None else as_count("sample_rate", sample_rate)
    size = None if codebook_size is None else as_count("codebook_size", codebook_size)
    return Function(params, f, frame, rate, size)


@jax.tree_util.register_dataclass
@dataclass(eq=False, repr=False)
class Function(Model):
    params: Any
    f: Callable[[Any, Array], Array] = field(metadata={"static": True})
    _frame: jax.ShapeDtypeStruct = field(metadata={"static": True})
    _sample_rate: int | None = field(metadata={"static": True})
    _codebook_size: int | None = field(metadata={"static": True})

    @property
    def frame(self) -> jax.ShapeDtypeStruct:
        return self._frame

    @property
    def dtype(self) -> np.dtype:
        """The frames', or for codes that of its first weights."""
        dtypes = (
            getattr(each, "dtype", int) for each in jax.tree.leaves((self._frame, self.params))
        )
        floats = (dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.inexact))
        return jnp.result_type(next(floats, jnp.float32))

    @property
    def sample_rate(self) -> int | None:
        return self._sample_rate

    @property
    def codebook_size(self) -> int | None:
        return self._codebook_size

    def __call__(self, frames: ArrayLike, /, *, implementation: Implementation = None) -> Array:
        """With "xla" it runs `f` as it is."""
        check_implementation(implementation)
        f = self.f if implementation == "xla" else accelerate(self.f)
        return f(self.params, as_array("frames", frames).astype(self._frame.dtype))
