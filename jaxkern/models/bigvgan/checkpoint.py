"""Checkpoints: the published ones, those that training writes, and those that `save` writes."""

import json
import os
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import yaml
from jax import Array
from jax.typing import DTypeLike

from jaxkern import kaiser_sinc_filter
from jaxkern.models.bigvgan.config import Activation, Architecture, Config, as_json
from jaxkern.models.bigvgan.generator import Generator, parameter_dtype
from jaxkern.models.bigvgan.locate import CONFIG, SAVED, local_path, weights_in
from jaxkern.models.folder import reading, write
from jaxkern.models.state_dict import (
    VERSION,
    VERSION_KEY,
    Tensor,
    open_state_dict,
    refuse_lfs_pointer,
)

_FILTER = kaiser_sinc_filter().astype(np.float32).reshape(1, 1, -1)

# What follows a convolution's name in the keys of its magnitude and its direction.
_WEIGHT_NORMS = [
    ("weight_g", "weight_v"),
    ("parametrizations.weight.original0", "parametrizations.weight.original1"),
]


def load(
    folder: str | os.PathLike[str],
    *,
    dtype: DTypeLike = jnp.float32,
    config: Config | None = None,
    prefix: str | None = None,
    revision: str | None = None,
) -> Generator:
    """Reads the weights and the `config.json` beside them, without torch or running their code.

    Args:
        folder: A folder, a weights file, an index of shards, or a Hugging Face Hub id. Of a
            folder's files it takes the one from `save`, or the latest like `g_00050000`, or
            `bigvgan_generator.pt`, or the only other one with weights.
        dtype: Of the weights and the activations. Alpha and beta stay at least float32.
        config: A mapping to use in place of `config.json`, such as a dict or an OmegaConf object.
        prefix: What precedes the generator's keys in a larger model's weights.
        revision: The branch, tag or commit of a Hub id.
    """
    for name, value in {"prefix": prefix, "revision": revision}.items():
        if not isinstance(value, str | None):
            raise TypeError(f"{name} must be a string, got {value!r}")
    path = local_path(folder, revision, prefix or "")
    parent = path if path.is_dir() else path.parent
    with reading(parent / SAVED, parent / CONFIG) as config_path:
        path = weights_in(path) if path.is_dir() else path
        config = read_config(config_path) if config is None else as_json(config)
        model = Architecture(config)
        with open_state_dict(path, prefix or "", model.first.name) as state:
            params = _take_params(state, model, path)

    def convert(name: str, value: np.ndarray) -> Array:
        with np.errstate(over="ignore"):
            value = value.astype(parameter_dtype(name, dtype))
        return jnp.asarray(_finite(f"{path}: {name}, as {value.dtype},", value))

    return Generator(config, {name: convert(name, v) for name, v in params.items()})


def read_config(path: Path) -> dict[str, Any]:
    """JSON, or YAML if it is named so."""
    if not path.exists():
        raise FileNotFoundError(
            f"there is no {path}; put the generator's config there, or pass it as `config`"
        )
    refuse_lfs_pointer(path)
    try:
        parse: Any = yaml.safe_load if path.suffix.lower() in (".yaml", ".yml") else json.loads
        config = as_json(parse(path.read_bytes()))
        Architecture(config)
    except (TypeError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise ValueError(f"{path}: {error}. Correct it, or pass another as `config`") from error
    return config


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
        Path(folder, SAVED),
        safetensors.numpy.save(tensors, {"format": "pt", VERSION_KEY: VERSION}),
        Path(folder, CONFIG),
        (json.dumps(as_json(generator.config), indent=1) + "\n").encode(),
    )


def _finite(name: str, array: np.ndarray) -> np.ndarray:
    if not np.isfinite(array).all():
        raise ValueError(f"{name} is not finite: it holds an infinity or a NaN")
    return array


def _take_params(state: dict[str, Any], model: Architecture, path: Path) -> dict[str, np.ndarray]:
    """Every entry of `state` must be used: one left over would mean a different model."""
    remaining = dict(state)

    def take(key: str, shape: tuple[int, ...]) -> np.ndarray:
        if key not in remaining:
            raise ValueError(f"{path} has no tensor {key}, which its config calls for")
        if not isinstance(tensor := remaining.pop(key), Tensor):
            raise ValueError(f"{path}: {key} is not a dense tensor of 16, 32 or 64-bit floats")
        if tensor.shape != shape:
            is_stereo = key.startswith(model.last.name) and tensor.shape[:1] != shape[:1]
            raise ValueError(
                f"{path}: {key} has shape {tensor.shape}, but its config calls for {shape}"
                + "; give the config out_channels" * is_stereo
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
        raise ValueError(f"{path} has {next(iter(remaining))}, which its config has no place for")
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
