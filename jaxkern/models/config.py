"""Reads and checks a `config.json`."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import yaml

from jaxkern._core.arguments import as_count, as_flag, as_number
from jaxkern.models.checkpoint.state_dict import refuse_lfs_pointer

Config = Mapping[str, Any]

# The limits on a codec's config. Published ones have 8 layers, 32 codebooks and 4 strides.
MAX_SIZE, MAX_REPEATS, MAX_STRIDES = 2**20, 128, 12
_MAX_PIECES = 1_000_000  # of JSON text


def read_config(path: Path) -> dict[str, Any]:
    """JSON, or YAML if it is named so."""
    if not path.exists():
        raise FileNotFoundError(
            f"there is no {path}; put the model's config there, or pass it as `config`"
        )
    refuse_lfs_pointer(path)
    with blaming(path):
        parse: Any = yaml.safe_load if path.suffix.lower() in (".yaml", ".yml") else json.loads
        return as_json(parse(path.read_bytes()))


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise ValueError(f"{path}: {error}. Correct it, or pass another as `config`") from error


def as_json(config: Config) -> dict[str, Any]:
    """A copy that holds what `save` would write, and that later changes do not reach."""
    _check_mapping(config)
    pieces = json.JSONEncoder(default=as_builtin).iterencode(config)
    text = "".join(islice(pieces, _MAX_PIECES))
    if next(pieces, None):  # YAML's aliases can make a small file stand for a huge config
        raise ValueError(f"the config is over the limit of about {_MAX_PIECES // 4} entries")
    return json.loads(text)


def as_builtin(value: Any) -> Any:
    """JSON's `default`, for the containers of libraries such as OmegaConf."""
    if isinstance(value, Mapping):
        return dict(value)
    if is_list(value):
        return list(value)
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"the config may hold only what JSON can, got {type(value).__name__}")


def is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _check_mapping(config: Any) -> None:
    if not isinstance(config, Mapping):
        raise TypeError(f"config must be the dict in config.json, got {type(config).__name__}")


def entry(config: Config, key: str) -> Any:
    _check_mapping(config)
    if key not in config:
        raise ValueError(f"the config has no {key!r}")
    return config[key]


def counts(config: Config, *keys: str) -> list[int]:
    return [as_count(f"the config's {key}", entry(config, key)) for key in keys]


def section(config: Config, key: str) -> Config:
    """The config of a part of the model."""
    if not isinstance(part := entry(config, key), Mapping):
        raise TypeError(f"the config's {key} must be a mapping, got {part!r}")
    return part


def settings(config: Config, defaults: Config, **fixed: Any) -> Any:
    """The entries that `defaults` names, as attributes. Each must be of its default's kind.

    Args:
        fixed: The one value that the network implements, of each entry that could have others.
    """
    if isinstance(rope := config.get("rope_parameters") or config.get("rope_scaling"), Mapping):
        config = {**config, **rope}
    for key, value in {**fixed, "rope_type": "default"}.items():
        if config.get(key) not in (None, value):
            raise ValueError(f"the config's {key} is {config[key]!r}; only {value!r} is supported")
    given = {
        key: _setting(key, config[key], default)
        for key, default in defaults.items()
        if config.get(key) is not None
    }
    return SimpleNamespace(**{**defaults, **given})


def _setting(key: str, value: Any, default: Any) -> Any:
    name = f"the config's {key}"
    if isinstance(default, bool):
        return as_flag(name, value)
    if isinstance(default, float):
        if not 0 < as_number(name, value) < math.inf:
            raise ValueError(f"{name} must be positive and finite, got {value}")
        return float(value)
    if isinstance(default, tuple):
        if not is_list(value) or len(value) > MAX_STRIDES:
            raise ValueError(f"{name} must be a list of up to {MAX_STRIDES} strides, got {value!r}")
        _setting(key, math.prod(as_count(f"each of {name}", each) for each in value), 1)
        return tuple(value)
    most = MAX_REPEATS if key.endswith(("_layers", "_quantizers", "_codebooks")) else MAX_SIZE
    if as_count(name, value) > most:
        raise ValueError(f"{name} comes to {value}, which is over the limit of {most}")
    return value
