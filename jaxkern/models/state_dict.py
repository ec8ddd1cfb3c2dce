"""Finds one model's tensors in a weights file, whatever a training script saved around them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from jaxkern.models import torch_file

VERSION_KEY, VERSION = "jaxkern_format", "1"

_CONTAINERS = ("generator", "model", "state_dict")
_WRAPPERS = ("module", "_orig_mod")  # what DistributedDataParallel and torch.compile add to keys
_SAFETENSORS_DTYPES = ("F64", "F32", "F16", "BF16", "I64", "I32", "BOOL")


class _Safetensor(NamedTuple):
    file: Any
    name: str
    shape: tuple[int, ...]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.file.get_tensor(self.name), dtype)


Tensor = torch_file.Tensor | _Safetensor


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(32).startswith(b"version https://git-lfs"):
            raise ValueError(f"{path} is a Git LFS pointer, not the file; run `git lfs pull` there")


@contextmanager
def open_state_dict(path: Path, prefix: str) -> Iterator[dict[str, Any]]:
    """Gives the entries under `prefix`, without it. `np.asarray` reads a `Tensor` until the exit.

    The file's contents tell its format, since training scripts give it any suffix or none.
    """
    refuse_lfs_pointer(path)
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"  # its header follows a 64-bit length
    with (_open_safetensors if is_safetensors else torch_file.open_torch_file)(path) as contents:
        if not isinstance(contents, Mapping):
            raise ValueError(f"{path} holds no state dict; save the model's `state_dict()`")
        yield _under(prefix, _innermost(contents), path)


@contextmanager
def _open_safetensors(path: Path) -> Iterator[dict[str, Any]]:
    def entry(name: str) -> Any:
        view = file.get_slice(name)
        is_readable = view.get_dtype() in _SAFETENSORS_DTYPES
        return _Safetensor(file, name, tuple(view.get_shape())) if is_readable else None

    try:
        with safetensors.safe_open(path, "numpy") as file:
            version = (file.metadata() or {}).get(VERSION_KEY, VERSION)
            if version != VERSION:
                raise ValueError(f"{path} has format version {version}; upgrade jaxkern to read it")
            yield {name: entry(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from error


def _innermost(contents: Mapping[Any, Any], depth: int = len(_CONTAINERS)) -> Mapping[Any, Any]:
    """Under "model" there may be settings instead, so a container counts only if it has tensors."""
    for key in _CONTAINERS if depth else ():
        if isinstance(contents.get(key), Mapping):
            inner = _innermost(contents[key], depth - 1)
            if any(isinstance(value, Tensor) for value in inner.values()):
                return inner
    return contents


def _under(prefix: str, state: Mapping[Any, Any], path: Path) -> dict[str, Any]:
    def parts(key: str) -> list[str]:
        return [part for part in key.split(".") if part and part not in _WRAPPERS]

    wanted, chosen = parts(prefix), {}
    for key, value in state.items():
        name = parts(key if isinstance(key, str) else f"a key of type {type(key).__name__}")
        if name[: len(wanted)] == wanted:
            if (short := ".".join(name[len(wanted) :])) in chosen and isinstance(value, Tensor):
                raise ValueError(f"{path} has {short} twice, once as {key}; save only one model")
            chosen[short] = value
    return chosen
