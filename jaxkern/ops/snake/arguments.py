"""Checks the Snake's parameters and lengths."""

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxkern._core.arguments import as_float, as_integers
from jaxkern._core.dtypes import arithmetic_dtype


def as_parameter(name: str, value: ArrayLike, x: Array, channels: int) -> Array:
    """A scalar, or a value for each channel on that axis of x, in the dtype of its arithmetic."""
    value = as_float(name, value).astype(arithmetic_dtype(x.dtype))
    values = value.squeeze(tuple(axis for axis, size in enumerate(value.shape) if size == 1))
    if values.shape not in ((), (x.shape[channels],)):
        raise ValueError(
            f"{name} must have shape ({x.shape[channels]},), a value for each channel on axis "
            f"{channels} of x; got {value.shape}"
        )
    return values


def as_lengths(lengths: ArrayLike, x: Array) -> Array:
    """An int32 for each clip of x."""
    lengths = as_integers("lengths", lengths)
    if lengths.shape != x.shape[:-2]:
        raise ValueError(
            f"lengths must have shape {x.shape[:-2]} for x {x.shape}, got {lengths.shape}"
        )
    return lengths if lengths.dtype == np.int32 else lengths.clip(0, 2**31 - 1).astype(np.int32)
