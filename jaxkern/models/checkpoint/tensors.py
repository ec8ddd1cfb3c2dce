"""Takes a model's parameters from a state dict, and folds their weight norm."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxkern.models.checkpoint.state_dict import Tensor

# What follows a layer's name in the keys of its magnitude and its direction.
_WEIGHT_NORMS = [
    ("weight_g", "weight_v"),
    ("parametrizations.weight.original0", "parametrizations.weight.original1"),
]


def take_params(
    state: Mapping[str, Any],
    shapes: Mapping[str, tuple[int, ...]],
    constants: Mapping[str, np.ndarray],
    path: Path,
) -> dict[str, np.ndarray]:
    """Every entry of `state` must be used: one left over would mean a different model."""
    remaining = dict(state)

    def take(key: str, shape: tuple[int, ...]) -> np.ndarray:
        if key not in remaining:
            raise ValueError(f"{path} has no tensor {key}, which its config calls for")
        if not isinstance(tensor := remaining.pop(key), Tensor):
            raise ValueError(f"{path}: {key} is not a dense tensor of 16, 32 or 64-bit floats")
        if tensor.shape != shape:
            is_stereo = key.startswith("conv_post.") and tensor.shape[:1] != shape[:1]
            raise ValueError(
                f"{path}: {key} has shape {tensor.shape}, but its config calls for {shape}"
                + "; give the config out_channels" * is_stereo
            )
        array = finite(f"{path}: {key}", np.asarray(tensor))
        return array if array.dtype == np.float64 else array.astype(np.float32)

    def take_parameter(name: str, shape: tuple[int, ...]) -> np.ndarray:
        for keys in ([name.removesuffix("weight") + end for end in ends] for ends in _WEIGHT_NORMS):
            if name.endswith(".weight") and any(key in remaining for key in keys):
                magnitude, direction = (
                    take(keys[0], (shape[0], *[1] * len(shape[1:]))),
                    take(keys[1], shape),
                )
                if not (
                    norm := finite(f"{path}: the norm of {keys[1]}", row_norms(direction))
                ).all():
                    raise ValueError(f"{path}: {keys[1]} has a row of zeros, so no direction")
                with np.errstate(over="ignore", invalid="ignore"):  # `load` checks the result
                    return direction * (magnitude / norm)
        return take(name, shape)

    params = {name: take_parameter(name, shape) for name, shape in shapes.items()}
    for key, value in constants.items():
        # The tolerance is that of storing it in bfloat16.
        if key in remaining and not np.allclose(take(key, value.shape), value, rtol=2**-8):
            raise ValueError(f"{path}: {key} is not the filter that this model has built in")
    if remaining:
        raise ValueError(f"{path} has {next(iter(remaining))}, which its config has no place for")
    return params


def finite(name: str, array: np.ndarray) -> np.ndarray:
    if not np.isfinite(array).all():
        raise ValueError(f"{name} is not finite: it holds an infinity or a NaN")
    return array


def row_norms(weight: np.ndarray) -> np.ndarray:
    """Over all axes but the first."""
    with np.errstate(over="ignore"):  # the callers check
        squares = np.square(weight.astype(np.float64))
        norm = np.sqrt(squares.sum(tuple(range(1, weight.ndim)), keepdims=True))
        return norm if weight.dtype == np.float64 else norm.astype(np.float32)
