"""Runs a public function as one jitted program, as `jnp`'s functions run.

An eager call is then a lookup and one dispatch. Under a transform the function is traced once for
each signature and inlined, so that lowering rules still see where their operands come from.
"""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, ParamSpec

import jax
import numpy as np
from jax import Array

from jaxkern._core.arguments import as_array, saturated
from jaxkern._core.host_memory import by_way_of_the_device
from jaxkern._core.special_arrays import check_unreduced, formula_for, unusual_type, vary_reduced
from jaxkern._core.unfused import unfused

Converter = Callable[[str, Any], Any]
P = ParamSpec("P")

# Since JAX 0.11, `inline=True` inlines only after lowering.
INLINE: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True
_PLAIN = (bool, int, str)
_SCALAR_OR_ARRAY = (Array, float, int)


def operand(name: str, value: Any) -> Any:
    """What `jit` takes as one array stays as it is, since converting it costs more than a call."""
    if type(value) is np.ndarray:
        return value if value.dtype.kind in "biufcV" else as_array(name, value)
    return value if isinstance(value, _SCALAR_OR_ARRAY) else as_array(name, value)


def integers(name: str, value: Any) -> Any:
    """As `operand`, but `jit` would let a NumPy value that is too wide for JAX wrap around."""
    return value if isinstance(value, Array) else operand(name, saturated(value))


def jitted(
    *, linear: bool = False, **arrays: Converter
) -> Callable[[Callable[P, Array]], Callable[P, Array]]:
    """Decorates a function of arrays and options.

    Args:
        linear: Whether the function is linear in all its arrays together, unless it converts them.
            It then takes them unreduced.
        arrays: A converter for each parameter that holds arrays. The others are options, and each
            value of an option is compiled for.
    """

    def decorate(f: Callable[P, Array]) -> Callable[P, Array]:
        parameters = inspect.signature(f).parameters
        positional = [n for n, p in parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
        optional = {name for name in arrays if parameters[name].default is None}
        body: Callable[..., Array] = f
        name = f.__name__.lstrip("_")

        def run(frozen: Any, operands: dict[str, Any]) -> Array:
            options = _thaw(frozen)
            check_unreduced(name, operands, linear and options.get("dtype") is None)
            operands = vary_reduced(operands)
            avals = map(jax.typeof, jax.tree.leaves(operands))
            if "implementation" in parameters and (kind := unusual_type(avals)):
                options["implementation"] = formula_for(kind, options.get("implementation"))

            def apply(**arrays: Any) -> Any:
                results = body(**arrays, **options)
                has_own_buffer = options.get("implementation") == "ffi"
                return results if has_own_buffer else jax.tree.map(unfused, results)

            return by_way_of_the_device(apply, operands)

        run.__name__ = name
        compiled = jax.jit(run, static_argnums=0, inline=INLINE)

        @wraps(f)
        def call(*args: P.args, **kwargs: P.kwargs) -> Array:
            options: dict[str, Any] = dict(zip(positional, args, strict=False), **kwargs)
            if len(options) != len(args) + len(kwargs):
                return f(*args, **kwargs)  # for Python's own error
            operands = {}
            for key, convert in arrays.items():
                if key in options and (options[key] is not None or key not in optional):
                    operands[key] = convert(key, options.pop(key))
            try:
                frozen = _freeze(options)
            except (TypeError, ValueError):  # such as a traced option, which `f` explains best
                return body(**operands, **options)
            return compiled(frozen, operands)

        return call

    return decorate


@dataclass(frozen=True)
class _Constant:
    """Compares by bits, so that NaN equals itself, and -0.0 does not equal 0.0."""

    bits: tuple[Any, ...]
    value: Any = field(compare=False)


def _freeze(options: dict[str, Any]) -> Any:
    """The options in a hashable form that later changes to them do not reach."""
    leaves, tree = jax.tree_util.tree_flatten(options)
    frozen = [leaf if type(leaf) in _PLAIN else _freeze_leaf(leaf) for leaf in leaves]
    return tree, tuple(frozen), tuple(map(type, leaves))  # or else True would equal 1


def _freeze_leaf(leaf: Any) -> Any:
    if isinstance(leaf, float | complex | np.generic | np.ndarray | Array):
        array = np.asarray(leaf)
        value = leaf if isinstance(leaf, Array) else copy.copy(leaf)
        return _Constant((array.dtype, array.shape, array.tobytes()), value)
    hash(leaf)
    return leaf


def _thaw(frozen: Any) -> dict[str, Any]:
    tree, leaves, _ = frozen
    return tree.unflatten(leaf.value if type(leaf) is _Constant else leaf for leaf in leaves)
