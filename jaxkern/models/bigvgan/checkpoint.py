"""Checkpoint folders: the published ones, and those that `save` writes."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from jax import Array
from jax.typing import DTypeLike

from jaxkern.models.bigvgan.config import Activation, Architecture
from jaxkern.models.bigvgan.generator import Generator, parameter_dtype
from jaxkern.models.folder import reading, write
from jaxkern.models.torch_file import Tensor, open_torch_file
from jaxkern.ops.snake.resampling import kaiser_sinc_filter

_CONFIG, _PUBLISHED, _SAVED = "config.json", "bigvgan_generator.pt", "bigvgan_generator.safetensors"
_VERSION_KEY, _VERSION = "jaxkern_format", "1"
_FILTER = kaiser_sinc_filter().astype(np.float32).reshape(1, 1, -1)

# What follows a convolution's name in the keys of its magnitude and its direction.
_WEIGHT_NORMS = [
    ("weight_g", "weight_v"),
    ("parametrizations.weight.original0", "parametrizations.weight.original1"),
]


def load(folder: str | os.PathLike[str], *, dtype: DTypeLike = jnp.float32) -> Generator:
    """Reads `config.json` and the weights beside it, without torch and without running their code.

    Args:
        folder: Holds `bigvgan_generator.safetensors` from `save`, or else `bigvgan_generator.pt`.
        dtype: Of the weights and the activations. Alpha and beta stay at least float32.
    """
    folder = Path(folder)
    with reading(folder / _SAVED, folder / _CONFIG) as path:
        try:
            config = json.loads(_checked(path).read_bytes())
            model = Architecture(config)
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"{path}: {error}") from error

        if (path := folder / _SAVED).exists():
            params = _take_params(_read_safetensors(_checked(path)), model, path)
        else:
            with open_torch_file(path := _checked(folder / _PUBLISHED)) as state:
                is_wrapped = isinstance(state, Mapping) and "generator" in state
                params = _take_params(state["generator"] if is_wrapped else state, model, path)

    def convert(name: str, value: np.ndarray) -> Array:
        with np.errstate(over="ignore"):
            value = value.astype(parameter_dtype(name, dtype))
        return jnp.asarray(_finite(f"{path}: {name}, as {value.dtype},", value))

    return Generator(config, {name: convert(name, value) for name, value in params.items()})


def save(generator: Generator, folder: str | os.PathLike[str]) -> None:
    """Writes `config.json` and `bigvgan_generator.safetensors`, with a published state dict's keys.

    Whatever other saves run beside it, and even if it is killed, `load` gives one whole model.
    """
    model = Architecture(generator.config)
    model.check(generator.params)
    state = {
        name: _finite(f"generator.params[{name!r}]", np.asarray(jnp.asarray(value)))
        for name, value in generator.params.items()
    }
    for name in [name for name in state if name.endswith(".weight")]:
        weight = state.pop(name)
        state[f"{name}_g"] = norm = _finite(f"the norm of {name}", _norm(weight))
        # torch divides the direction by its norm, so it must not be zero.
        state[f"{name}_v"] = np.where(norm == 0, np.ones_like(weight), weight)
    state |= dict.fromkeys(_filter_keys(model), _FILTER)

    tensors = {name: np.ascontiguousarray(value) for name, value in state.items()}
    write(
        Path(folder, _SAVED),
        safetensors.numpy.save(tensors, {"format": "pt", _VERSION_KEY: _VERSION}),
        Path(folder, _CONFIG),
        (json.dumps(generator.config, indent=1) + "\n").encode(),
    )


def _finite(name: str, array: np.ndarray) -> np.ndarray:
    if not np.isfinite(array).all():
        raise ValueError(f"{name} is not finite: it holds an infinity or a NaN")
    return array


def _checked(path: Path) -> Path:
    with path.open("rb") as file:
        if file.read(32).startswith(b"version https://git-lfs"):
            raise ValueError(f"{path} is a Git LFS pointer, not the file; run `git lfs pull` there")
    return path


def _read_safetensors(path: Path) -> dict[str, np.ndarray]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            version = (file.metadata() or {}).get(_VERSION_KEY, _VERSION)
            if version != _VERSION:
                raise ValueError(f"{path} has format version {version}; upgrade jaxkern to read it")
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from error


def _take_params(state: Any, model: Architecture, path: Path) -> dict[str, np.ndarray]:
    """Every entry of `state` must be used: one left over would mean a different model."""
    if not isinstance(state, Mapping):
        raise ValueError(f"{path} holds a {type(state).__name__}, not a state dict")
    remaining = dict(state)

    def take(key: str, shape: tuple[int, ...]) -> np.ndarray:
        tensor = remaining.pop(key, None)
        if not isinstance(tensor, Tensor | np.ndarray):
            raise ValueError(f"{path} has no tensor {key}, which its config calls for")
        if tensor.shape != shape:
            raise ValueError(
                f"{path}: {key} has shape {tensor.shape}, but its config calls for {shape}"
            )
        array = _finite(f"{path}: {key}", np.asarray(tensor))
        return array if array.dtype == np.float64 else array.astype(np.float32)

    def take_parameter(name: str, shape: tuple[int, ...]) -> np.ndarray:
        for keys in ([name.removesuffix("weight") + end for end in ends] for ends in _WEIGHT_NORMS):
            if name.endswith(".weight") and any(key in remaining for key in keys):
                magnitude, direction = take(keys[0], (shape[0], 1, 1)), take(keys[1], shape)
                if not (norm := _finite(f"{path}: the norm of {keys[1]}", _norm(direction))).all():
                    raise ValueError(f"{path}: {keys[1]} has a row of zeros, so no direction")
                with np.errstate(over="ignore", invalid="ignore"):  # `load` checks the result
                    return direction * (magnitude / norm)
        return take(name, shape)

    params = {name: take_parameter(name, shape) for name, shape in model.shapes().items()}
    for key in _filter_keys(model):
        # The tolerance is that of storing the default in bfloat16.
        if key in remaining and not np.allclose(take(key, _FILTER.shape), _FILTER, rtol=2**-8):
            raise ValueError(f"{path}: {key} is not BigVGAN's filter")
    if remaining:
        extra = next(iter(remaining))
        name = extra if isinstance(extra, str) else f"a key of type {type(extra).__name__}"
        raise ValueError(f"{path} has {name}, which its config has no place for")
    return params


def _norm(weight: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):  # the callers check
        norm = np.sqrt(np.square(weight.astype(np.float64)).sum((1, 2), keepdims=True))
        return norm if weight.dtype == np.float64 else norm.astype(np.float32)


def _filter_keys(model: Architecture) -> list[str]:
    names = [layer.name for layer in model.layers() if isinstance(layer, Activation)]
    return [
        f"{name}.{end}"
        for name in names
        for end in ("upsample.filter", "downsample.lowpass.filter")
    ]
