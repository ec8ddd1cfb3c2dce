"""A served model's weights on the device, prepared once for all its programs.

A call's cost on the host grows with the number of its arrays. So the weights lie in a few flat
pages, and a kernel is handed a pointer into one.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jaxkern.transforms.hoisting import Hoisted

ALIGNMENT = 256  # in bytes, as XLA aligns a buffer
MAX_PAGE = 2**30  # elements, unless one array has more


class Place(NamedTuple):
    page: int
    start: int
    shape: tuple[int, ...]

    def read(self, pages: dict[int, Array]) -> Array:
        stop = self.start + math.prod(self.shape)
        return lax.slice(pages[self.page], [self.start], [stop]).reshape(self.shape)


class Weights:
    """The originals stay on the host, since a later program may want one in another layout."""

    def __init__(self, originals: Sequence[Any], device: Any) -> None:
        self._originals, self._device = originals, device
        self.types = [
            jax.ShapeDtypeStruct(each.shape, jax.typeof(each).dtype) for each in originals
        ]
        self.numbering: dict[Hashable, int] = {}
        self.pages: list[Array] = []
        self._places: dict[int, Place] = {}
        self._by_contents: dict[Hashable, Place] = {}

    def places(self, program: Hoisted) -> list[Place]:
        """Of the arrays that it takes. Those that no earlier program took are computed now."""
        if missing := [key for key in program.keys if key not in self._places]:
            prepare = jax.jit(partial(program.prepare, keys=missing))
            arrays = jax.device_get(prepare(jax.device_put(self._originals, self._device)))
            self._places.update(zip(missing, self._store(arrays), strict=True))
        return [self._places[key] for key in program.keys]

    def _store(self, arrays: Sequence[np.ndarray]) -> list[Place]:
        """Two programs may reach the same array in different ways. It is stored only once."""
        arrays = [np.asarray(array, order="C") for array in arrays]
        digests = [
            (a.dtype, hashlib.sha256(a.ravel().view(np.uint8).data).digest()) for a in arrays
        ]
        by_dtype: dict[Any, dict[Hashable, np.ndarray]] = defaultdict(dict)
        for digest, array in zip(digests, arrays, strict=True):
            if digest not in self._by_contents:
                by_dtype[array.dtype][digest] = array
        for new in by_dtype.values():
            while new:
                self._add_page(new)
        return [
            self._by_contents[digest]._replace(shape=array.shape)
            for digest, array in zip(digests, arrays, strict=True)
        ]

    def _add_page(self, arrays: dict[Hashable, np.ndarray]) -> None:
        """Takes as many of them as fit."""
        parts, places, size = [], {}, 0
        while arrays and size < MAX_PAGE:
            digest, array = arrays.popitem()
            places[digest] = Place(len(self.pages), size, array.shape)
            padding = -array.size % (ALIGNMENT // array.itemsize)
            parts += [array.ravel(), np.zeros(padding, array.dtype)]
            size += array.size + padding
        self.pages.append(jax.device_put(np.concatenate(parts), self._device))
        self._by_contents |= places
