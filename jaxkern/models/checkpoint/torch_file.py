"""Reads the tensors in a `torch.save` file without torch, and without running any of its code.

The file is a zip of one pickle and the raw bytes of each storage. Nothing that the pickle names is
imported: the parts of a tensor become harmless records of ours, and everything else is skipped.
"""

import io
import math
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxkern.models.checkpoint.torch_pickle import MAX_BYTES, check_pickle

_STORAGE_DTYPES = {
    "FloatStorage": np.float32,
    "DoubleStorage": np.float64,
    "HalfStorage": np.float16,
    "BFloat16Storage": jnp.bfloat16,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "BoolStorage": np.bool_,
}
_MAX_COMPRESSION = 8  # torch does not compress, and weights hardly can be
_MAX_RANK = 64


class _Archive:
    """Reads each storage once, however many tensors share it."""

    def __init__(self, file: BinaryIO) -> None:
        self.zip = zipfile.ZipFile(file)
        self.folder = self.zip.namelist()[0].partition("/")[0]
        self.read = cache(self.zip.read)
        members: list[Any] = self.zip.infolist()
        for member in members:
            member.CRC = member.CRC or None  # torch writes 0 if told to save time; None skips it


class _Absorbing(type):
    """Its classes take whatever a pickle does to a class, a function or an object."""

    def __call__(cls, *_: Any, **__: Any) -> Any:
        return cls

    __setstate__ = __setitem__ = extend = add = __call__


class _Ignored(metaclass=_Absorbing):
    """Stands for all that training saves beside the weights, and for what is built from that."""

    def __new__(cls, *_: Any, **__: Any) -> Any:
        return cls


class _Storage(NamedTuple):
    archive: _Archive
    member: str
    dtype: np.dtype
    size: int


class Tensor(NamedTuple):
    """A checked view of a storage. Its bytes are read by `np.asarray`, while the file is open."""

    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_negated: bool

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        archive, member, stored, _ = self.storage
        with _reporting(archive.zip.filename):
            data = archive.read(member)
            strides = [stride * stored.itemsize for stride in self.strides]
            view = np.ndarray(self.shape, stored, data, self.offset * stored.itemsize, strides)
            return np.array(-view if self.is_negated else view, dtype)


def _tensor(
    storage: Any, offset: Any, shape: Any, strides: Any, _: Any, __: Any, flags: Any = None
) -> Any:
    """The two unused arguments are for autograd. A real tensor is its own conjugate."""
    if storage is _Ignored:
        return storage
    if (
        not isinstance(storage, _Storage)
        or len(shape) > _MAX_RANK
        or not all(type(n) is int and 0 <= n < 2**63 for n in (offset, *shape, *strides))
    ):
        raise ValueError("a tensor's storage, offset, shape or strides are malformed")
    if not set(flags := flags or {}) <= {"neg", "conj"}:
        raise ValueError("a tensor has flags other than neg and conj")
    end = offset + 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    if all(shape) and end > storage.size:
        raise ValueError(
            f"a tensor of shape {shape} reaches element {end} of {storage.member}, which has "
            f"{storage.size}"
        )
    if math.prod(shape) > storage.size:
        raise ValueError(f"a tensor of shape {shape} is larger than {storage.member}")
    return Tensor(storage, offset, tuple(shape), tuple(strides), bool(flags.get("neg")))


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, archive: _Archive) -> None:
        super().__init__(io.BytesIO(data))
        self._archive = archive

    def find_class(self, module: str, name: str) -> Any:
        # New functions each time, since a pickle can set attributes on what it is given.
        match module, name:
            case "collections", "OrderedDict":
                return lambda: OrderedDict()
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda *arguments: _tensor(*arguments)
            case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return lambda tensor, *_: tensor
            case "torch", storage if storage in _STORAGE_DTYPES:
                return storage
        return _Ignored

    def persistent_load(self, identifier: Any) -> Any:
        _, kind, key, _, size = identifier
        if kind is _Ignored:
            return _Ignored
        if not isinstance(key, str):
            raise ValueError("a storage's name is not a string")
        member, dtype = f"{self._archive.folder}/data/{key}", np.dtype(_STORAGE_DTYPES[kind])
        if (
            type(size) is not int
            or self._archive.zip.getinfo(member).file_size != size * dtype.itemsize
        ):
            raise ValueError(f"{member} does not hold the elements that it should")
        return _Storage(self._archive, member, dtype, size)


@contextmanager
def _reporting(path: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise ValueError(f"{path} is not a readable torch checkpoint: {error}") from error


@contextmanager
def open_torch_file(path: Path) -> Iterator[Any]:
    """Gives what was saved, with a `Tensor` for each tensor."""
    with path.open("rb") as file:
        with _reporting(path):
            if not zipfile.is_zipfile(file):
                raise ValueError(
                    "it is truncated, or is neither safetensors nor in the zip format of torch 1.6 "
                    "and later. Fetch it again or, if it is older, load and save it in torch"
                )
            archive = _Archive(file)
            unpacked = sum(member.file_size for member in archive.zip.infolist())
            if unpacked > MAX_BYTES + _MAX_COMPRESSION * path.stat().st_size:
                raise ValueError(
                    f"it claims to unpack to {unpacked} bytes, over the limit of "
                    f"{_MAX_COMPRESSION} times its size"
                )
            contents = _unpickle(archive)
        yield contents


def _unpickle(archive: _Archive) -> Any:
    if f"{archive.folder}/byteorder" in archive.zip.namelist():
        with archive.zip.open(f"{archive.folder}/byteorder") as order:
            if order.read(16) != b"little":
                raise ValueError("it was saved on a big-endian machine")
    with archive.zip.open(f"{archive.folder}/data.pkl") as file:
        data = file.read(MAX_BYTES + 1)
    check_pickle(data)
    return _Unpickler(data, archive).load()
