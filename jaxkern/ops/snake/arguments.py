"""Checks the Snake's parameters."""

from jax import Array
from jax.typing import ArrayLike

from jaxkern._core.arguments import as_float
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
