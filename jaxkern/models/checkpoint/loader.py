"""From a user's source to a model."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxkern.models.checkpoint.folder import reading
from jaxkern.models.checkpoint.locate import CONFIG, SAVED, local_path, weights_in
from jaxkern.models.checkpoint.state_dict import open_state_dict
from jaxkern.models.checkpoint.tensors import finite, take_params
from jaxkern.models.config import Config, as_json, blaming, read_config
from jaxkern.models.family import Family, Part

F = TypeVar("F", bound=Family)


def load_model(
    identify: Callable[[dict[str, Any]], tuple[type[F], Part]],
    source: str | os.PathLike[str],
    dtype: DTypeLike,
    config: Config | None,
    prefix: str | None,
    revision: str | None,
) -> F:
    """`models.load`. `identify` gives a config's family."""
    for name, value in {"prefix": prefix, "revision": revision}.items():
        if not isinstance(value, str | None):
            raise TypeError(f"{name} must be a string, got {value!r}")

    def checked(config: dict[str, Any]) -> tuple[type[F], Part]:
        family, part = identify(config)
        family.parameters(part.config)
        return family, part if prefix is None else part._replace(prefix=prefix)

    def describe(config_path: Path) -> tuple[type[F], Part]:
        if config is not None:
            return checked(as_json(config))
        stored = read_config(config_path)
        with blaming(config_path):
            return checked(stored)

    path = local_path(source, revision, lambda config_path: describe(config_path)[1].prefix)
    parent = path if path.is_dir() else path.parent
    with reading(parent / SAVED, parent / CONFIG) as config_path:
        path = weights_in(path) if path.is_dir() else path
        family, part = describe(config_path)
        parameters = family.parameters(part.config)
        shapes = {name: each.shape for name, each in parameters.items()}
        layer = next(name for name in shapes if name.endswith(".weight")).removesuffix(".weight")
        with open_state_dict(path, part.prefix, layer) as state:
            used = {key: value for key, value in state.items() if family.uses(key)}
            params = take_params(used, shapes, family.constants(part.config), path)

    def convert(name: str, value: np.ndarray) -> Array:
        with np.errstate(over="ignore"):
            value = value.astype(parameters[name].dtype(dtype))
        return jnp.asarray(finite(f"{path}: {name}, as {value.dtype},", value))

    return family(dict(part.config), {name: convert(name, v) for name, v in params.items()})
