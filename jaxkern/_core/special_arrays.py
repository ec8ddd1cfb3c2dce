"""Operands whose type says more than a kernel knows: unreduced, reduced, or in host memory."""

from collections.abc import Iterable
from typing import Any

import jax
from jax import Array, lax
from jax.core import ShapedArray

from jaxkern._core.arguments import check_implementation

Operands = dict[str, Any]  # an array or a list of them, by name


def _axes(kind: str, aval: ShapedArray) -> frozenset[Any]:
    """Those along which it is "unreduced" or "reduced", on an Explicit mesh or in `shard_map`."""
    return getattr(aval.sharding.spec, kind) | getattr(aval.manual_axis_type, kind)


def check_unreduced(function: str, operands: Operands, is_linear: bool) -> None:
    """Each shard holds one term of an unreduced array, so only a linear function may act on it."""
    kinds = {(_axes("unreduced", t), t.dtype) for t in map(jax.typeof, jax.tree.leaves(operands))}
    if any(axes for axes, _ in kinds) and not (is_linear and len(kinds) == 1):
        unless = " unless all are, along the same axes and in one dtype" if is_linear else ""
        raise TypeError(
            f"{function} cannot take unreduced arrays{unless}; sum them across shards first, with "
            "lax.psum or jax.reshard"
        )


def vary_reduced(operands: Operands) -> Operands:
    """In `shard_map`, a reduced array that meets a varying one becomes varying, as in JAX."""
    types = [jax.typeof(array).manual_axis_type for array in jax.tree.leaves(operands)]
    varying = frozenset().union(*(kind.varying for kind in types))

    def cast(array: Array) -> Array:
        axes = jax.typeof(array).manual_axis_type.reduced & varying
        return lax.pcast(array, tuple(sorted(axes, key=str)), to="varying") if axes else array

    return jax.tree.map(cast, operands)


def unusual_type(avals: Iterable[ShapedArray]) -> str | None:
    """Names an operand's type if it needs rules that only JAX's own primitives have."""
    for aval in avals:
        if _axes("unreduced", aval) or _axes("reduced", aval):
            return "unreduced or reduced arrays"
        if aval.memory_space == jax.memory.Space.Host:
            return "arrays in host memory"
    return None


def formula_for(kind: str, implementation: Any) -> str:
    check_implementation(implementation)
    if implementation == "ffi":
        raise NotImplementedError(
            f"jaxkern has no kernels for {kind}. implementation=None runs plain JAX instead."
        )
    return "xla"
