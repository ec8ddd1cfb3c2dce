"""The base of the models that have a config and a checkpoint."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxkern._core.dtypes import arithmetic_dtype
from jaxkern.models.config import Config, as_builtin
from jaxkern.models.model import Model


class Parameter(NamedTuple):
    """It starts as `fill` or, if that is None, uniform within `fan_in ** -0.5`, as in torch.

    Attributes:
        is_wide: Whether it stays at least float32 in a model of half precision.
    """

    shape: tuple[int, ...]
    fan_in: int = 1
    fill: float | None = None
    is_wide: bool = False

    def dtype(self, of_model: DTypeLike) -> np.dtype:
        if not jnp.issubdtype(of_model, jnp.floating):
            raise TypeError(f"dtype must be a floating-point type, got {of_model}")
        dtype = jnp.result_type(of_model)
        return arithmetic_dtype(dtype) if self.is_wide else dtype


class Part(NamedTuple):
    """A family's share of a checkpoint: its own config, and what precedes its keys."""

    config: Config
    prefix: str = ""


@dataclass(eq=False, repr=False)
class Family(Model):
    """A subclass says which configs are its own, and which parameters each calls for."""

    config: dict[str, Any]
    params: dict[str, Array]

    @classmethod
    def find(cls, config: Config) -> Part | None:
        """None unless the config describes one of these, or a larger model that holds one."""
        raise NotImplementedError

    @classmethod
    def parameters(cls, config: Config) -> Mapping[str, Parameter]:
        """By their names in a checkpoint, with any weight norm folded. It checks the config."""
        raise NotImplementedError

    @classmethod
    def constants(cls, config: Config) -> Mapping[str, np.ndarray]:
        """What a checkpoint may hold besides, with the values that the network has built in."""
        return {}

    @classmethod
    def uses(cls, key: str) -> bool:
        """False for a checkpoint's key that the network has no need of."""
        return True

    @classmethod
    def random(cls, key: Array, config: dict[str, Any], dtype: DTypeLike) -> Self:
        parameters = cls.parameters(config)
        drawn = _draw(key, tuple(parameters.values()), Parameter(()).dtype(dtype))
        return cls(config, dict(zip(parameters, drawn, strict=True)))

    @property
    def dtype(self) -> np.dtype:
        name = next(n for n, each in self.parameters(self.config).items() if not each.is_wide)
        self.check()
        return jnp.result_type(self.params[name])

    def check(self) -> None:
        """Raises unless `params` has exactly the names and shapes that the config calls for."""
        wanted = self.parameters(self.config)
        for name in {**wanted, **self.params}:
            if name not in self.params:
                problem = "is missing"
            elif name not in wanted:
                problem = "has no place in it"
            elif (shape := np.shape(self.params[name])) != wanted[name].shape:
                problem = f"has shape {shape}, not {wanted[name].shape}"
            else:
                continue
            raise ValueError(f"model.params disagrees with its config: {name} {problem}")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self.params)} parameter arrays)"

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_with_keys_class(cls)

    def tree_flatten_with_keys(self) -> tuple[Any, str]:
        config = json.dumps(self.config, sort_keys=True, default=as_builtin)
        return [(jax.tree_util.GetAttrKey("params"), self.params)], config

    @classmethod
    def tree_unflatten(cls, config: str, children: Any) -> Self:
        return cls(json.loads(config), *children)


@partial(jax.jit, static_argnums=(1, 2))
def _draw(key: Array, parameters: tuple[Parameter, ...], dtype: np.dtype) -> list[Array]:
    """Each size of draw is a kernel to compile, so parameters of about one size share the largest.
    The start of a long draw is what a short one would give."""
    arrays, groups = {}, defaultdict(list)
    keys = jax.random.split(key, len(parameters))
    for index, each in enumerate(parameters):
        if each.fill is None:
            size = math.prod(each.shape)
            kind = max(size.bit_length(), 14) // 2, each.dtype(dtype)
            groups[kind].append((index, size, each.fan_in**-0.5))
        else:
            arrays[index] = jnp.full(each.shape, each.fill, each.dtype(dtype))

    def uniform(key: Array, bound: Array, size: int) -> Array:
        return jax.random.uniform(key, (size,), minval=-bound, maxval=bound)

    for (_, own_dtype), group in groups.items():
        indices, sizes, bounds = zip(*group, strict=True)
        draw = jax.vmap(partial(uniform, size=max(sizes)))
        rows = draw(keys[np.array(indices)], jnp.array(bounds)).astype(own_dtype)
        flat = lax.optimization_barrier(rows.ravel())  # or XLA draws inside each slice's kernel
        for row, (index, size) in enumerate(zip(indices, sizes, strict=True)):
            start = row * max(sizes)
            arrays[index] = flat[start : start + size].reshape(parameters[index].shape)
    return [arrays[index] for index in range(len(parameters))]
