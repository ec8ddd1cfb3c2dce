"""Lowers an equation once for each platform that its program is for."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

Rule = Callable[[str, mlir.LoweringRuleContext], Sequence[ir.Value]]

H100_MULTIPROCESSORS = 132  # assumed in an export, where there is no GPU to ask


class Hardware(NamedTuple):
    """What the choice of a kernel, and of its layout, may depend on.

    Attributes:
        is_hopper: Whether the kernels for Hopper's tensor cores can run.
    """

    platform: str
    is_hopper: bool
    multiprocessors: int

    @classmethod
    def of(cls, platform: str, gpus: Sequence[Any], is_hopper: bool) -> "Hardware":
        count = min((gpu.core_count for gpu in gpus), default=H100_MULTIPROCESSORS)
        return cls(platform, is_hopper, count)


def lower_per_platform(ctx: mlir.LoweringRuleContext, rule: Rule) -> Sequence[ir.Value]:
    """`rule(platform, ctx)`, or in an export for several platforms a branch of that for each.

    JAX does the same for rules that it may cache, but those cannot see where operands come from.
    """
    platforms = ctx.platforms or ctx.module_context.platforms
    if len(platforms) == 1:
        return rule(platforms[0], ctx)

    def platform_index() -> Array:
        indices: Any = {name: partial(np.int32, n) for n, name in enumerate(platforms)}
        return lax.platform_dependent(**indices)

    index_ctx = ctx.replace(avals_in=[], avals_out=[ShapedArray((), np.int32)], tokens_out=None)
    (index,) = mlir.lower_fun(platform_index, multiple_results=False)(index_ctx)
    types = [mlir.aval_to_ir_type(ctx.module_context, aval) for aval in ctx.avals_out]
    case = stablehlo.CaseOp(types, index, len(platforms))
    for platform, region in zip(platforms, case.regions, strict=True):
        with ir.InsertionPoint(region.blocks.append()):
            stablehlo.return_(rule(platform, ctx.replace(platforms=[platform])))
    return case.results


def is_offloaded(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether the equation is inside `compute_on("device_host")`."""
    context: Any = ctx.jaxpr_eqn_ctx
    if hasattr(context, "compute_type"):  # before JAX 0.12
        return context.compute_type == "device_host"
    return context is not None and "device_host" in context.configs


def local_gpus(ctx: mlir.LoweringRuleContext) -> Sequence[Any]:
    """Those that the program may run on. There are none to ask when exporting from a CPU."""
    backend: Any = ctx.module_context.backend
    return backend.local_devices() if backend is not None and backend.platform == "gpu" else []
