"""Sorts the arguments of an op's formula into arrays and attributes."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxkern._core.dispatch import operand

# Those of the call layer and of JAX's lowering.
_RESERVED = {"implementation", "live", "must_read", "axis_shown_last", "has_shard_axis", "ctx"}


class Signature:
    """Positional parameters with no default are arrays. The others are attributes."""

    def __init__(self, formula: Callable[..., Any]) -> None:
        self._signature = inspect.signature(formula)
        self.parameters = self._signature.parameters
        self.arrays = [name for name, p in self.parameters.items() if _is_array(p)]
        if taken := _RESERVED.intersection(self.parameters).difference(self.arrays):
            raise ValueError(f"an attribute cannot be named {min(taken)}; rename that parameter")

    def default(self, name: str) -> Any:
        """As `bind` would give it. It raises if that attribute has none."""
        parameter = self.parameters[name]
        return _as_attribute(name, parameter.default, _wants_floats(parameter))

    def bind(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The arrays in order, and the attributes with their defaults, both by name."""
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        arrays: dict[str, Any] = {}
        attributes: dict[str, Any] = {}
        for name, value in bound.arguments.items():
            parameter = self.parameters[name]
            if parameter.kind is parameter.VAR_POSITIONAL:
                arrays |= {f"{name}[{index}]": array for index, array in enumerate(value)}
            elif parameter.kind is parameter.VAR_KEYWORD:
                attributes |= {key: _as_attribute(key, item) for key, item in value.items()}
            elif _is_array(parameter):
                arrays[name] = value
            else:
                attributes[name] = _as_attribute(name, value, _wants_floats(parameter))
        return {name: operand(name, array) for name, array in arrays.items()}, attributes

    def with_implementation(self) -> inspect.Signature:
        """What `help` shows for the op."""
        option = inspect.Parameter("implementation", inspect.Parameter.KEYWORD_ONLY, default=None)
        parameters = sorted([*self.parameters.values(), option], key=lambda p: p.kind)
        return self._signature.replace(parameters=parameters)


def _is_array(p: inspect.Parameter) -> bool:
    return p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) and p.default is p.empty


def _wants_floats(p: inspect.Parameter) -> bool:
    """A kernel that reads a float must get one, even from a caller who writes `scale=2`."""
    return "float" in str(p.annotation) or float in map(type, jax.tree.leaves(p.default))


def _as_attribute(name: str, value: Any, floats: bool = False) -> Any:
    """None, a string, a Python scalar or a tuple of numbers."""
    if value is None or isinstance(value, str):
        return value
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        raise TypeError(
            f"{name} is an attribute, so it must be a constant and not a traced value. To make it "
            "an array, declare it in the formula as a positional parameter with no default."
        )
    array = np.asarray(value)
    if array.ndim > 1 or array.dtype.kind not in ("iuf" if array.ndim else "biuf"):
        raise TypeError(
            f"{name} must be None, a bool, a number, a string or a sequence of numbers; "
            f"got {value!r}"
        )
    plain = (array.astype(float) if floats and array.dtype != bool else array).tolist()
    return tuple(plain) if array.ndim else plain
