"""Many weights as one array for each dtype. A call's cost on the host grows with its arrays."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np
from jax import Array, lax

ALIGNMENT = 256  # in bytes, as XLA aligns a buffer. A kernel is handed a pointer into the array.


@partial(jax.tree_util.register_dataclass, data_fields=["arrays"], meta_fields=["places"])
@dataclass(frozen=True)
class Bundle:
    """A pytree.

    Attributes:
        arrays: Flat, and by the name of their dtype.
        places: Each weight's name, dtype, start and shape.
    """

    arrays: dict[str, Array]
    places: tuple[tuple[str, str, int, tuple[int, ...]], ...]

    @classmethod
    def of(cls, weights: Mapping[str, Array], device: jax.Device) -> "Bundle":
        """Joins them on the host, which needs no compiling."""
        places, ends = [], dict.fromkeys((weight.dtype.name for weight in weights.values()), 0)
        for name, weight in weights.items():
            dtype = weight.dtype.name
            places.append((name, dtype, ends[dtype], weight.shape))
            ends[dtype] += weight.size + -weight.size % (ALIGNMENT // weight.dtype.itemsize)
        arrays = {dtype: np.zeros(end, dtype) for dtype, end in ends.items()}
        for name, dtype, start, shape in places:
            arrays[dtype][start : start + math.prod(shape)] = np.ravel(np.asarray(weights[name]))
        return cls(jax.device_put(arrays, device), tuple(places))

    def weights(self) -> dict[str, Array]:
        return {
            name: lax.slice(self.arrays[dtype], [start], [start + math.prod(shape)]).reshape(shape)
            for name, dtype, start, shape in self.places
        }
