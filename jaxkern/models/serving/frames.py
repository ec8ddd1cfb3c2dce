"""Checks users' frames on the host, and packs them for the device."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkern.models.model import Model


class Frames:
    """Those of one model. A request has a row for each clip: a few counts, and then its frames.

    Attributes:
        dtype: Of the frames on the host, and of a request.
        noun: What error messages call them.
    """

    def __init__(self, model: Model, noun: str | None = None) -> None:
        self.type, self._least = model.frame, model.least_codebooks
        self._model_dtype, self._size = model.dtype, model.codebook_size
        self._is_float = jnp.issubdtype(self.type.dtype, jnp.inexact)
        self.dtype = jnp.promote_types(
            self.type.dtype, jnp.float32 if self._is_float else jnp.int32
        )
        self.noun = noun or ("mel" if self._is_float else "codes")
        self.width = math.prod(self.type.shape)
        self.empty = np.zeros((0, *self.type.shape), self.dtype)
        if self._is_float:
            self._limits: Any = -(most := float(jnp.finfo(self._model_dtype).max)), most
        elif self._size or self.type.dtype == bool:
            self._limits = 0, (self._size or 2) - 1
        else:
            self._limits = jnp.iinfo(self.type.dtype).min, jnp.iinfo(self.type.dtype).max

    def checked(self, clips: Sequence[Any], name: Callable[[int], str]) -> list[np.ndarray]:
        """As NumPy arrays that a request can take. An error has the bad clip's `index`, and names
        it by that."""
        arrays: list[np.ndarray] = []
        try:
            arrays.extend(self._shaped(clip, name, index) for index, clip in enumerate(clips))
        except (TypeError, ValueError) as error:
            error.index = len(arrays)  # type: ignore[union-attr]
            raise
        # One pass over hundreds of small chunks takes far less than one for each.
        is_many = len(arrays) > 1 and sum(map(len, arrays)) < 100 * len(arrays)
        if not (is_many and self._is_in_range(np.concatenate(arrays, None, dtype=self._common))):
            for index, array in enumerate(arrays):
                if not self._is_in_range(array):
                    raise self._out_of_range(array, name(index), index)
        return list(map(self._filled, arrays)) if self._least else arrays

    def request_type(self, rows: int, counts: int, frames: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((rows, counts + frames * self.width), self.dtype)

    def request(
        self, rows: int, frames: int, counts: np.ndarray, clips: Sequence[np.ndarray]
    ) -> np.ndarray:
        """`counts` has a row for each clip. The rows after those are zeros."""
        first = counts.shape[1]
        request = np.zeros((rows, first + frames * self.width), self.dtype)
        request[: len(clips), :first] = counts
        body = request[:, first:].reshape(rows, frames, *self.type.shape)
        for row, clip in enumerate(clips):
            body[row, : len(clip)] = clip
        return request

    def unpack(self, request: Array, counts: int) -> tuple[Sequence[Array], Array]:
        """On the device: the counts, and the frames."""
        frames = request[:, counts:].reshape(len(request), -1, *self.type.shape)
        return list(request[:, :counts].real.astype(jnp.int32).T), frames.astype(self.type.dtype)

    @property
    def _common(self) -> Any:
        """No value that is out of range comes into it by a conversion to this."""
        return np.complex128 if self.dtype.kind == "c" else np.float64

    def _shaped(self, clip: Any, name: Callable[[int], str], index: int) -> np.ndarray:
        try:
            array = clip if type(clip) is np.ndarray else _as_numpy(clip)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise TypeError(f"{name(index)} cannot be read as an array: {error}") from error
        kind = array.dtype.kind
        if kind not in "iu" and not self._takes(array):
            numbers = "real numbers" if self._is_float else "integers"
            raise TypeError(f"{name(index)} must be an array of {numbers}, got dtype {array.dtype}")
        shape = self.type.shape
        if array.shape[1:] == shape and array.ndim:
            return array
        if self._least and array.ndim == 2 and self._least <= array.shape[1] < shape[0]:
            return array
        sizes = [f"{self._least} to {shape[0]}"] if self._least else map(str, shape)
        is_swapped = array.ndim == 2 and len(shape) == 1
        is_swapped = is_swapped and (self._least or shape[0]) <= len(array) <= shape[0]
        hint = "; pass a batch as a list" * (array.ndim == len(shape) + 2)
        raise ValueError(
            f"{name(index)} must be [{', '.join(['frames', *sizes])}], got shape {array.shape}"
            + ("; transpose it" if is_swapped else hint)
        )

    def _takes(self, array: np.ndarray) -> bool:
        is_real = jnp.issubdtype(array.dtype, jnp.floating)
        is_own_kind = array.dtype.kind == self.type.dtype.kind != "V"
        return is_own_kind or (is_real and (self._is_float or array.size == 0))

    def _is_in_range(self, array: np.ndarray) -> bool:
        values = abs(array) if array.dtype.kind == "c" else array
        values = values.astype(np.float32) if values.dtype.kind == "V" else values
        least, most = self._limits
        return least <= values.min(initial=0).item() and values.max(initial=0).item() <= most

    def _out_of_range(self, array: np.ndarray, name: str, index: int) -> ValueError:
        least, most = self._limits
        values = array.astype(self._common).reshape(len(array), -1)
        values = abs(values) if values.dtype.kind == "c" else values
        frame, column = np.argwhere(~((least <= values) & (values <= most)))[0]
        if self._is_float:
            problem = f"is not finite in {self._model_dtype}"
        else:
            code = array[frame].flat[column]
            problem = f"has the code {code}, but codes are from {least} to {most}"
        error = ValueError(f"frame {frame} of {name} {problem}")
        error.index = index  # type: ignore[attr-defined]
        return error

    def _filled(self, codes: np.ndarray) -> np.ndarray:
        if codes.shape[1] == self.width:
            return codes
        filled = np.full((len(codes), self.width), -1, self.dtype)
        filled[:, : codes.shape[1]] = codes
        return filled


def _as_numpy(array: Any) -> np.ndarray:
    if isinstance(array, np.ndarray | Array) or not hasattr(array, "__dlpack__"):
        return np.asarray(array)
    if "bfloat16" in str(getattr(array, "dtype", "")):  # which NumPy cannot import
        return np.asarray(jax.dlpack.from_dlpack(array))
    return np.from_dlpack(array, device="cpu")


def why_not_finite(name: str, dtype: Any) -> str:
    if dtype == jnp.float16:
        fix = "Load it as bfloat16 or float32, whose range is far wider"
    else:
        fix = "Check its weights, and that any mel frames are natural logarithms"
    return f"the samples of {name} are not finite: the model overflows {dtype}. {fix}"
