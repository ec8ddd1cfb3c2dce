"""Checks users' frames on the host, and packs them for the device."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkern.models.model import Model


class Clips(NamedTuple):
    """The frames of several, end to end."""

    frames: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, arrays: Sequence[np.ndarray]) -> "Clips":
        return cls(np.concatenate(arrays), np.array(list(map(len, arrays))))

    @property
    def starts(self) -> np.ndarray:
        return self.lengths.cumsum() - self.lengths

    def split(self) -> list[np.ndarray]:
        return np.split(self.frames, self.starts[1:])[: len(self.lengths)]


class Frames:
    """Those of one model. A request has a row for each clip: a few counts, and then its frames.

    Attributes:
        dtype: Of the frames on the host, and of a request.
        model_dtype: Of the model's arithmetic.
        noun: What error messages call them.
    """

    def __init__(self, model: Model, noun: str | None = None) -> None:
        self.type, self._least = model.frame, model.least_codebooks
        self.model_dtype, self._size = model.dtype, model.codebook_size
        self._is_float = jnp.issubdtype(self.type.dtype, jnp.inexact)
        self.dtype = jnp.promote_types(
            self.type.dtype, jnp.float32 if self._is_float else jnp.int32
        )
        self.noun = noun or ("mel" if self._is_float else "codes")
        self.width = math.prod(self.type.shape)
        self.empty = np.zeros((0, *self.type.shape), self.dtype)
        self.none = Clips.of([self.empty])  # one clip of no frames
        if self._is_float:
            self._limits: Any = -(most := float(jnp.finfo(self.model_dtype).max)), most
        elif self._size or self.type.dtype == bool:
            self._limits = 0, (self._size or 2) - 1
        else:
            self._limits = jnp.iinfo(self.type.dtype).min, jnp.iinfo(self.type.dtype).max

    def checked(self, clips: Sequence[Any], name: Callable[[int], str]) -> Clips:
        """An error has the bad clip's `index`, and names it by that.

        Hundreds of small chunks must take far less than a step does. So each kind of array is
        checked once, and all their values in one pass.
        """
        arrays = [
            clip if type(clip) is np.ndarray else self._read(clip, name, index)
            for index, clip in enumerate(clips)
        ]
        kinds = [(array.dtype, array.ndim, array.shape[1:]) for array in arrays]
        for index in map(kinds.index, dict.fromkeys(kinds)):
            self._check_kind(arrays[index], name(index), index)
        lengths = np.fromiter(map(len, arrays), np.int64, len(arrays))
        is_uniform = len(set(kinds)) == 1 and arrays[0].shape[1:] == self.type.shape
        joined = np.concatenate(arrays) if is_uniform and len(arrays) > 1 else None
        if joined is None or not self._is_in_range(joined):
            for index, array in enumerate(arrays):
                if not self._is_in_range(array):
                    raise self._out_of_range(array, name(index), index)
            joined = np.concatenate([self.empty, *map(self._filled, arrays)])
        return Clips(joined.astype(self.dtype, copy=False), lengths)

    def request_type(self, rows: int, counts: int, frames: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((rows, counts + frames * self.width), self.dtype)

    def request(
        self, shape: tuple[int, int], counts: Sequence[Any], frames: np.ndarray, starts: np.ndarray
    ) -> np.ndarray:
        """Of so many rows and frames. Each row that is no padding has an entry in `starts`, and in
        each of the `counts`. What follows its own frames is any others."""
        (rows, length), first = shape, len(counts)
        request = np.zeros((rows, first + length * self.width), self.dtype)
        for column, values in enumerate(counts):
            request[: len(starts), column] = values
        if len(frames) and len(starts):
            taken = frames.take(starts[:, None] + np.arange(length), 0, mode="clip")
            request[: len(starts), first:] = taken.reshape(len(starts), -1)
        return request

    def unpack(self, request: Array, counts: int) -> tuple[Sequence[Array], Array]:
        """On the device: the counts, and the frames."""
        frames = request[:, counts:].reshape(len(request), -1, *self.type.shape)
        return list(request[:, :counts].real.astype(jnp.int32).T), frames.astype(self.type.dtype)

    def _read(self, clip: Any, name: Callable[[int], str], index: int) -> np.ndarray:
        try:
            array = _as_numpy(clip)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            problem = TypeError(f"{name(index)} cannot be read as an array: {error}")
            raise _at(index, problem) from error
        return self.empty if array.shape == (0,) else array  # an empty list has no type

    def _check_kind(self, array: np.ndarray, name: str, index: int) -> None:
        if array.dtype.kind not in "iu" and not self._takes(array):
            numbers = "real numbers" if self._is_float else "integers"
            raise _at(
                index, TypeError(f"{name} must be an array of {numbers}, got dtype {array.dtype}")
            )
        shape = self.type.shape
        widths = range(self._least or shape[0], shape[0] + 1) if len(shape) == 1 else ()
        if (array.ndim and array.shape[1:] == shape) or (
            array.ndim == 2 and array.shape[1] in widths
        ):
            return
        sizes = [f"{self._least} to {shape[0]}"] if self._least else map(str, shape)
        hint = "; pass a batch as a list" * (array.ndim == len(shape) + 2)
        hint = "; transpose it" if array.ndim == 2 and len(array) in widths else hint
        wanted = ", ".join(["frames" if shape else "samples", *sizes])
        raise _at(index, ValueError(f"{name} must be [{wanted}], got shape {array.shape}{hint}"))

    def _takes(self, array: np.ndarray) -> bool:
        is_real = jnp.issubdtype(array.dtype, jnp.floating)
        is_own_kind = array.dtype.kind == self.type.dtype.kind != "V"
        return is_own_kind or (is_real and self._is_float)

    def _is_in_range(self, array: np.ndarray) -> bool:
        values, (least, most) = _comparable(array), self._limits
        return least <= values.min(initial=0).item() and values.max(initial=0).item() <= most

    def _out_of_range(self, array: np.ndarray, name: str, index: int) -> ValueError:
        least, most = self._limits
        values = _comparable(array).astype(np.float64).reshape(len(array), -1)
        frame, column = np.argwhere(~((least <= values) & (values <= most)))[0]
        if self._is_float:
            problem = f"is not finite in {self.model_dtype}"
        else:
            code = array[frame].flat[column]
            problem = f"has the code {code}, but codes are from {least} to {most}"
        return _at(index, ValueError(f"frame {frame} of {name} {problem}"))

    def _filled(self, array: np.ndarray) -> np.ndarray:
        """With -1 for the codes that it leaves out."""
        array = array.astype(self.dtype, copy=False)
        if array.shape[1:] == self.type.shape:
            return array
        return np.pad(array, [(0, 0), (0, self.width - array.shape[1])], constant_values=-1)


def _as_numpy(array: Any) -> np.ndarray:
    if isinstance(array, np.ndarray | Array) or not hasattr(array, "__dlpack__"):
        return np.asarray(array)
    if "bfloat16" in str(getattr(array, "dtype", "")):  # which NumPy cannot import
        return np.asarray(jax.dlpack.from_dlpack(array))
    return np.from_dlpack(array, device="cpu")


def _comparable(array: np.ndarray) -> np.ndarray:
    kind = array.dtype.kind
    return abs(array) if kind == "c" else array.astype(np.float32) if kind == "V" else array


def _at(index: int, error: Any) -> Any:
    error.index = index
    return error


def why_not_finite(name: str, dtype: Any) -> str:
    if dtype == jnp.float16:
        fix = "Load it as bfloat16 or float32, whose range is far wider"
    else:
        fix = "Check its weights, and that any mel frames are natural logarithms"
    return f"the samples of {name} are not finite: the model overflows {dtype}. {fix}"
