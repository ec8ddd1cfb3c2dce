"""Tests each kernel's statement of independent axes on one device, by doing what a mesh would."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from jaxkern._core.custom_call import Uncovered
from jaxkern._core.single_call import SingleCallPrimitive


def by_halves(f: Callable[..., Any], arrays: Sequence[Any]) -> Iterator[tuple[str, Any, Any]]:
    """For each kernel that `f` calls and each of its independent axes: a description, the results
    from the two halves of that axis put together, and those from the whole."""
    with jax.disable_jit():  # which inlines nested programs
        program = jax.make_jaxpr(f)(*arrays)
    for index, equation in enumerate(program.jaxpr.eqns):
        if isinstance(kernel := equation.primitive, SingleCallPrimitive) and kernel.has_kernel:
            before = program.jaxpr.replace(eqns=program.jaxpr.eqns[:index], outvars=equation.invars)
            operands = jax.jit(jaxpr_as_fun(ClosedJaxpr(before, program.consts)))(*arrays)
            yield from _split_each_axis(kernel, operands, equation.params)


def _split_each_axis(
    kernel: SingleCallPrimitive, operands: Sequence[Array], params: dict[str, Any]
) -> Iterator[tuple[str, Any, Any]]:
    avals = list(map(jax.typeof, operands))
    options = {name: value for name, value in params.items() if name != "implementation"}
    try:
        core = kernel.core(*avals, **options)
    except Uncovered:
        return
    weights, whole = kernel.weights(**params), kernel.bind(*operands, **params)
    rows = [index for index in range(len(operands)) if index not in weights.operands]
    for axis in [*range(core.before), *range(-core.after, 0)]:
        if (size := max(operands[index].shape[axis] for index in rows)) < 2:
            continue
        pieces = [
            jnp.split(x, [size // 2], axis) if index in rows and x.shape[axis] > 1 else [x, x]
            for index, x in enumerate(operands)
        ]
        halves = [kernel.bind(*half, **params) for half in zip(*pieces, strict=True)]
        joined = [
            left + right
            if index in weights.sums or result.shape[axis] == 1
            else jnp.concatenate([left, right], axis)
            for index, (result, left, right) in enumerate(zip(whole, *halves, strict=True))
        ]
        name = axis if axis < 0 else axis - operands[0].ndim
        yield f"{kernel.name} on the halves of axis {name}", joined, whole
