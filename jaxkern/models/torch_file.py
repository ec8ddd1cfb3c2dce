"""Reads the tensors in a `torch.save` file without torch, and without running any of its code.

The file is a zip of one pickle and the raw bytes of each storage. The pickle may name only the few
things below, and each name stands for a harmless record of ours.
"""

import io
import math
import pickle
import pickletools
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

_STORAGE_DTYPES = {
    "FloatStorage": np.float32,
    "DoubleStorage": np.float64,
    "HalfStorage": np.float16,
    "BFloat16Storage": jnp.bfloat16,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "BoolStorage": np.bool_,
}
_MAX_PICKLE_BYTES = 64 << 20
_MAX_COMPRESSION = 8  # torch does not compress, and weights hardly can be


class _Storage(NamedTuple):
    archive: zipfile.ZipFile
    member: str
    dtype: np.dtype


class Tensor(NamedTuple):
    """A checked view of a storage. Its bytes are read by `np.asarray`, while the file is open."""

    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        archive, member, stored = self.storage
        with _reporting(archive.filename):
            data = archive.read(member)
            strides = [stride * stored.itemsize for stride in self.strides]
            view = np.ndarray(self.shape, stored, data, self.offset * stored.itemsize, strides)
            return np.array(view, dtype)


def _tensor(storage: Any, offset: Any, shape: Any, strides: Any, *_: Any) -> Tensor:
    if not isinstance(storage, _Storage) or not all(
        type(n) is int and n >= 0 for n in (offset, *shape, *strides)
    ):
        raise ValueError("a tensor's storage, offset, shape or strides are malformed")
    end = offset + 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    size = storage.archive.getinfo(storage.member).file_size // storage.dtype.itemsize
    if all(shape) and end > size:
        raise ValueError(
            f"a tensor of shape {shape} reaches element {end} of {storage.member}, which has {size}"
        )
    if math.prod(shape) > size:
        raise ValueError(f"a tensor of shape {shape} is larger than {storage.member}")
    return Tensor(storage, offset, tuple(shape), tuple(strides))


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, archive: zipfile.ZipFile, folder: str) -> None:
        super().__init__(io.BytesIO(data))
        self._archive, self._folder = archive, folder

    def find_class(self, module: str, name: str) -> Any:
        # New functions each time, since a pickle can set attributes on what it is given.
        match module, name:
            case "collections", "OrderedDict":
                return lambda *items: OrderedDict(*items)
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda *arguments: _tensor(*arguments)
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", storage if storage in _STORAGE_DTYPES:
                return storage
        raise ValueError(f"it names {module}.{name}, and only plain tensors are allowed")

    def persistent_load(self, identifier: Any) -> _Storage:
        _, kind, key, _, size = identifier
        member, dtype = f"{self._folder}/data/{key}", np.dtype(_STORAGE_DTYPES[kind])
        if (
            type(size) is not int
            or self._archive.getinfo(member).file_size != size * dtype.itemsize
        ):
            raise ValueError(f"{member} does not hold the {size} elements that it should")
        return _Storage(self._archive, member, dtype)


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
                    "it is truncated, or is not in the zip format of torch 1.6 and later"
                )
            archive = zipfile.ZipFile(file)
            unpacked = sum(member.file_size for member in archive.infolist())
            if unpacked > _MAX_PICKLE_BYTES + _MAX_COMPRESSION * path.stat().st_size:
                raise ValueError(f"it claims to unpack to {unpacked} bytes")
            contents = _unpickle(archive)
        yield contents


def _unpickle(archive: zipfile.ZipFile) -> Any:
    folder = archive.namelist()[0].partition("/")[0]
    if f"{folder}/byteorder" in archive.namelist():
        with archive.open(f"{folder}/byteorder") as order:
            if order.read(16) != b"little":
                raise ValueError("it was saved on a big-endian machine")
    if archive.getinfo(f"{folder}/data.pkl").file_size > _MAX_PICKLE_BYTES:
        raise ValueError("its index of tensors is implausibly large")
    data = archive.read(f"{folder}/data.pkl")
    # The unpickler would allocate whatever a damaged length or memo index asks for.
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name.endswith("PUT") and int(argument or 0) > len(data):
            raise ValueError("its index of tensors is damaged")
    return _Unpickler(data, archive, folder).load()
