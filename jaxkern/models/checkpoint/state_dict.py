"""Finds one model's tensors in a weights file, whatever a training script saved around them."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from jaxkern.models.checkpoint import torch_file
from jaxkern.models.checkpoint.keys import short_name, without_prefix
from jaxkern.models.checkpoint.shards import INDEX_SUFFIX, read_index, shards_under

VERSION_KEY, VERSION = "jaxkern_format", "1"

_CONTAINERS = ("generator", "model", "state_dict", "model_state_dict")  # these win over other keys
_MAX_NESTING = 3
_MAX_KEY = 256  # characters of a container's key, which are repeated for each key inside it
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
def open_state_dict(path: Path, prefix: str, layer: str) -> Iterator[dict[str, Any]]:
    """Gives the entries under `prefix`, without it. `np.asarray` reads a `Tensor` until the exit.

    Args:
        layer: The name of one that the model must have, which tells it from others in the file.
    """
    opened = _open_shards(path, prefix) if path.name.endswith(INDEX_SUFFIX) else _open_file(path)
    with opened as contents:
        yield _find(contents, prefix, layer, path)


@contextmanager
def _open_file(path: Path) -> Iterator[Mapping[Any, Any]]:
    """The file's contents tell its format, since training scripts give it any suffix or none."""
    refuse_lfs_pointer(path)
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"  # its header follows a 64-bit length
    with (_open_safetensors if is_safetensors else torch_file.open_torch_file)(path) as contents:
        if not isinstance(contents, Mapping):
            raise ValueError(f"{path} holds no state dict; save the model's `state_dict()`")
        yield contents


@contextmanager
def _open_shards(path: Path, prefix: str) -> Iterator[Mapping[Any, Any]]:
    """It has every key, but opens only the files that `prefix` needs."""
    with ExitStack() as stack:
        names = shards_under(prefix, path)
        shards = {name: stack.enter_context(_open_file(path.with_name(name))) for name in names}
        yield {key: shards.get(name, {}).get(key) for key, name in read_index(path).items()}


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


def _find(contents: Mapping[Any, Any], prefix: str, layer: str, path: Path) -> dict[str, Any]:
    """In the usual container, or else in the only other that has the layer. A prefix may start
    with the keys that lead to a container."""

    def has_layer(state: Mapping[Any, Any]) -> bool:
        return any((without_prefix(key, prefix) or "").startswith(f"{layer}.") for key in state)

    if has_layer(usual := _innermost(contents)):
        return _under(prefix, usual, path)
    found, prefixes = [], set()
    for place, state in _containers(contents, "", set()):
        qualified = {f"{place}{key}": value for key, value in state.items() if type(key) is str}
        found += [each for each in (qualified, state) if has_layer(each)][:1]
        keys = list(map(short_name, state if state is usual else qualified))
        prefixes |= {key.partition(f"{layer}.")[0] for key in keys if f".{layer}." in f".{key}"}
    if len(found) == 1:
        return _under(prefix, found[0], path)

    problem = f"{path} has {f'{len(found)} generators' if found else 'no generator'}"
    problem += f" under prefix={prefix!r}" * bool(prefix)
    if prefixes:
        raise ValueError(
            f"{problem}; pass " + " or ".join(f"prefix={p!r}" for p in sorted(prefixes)[:4])
        )
    raise ValueError(
        f"{problem}, since no key names {layer}; pass another file, or save the generator's "
        f"`state_dict()`. Its keys start {list(map(short_name, islice(usual, 4)))}"
    )


def _innermost(contents: Mapping[Any, Any], depth: int = _MAX_NESTING) -> Mapping[Any, Any]:
    """Under "model" there may be settings instead, so a container counts only if it has tensors."""
    for key in _CONTAINERS if depth else ():
        if isinstance(contents.get(key), Mapping):
            inner = _innermost(contents[key], depth - 1)
            if any(isinstance(value, Tensor) for value in inner.values()):
                return inner
    return contents


def _containers(
    contents: Mapping[Any, Any], place: str, seen: set[int], depth: int = _MAX_NESTING
) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    """`contents` and each mapping inside it, once, with the keys that lead there."""
    seen.add(id(contents))
    yield place, contents
    for key, value in contents.items() if depth else ():
        if type(key) is str and isinstance(value, Mapping) and id(value) not in seen:
            yield from _containers(value, f"{place}{key[:_MAX_KEY]}.", seen, depth - 1)


def _under(prefix: str, state: Mapping[Any, Any], path: Path) -> dict[str, Any]:
    chosen = {}
    for key, value in state.items():
        if (short := without_prefix(key, prefix)) is not None:
            if short in chosen and isinstance(value, Tensor):
                raise ValueError(f"{path} has {short} twice, once as {key}; save only one model")
            chosen[short] = value
    return chosen
