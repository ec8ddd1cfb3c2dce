"""Ops that treat all axes but their core alike, and so need no rules for `vmap` or sharding."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, cast

from jax import Array
from jax.core import ShapedArray
from jax.interpreters import batching, mlir

from jaxkern._core.core_axes import Weights
from jaxkern._core.custom_call import CustomCall, Uncovered, emit
from jaxkern._core.explicit_mesh import lower_broadcasting, may_be_sharded
from jaxkern._core.partitioning import is_partitioned
from jaxkern._core.primitive import Formula, Operation, Results


def off_cpu(platform: str, *_: Any, **__: Any) -> bool:
    """`pays`, for a kernel that only moves data. On a CPU, XLA's own loops do that as fast."""
    return platform != "cpu"


class Kernel(Operation):
    """Apart from any weights, its operands and results have the same independent axes. Axes in its
    parameters count from the end.

    Args:
        plan: Takes the operands' types and the parameters, and returns the custom call. It may
            raise `Uncovered`.
        shared: The operands that the kernel broadcasts along leading axes of size 1. `vmap` does
            not copy these.
        weights: Takes the parameters, and says which arrays belong to all rows at once.
        pays: Takes the platform, then what `plan` takes. Where it is false, `implementation=None`
            runs the formula, which must then be as exact.
        source: The rest of `Operation`'s arguments.
    """

    def __init__(
        self,
        name: str,
        *,
        formula: Formula,
        results: Results,
        plan: Callable[..., CustomCall],
        shared: Collection[int] = (),
        weights: Callable[..., Weights] = lambda **_: Weights(),
        pays: Callable[..., bool] = lambda *_, **__: True,
        **source: Any,
    ) -> None:
        super().__init__(name, formula=formula, results=results, **source)
        self.plan, self.shared, self.weights, self.pays = plan, shared, weights, pays

    def batch(
        self, vmap: Any, operands: Sequence[Array], dims: Sequence[int | None], /, **params: Any
    ) -> Sequence[Array]:
        """The mapped axis joins the rows, unless each entry needs a weight or a sum of its own."""
        weights = self.weights(**params)
        if weights.sums or any(dims[index] is not None for index in weights.operands):
            return self.batch_apart(operands, dims, **params)

        def with_rows(index: int, operand: Array, dim: int | None) -> Array:
            if index in weights.operands:
                return operand
            if dim is None and index in self.shared:
                return operand[None]
            return batching.bdim_at_front(
                operand, dim, vmap.size, mesh_axis=vmap.explicit_mesh_axis
            )

        return self.bind(*map(with_rows, range(len(dims)), operands, dims), **params)

    def lower(
        self, platform: str, ctx: mlir.LoweringRuleContext, operands: Sequence[Any], **params: Any
    ) -> Any:
        options = {k: v for k, v in params.items() if k != "implementation"}
        if params["implementation"] is None and not self.pays(platform, *ctx.avals_in, **options):
            raise Uncovered("that is faster than XLA's")
        call = self.plan(*ctx.avals_in, **options)
        target = self.target.full_name(self.library.name)
        if not is_partitioned(ctx):
            return emit(ctx, target, call, operands)
        weights, first = self.weights(**params), cast(ShapedArray, ctx.avals_in[0])
        may_choose = params["implementation"] is None and not call.gathers
        if may_choose and may_be_sharded(ctx, call.core(first), weights):
            raise Uncovered("that is sure not to gather an operand")
        if not weights.operands and call.is_splittable(ctx):
            return emit(ctx, target, call, operands)
        per_shard = partial(self.bind, **params)
        return lower_broadcasting(ctx, per_shard, operands, call.core(first), weights)
