"""Runs a formula on arrays in host memory.

JAX refuses to combine those with a formula's constants, which are the device's, and XLA crashes on
some that it is left to compute where they lie. So they go to the device, and the results come back.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxkern._core.platforms import is_offloaded

Space = jax.memory.Space


def is_on_host(array: Array) -> bool:
    return jax.typeof(array).memory_space == Space.Host


def by_way_of_the_device(f: Callable[..., Any], operands: dict[str, Any]) -> Any:
    """`f(**operands)`, in host memory if any of them is."""
    if not any(map(is_on_host, jax.tree.leaves(operands))):
        return f(**operands)
    moved = jax.tree.map(lambda x: _move(x, Space.Device) if is_on_host(x) else x, operands)
    return jax.tree.map(lambda y: _move(y, Space.Host), f(**moved))


def _move(x: Array, space: Any) -> Array:
    """`jax.device_put`, but inside `compute_on("device_host")` it changes only the type."""
    return _move_p.bind(x, space=space)


def _lower(ctx: mlir.LoweringRuleContext, x: Any, *, space: Any) -> Any:
    if is_offloaded(ctx):
        return [x]
    return mlir.lower_fun(partial(jax.device_put, device=space), multiple_results=False)(ctx, x)


_move_p = Primitive("move_to_memory_space")
_move_p.def_impl(partial(xla.apply_primitive, _move_p))
_move_p.def_abstract_eval(lambda x, space: x.update(memory_space=space))
ad.deflinear2(_move_p, lambda g, x, space: [_move(g, x.aval.memory_space)])
batching.fancy_primitive_batchers[_move_p] = lambda _, xs, dims, space: (_move(xs[0], space), *dims)
mlir.register_lowering(_move_p, _lower, cacheable=False)
