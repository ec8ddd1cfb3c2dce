"""Puts the taps of many kernels first in one launch, where XLA would take a launch for each."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import ad, partial_eval

from jaxkern._core.custom_call import Uncovered, call_target
from jaxkern._core.derivatives import nonzero
from jaxkern._core.dtypes import KERNEL_FLOATS
from jaxkern._core.platforms import Hardware
from jaxkern._core.primitive import CUDA_ALONE, KernelPrimitive

MAX_SIZE = 2**30  # of one array, whose elements the kernel counts in 32 bits


def taps_first(weights: Sequence[Array], swaps: Sequence[bool]) -> Sequence[Array]:
    """Each `[a, b, taps]` as `[taps, b, a]` if it `swaps`, and otherwise as `[taps, a, b]`.

    A launch is dropped only if none of its results is used, so pass those that are used alike.
    """
    types = list(map(jax.typeof, weights))
    is_covered = len({each.dtype for each in types}) == 1 and all(
        each.sharding.mesh.empty and each.dtype in KERNEL_FLOATS and each.size < MAX_SIZE
        for each in types
    )
    return move_taps_p(
        *weights, swaps=tuple(swaps), to_taps_first=True, implementation=None,
        uncovered=None if is_covered else "arrays on a mesh or of other dtypes",
    )  # fmt: skip


def _formula(*arrays: Array, swaps: Sequence[bool], to_taps_first: bool) -> list[Array]:
    kept = (2, 0, 1) if to_taps_first else (1, 2, 0)
    return [
        jnp.transpose(array, (2, 1, 0) if swap else kept)
        for array, swap in zip(arrays, swaps, strict=True)
    ]


def _results(*avals: ShapedArray, swaps: Sequence[bool], to_taps_first: bool) -> list[ShapedArray]:
    shift = -1 if to_taps_first else 1
    return [
        aval.update(shape=aval.shape[::-1] if swap else aval.shape[shift:] + aval.shape[:shift])
        for aval, swap in zip(avals, swaps, strict=True)
    ]


class _MoveTaps(KernelPrimitive):
    def batch(self, vmap: Any, operands: Any, dims: Any, /, **params: Any) -> Sequence[Array]:
        return self.batch_apart(operands, dims, **params)

    def call(self, hardware: Hardware, /, *operands: Array, **params: Any) -> Sequence[Array]:
        types = _results(*map(jax.typeof, operands), **params)
        params["swaps"] = tuple(map(int, params["swaps"]))
        return call_target(self.target_name, types, *operands, **params)

    def lower_sharded(self, *_: Any, **__: Any) -> Any:
        raise Uncovered("for a mesh")


def _move_nonzero(derivatives: Sequence[Any], swaps: Sequence[bool], **params: Any) -> list[Any]:
    """None for each that is zero."""
    live, present = nonzero(derivatives)
    moved = iter(
        present and move_taps_p.bind(*present, swaps=tuple(compress(swaps, live)), **params)
    )
    return [next(moved) if flag else None for flag in live]


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    results = move_taps_p.bind(*primals, **params)
    return results, [
        ad.Zero(jax.typeof(result).to_tangent_aval()) if tangent is None else tangent
        for result, tangent in zip(results, _move_nonzero(tangents, **params), strict=True)
    ]


def _transpose(cotangents: Sequence[Any], *_: Any, to_taps_first: bool, **params: Any) -> list[Any]:
    return _move_nonzero(cotangents, to_taps_first=not to_taps_first, **params)


def _drop_unused(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    equation = rest[-1]  # the arguments before it vary with the JAX version
    kept = {name: list(compress(getattr(equation, name), used)) for name in ("invars", "outvars")}
    params = equation.params | {"swaps": tuple(compress(equation.params["swaps"], used))}
    return used, equation.replace(**kept, params=params) if any(used) else None


move_taps_p = _MoveTaps("move_taps", formula=_formula, results=_results, platforms=CUDA_ALONE)
ad.primitive_jvps[move_taps_p] = _jvp
ad.primitive_transposes[move_taps_p] = _transpose
partial_eval.dce_rules[move_taps_p] = _drop_unused
