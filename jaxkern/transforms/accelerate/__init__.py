"""`accelerate`, which puts a function's layers on our kernels, and `explain`, its report."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from jax import lax

from jaxkern._core import routes
from jaxkern.transforms.accelerate.report import LAYER_SCOPE, Report, Reporter
from jaxkern.transforms.accelerate.rewriter import Rewriter
from jaxkern.transforms.tracing import trace_call

P = ParamSpec("P")
R = TypeVar("R")


def accelerate(f: Callable[P, R]) -> Callable[P, R]:
    """`f`, with its 1-D convolutions, its products and what surrounds them on jaxkern's kernels.

    Its results and derivatives differ from `f`'s only by rounding. What it does not recognise runs
    unchanged. Put `jit` around it, and any other transform around it or inside it.

    Args:
        f: Any function that JAX can trace, of any arguments. Flax NNX modules among them may change
            their state, and `f` may be such a module.

    >>> import jax.numpy as jnp
    >>> def layer(x, kernel):
    ...     return x + lax.conv(jax.nn.leaky_relu(x, 0.5), kernel, [1], "SAME")
    >>> print(jax.jit(accelerate(layer))(jnp.array([[[1.0, -2.0]]]), jnp.ones((1, 1, 1))))
    [[[ 2. -3.]]]
    """
    if not callable(f):
        raise TypeError(f"accelerate takes a function, got {type(f).__name__}")
    rewriter = Rewriter()

    @functools.wraps(f, updated=())
    def accelerated(*args: P.args, **kwargs: P.kwargs) -> R:
        jaxpr, finish = trace_call(f, args, kwargs)
        # Outside `jit`, an inlined call would run one equation at a time.
        is_staged = isinstance(lax.iota("int32", 1), jax.core.Tracer)
        return finish(rewriter.run(jaxpr, inlines=is_staged))

    return accelerated


def explain(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """What `jit(accelerate(f))` would run for these arguments. It runs and compiles none of that.

    Args:
        f, args, kwargs: As for `accelerate`. An array may be a `jax.ShapeDtypeStruct`.

    Returns:
        A list that prints as a table. It has a row for each convolution, product and op of ours,
        with the strings `source`, `layer`, `fused`, `runs` and `why`. `runs` names the kernels, or
        is "formula" for our own plain JAX, or "unchanged".

    >>> import jax.numpy as jnp
    >>> [row.layer for row in explain(jnp.matmul, jnp.ones((2, 3)), jnp.ones((3, 4)))]
    ['product float32[2,3] by [3,4]']
    """
    leaves = jax.tree.leaves(call := (args, kwargs))
    arrays = {n: x for n, x in enumerate(leaves) if hasattr(x, "shape") and hasattr(x, "dtype")}
    reporter = Reporter()

    def program(arrays: dict[int, Any]) -> list[Any]:
        traced = [arrays.get(*each) for each in enumerate(leaves)]
        jaxpr, _ = trace_call(f, *jax.tree.unflatten(jax.tree.structure(call), traced))
        return Rewriter(reporter).run(jaxpr, inlines=True)

    with routes.recording(LAYER_SCOPE) as log:
        jax.jit(program).lower(arrays)
    return reporter.report(log)
