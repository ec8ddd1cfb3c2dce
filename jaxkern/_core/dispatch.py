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

from jaxkern._core.arguments import as_array, check_choice, saturated

Converter = Callable[[str, Any], Any]
P = ParamSpec("P")

# Since JAX 0.11, `inline=True` inlines only after lowering.
_INLINE: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True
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
        arrays: A converter for each parameter that holds arrays, or None. The others are options,
            and each value of an option is compiled for.
    """

    def decorate(f: Callable[P, Array]) -> Callable[P, Array]:
        parameters = inspect.signature(f).parameters
        positional = [n for n, p in parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
        optional = {name for name in arrays if parameters[name].default is None}
        body: Callable[..., Array] = f

        def run(frozen: Any, operands: dict[str, Any]) -> Array:
            options = _thaw(frozen)
            _check_unreduced(f.__name__, operands, linear and options.get("dtype") is None)
            if "implementation" in parameters and (kind := _unusual_type(operands)):
                options["implementation"] = _formula_for(kind, options.get("implementation"))
            return body(**operands, **options)

        run.__name__ = f.__name__
        compiled = jax.jit(run, static_argnums=0, inline=_INLINE)

        @wraps(f)
        def call(*args: P.args, **kwargs: P.kwargs) -> Array:
            options: dict[str, Any] = dict(zip(positional, args, strict=False), **kwargs)
            if len(options) != len(args) + len(kwargs):
                return f(*args, **kwargs)  # for Python's own error
            operands = {}
            for name, convert in arrays.items():
                if name in options and (options[name] is not None or name not in optional):
                    operands[name] = convert(name, options.pop(name))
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


def _axes(kind: str, array: Array) -> frozenset[Any]:
    """Those along which it is "unreduced" or "reduced", on an Explicit mesh or in `shard_map`."""
    aval = jax.typeof(array)
    return getattr(aval.sharding.spec, kind) | getattr(aval.manual_axis_type, kind)


def _check_unreduced(function: str, operands: dict[str, Any], is_linear: bool) -> None:
    """Each shard holds one term of an unreduced array, so only a linear function may act on it."""
    kinds = {(_axes("unreduced", a), jax.typeof(a).dtype) for a in jax.tree.leaves(operands)}
    if any(axes for axes, _ in kinds) and not (is_linear and len(kinds) == 1):
        unless = " unless all are, along the same axes and in one dtype" if is_linear else ""
        raise TypeError(
            f"{function} cannot take unreduced arrays{unless}; sum them across shards first, with "
            "lax.psum or jax.reshard"
        )


def _unusual_type(operands: dict[str, Any]) -> str | None:
    """Names an operand's type if it needs rules that only JAX's own primitives have."""
    for array in jax.tree.leaves(operands):
        if _axes("unreduced", array) or _axes("reduced", array):
            return "unreduced or reduced arrays"
        if jax.typeof(array).memory_space == jax.memory.Space.Host:
            return "arrays in host memory"
    return None


def _formula_for(kind: str, implementation: Any) -> str:
    check_choice("implementation", implementation, (None, "ffi", "xla"))
    if implementation == "ffi":
        raise NotImplementedError(
            f"jaxkern has no kernels for {kind}. implementation=None runs plain JAX instead."
        )
    return "xla"
