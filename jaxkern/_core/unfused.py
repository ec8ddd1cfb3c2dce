"""Keeps XLA's CPU compiler from fusing an op's result into an update of the op's own operand.

Where `h` comes from a reshape, it runs `h.at[1:].set(f(h[:-1]))` as one loop in place, which writes
over what it has yet to read. It cannot once either `h` or the result of `f` has a buffer of its
own. JAX 0.12.2 has no such fault, and gets no guard.
"""

from typing import Any

import jax
from jax import Array, lax
from jax.experimental import jet
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxkern._core.platforms import is_offloaded


def unfused(result: Array) -> Array:
    """The identity. On a CPU, `result` is computed in full before anything reads it."""
    is_unreduced = jax.typeof(result).sharding.spec.unreduced  # which XLA would sum at the call
    return result if is_unreduced or jax.__version_info__ >= (0, 12, 2) else _unfused_p.bind(result)


def _opaque_call(x: Array) -> Array:
    """JAX 0.10 removes a bare barrier before it fuses."""
    with set_xla_metadata(inlineable="false"):
        return jax.jit(lax.optimization_barrier)(x)


def _lower_for_cpu(ctx: mlir.LoweringRuleContext, x: Any) -> Any:
    """A GPU's compiler would take a call in offloaded code for a second offload, and abort."""
    barrier = lax.optimization_barrier if is_offloaded(ctx) else _opaque_call
    return mlir.lower_fun(barrier, multiple_results=False)(ctx, x)


# It is a primitive because the platform is known only at lowering.
_unfused_p = Primitive("unfused")
_unfused_p.def_impl(lambda x: x)
_unfused_p.def_abstract_eval(lambda x: x)
ad.deflinear(_unfused_p, lambda cotangent: [cotangent])
jet.deflinear(_unfused_p)
batching.fancy_primitive_batchers[_unfused_p] = lambda _, xs, dims: (unfused(*xs), *dims)
mlir.register_lowering(_unfused_p, lambda _, x: [x])
mlir.register_lowering(_unfused_p, _lower_for_cpu, "cpu")
