"""Ops that treat all axes but their core alike, and so need no rules for `vmap` or sharding."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

from jax import Array
from jax.core import ShapedArray
from jax.interpreters import batching

from jaxkern._core.auto_mesh import is_auto, lower_with_shard_axis
from jaxkern._core.core_axes import Core, Weights
from jaxkern._core.custom_call import Uncovered
from jaxkern._core.explicit_mesh import lower_broadcasting, may_be_sharded
from jaxkern._core.platforms import Hardware
from jaxkern._core.primitive import Context, Implementation, KernelPrimitive


class RowwisePrimitive(KernelPrimitive):
    """Apart from any weights, its operands and results have the same independent axes. Axes in its
    parameters count from the end.

    Attributes:
        shared: The operands that the kernel broadcasts along leading axes of size 1. `vmap` does
            not copy these.
    """

    shared: Collection[int] = ()

    def core(self, *avals: ShapedArray, **params: Any) -> Core:
        raise NotImplementedError

    def weights(self, **params: Any) -> Weights:
        raise NotImplementedError

    def for_partial_sums(self, **params: Any) -> dict[str, Any]:
        """The parameters for one shard, whose sums will be added to the others'."""
        return params

    def batch(
        self, vmap: Any, operands: Sequence[Array], dims: Sequence[int | None], /, **params: Any
    ) -> Sequence[Array]:
        """The mapped axis joins the rows, unless each entry needs a weight or a sum of its own."""
        weights = self.weights(**params)
        mapped = {index for index, dim in enumerate(dims) if dim is not None}
        if weights.sums or not mapped.isdisjoint(weights.operands):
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

    def lower_sharded(
        self,
        hardware: Hardware,
        ctx: Context,
        operands: Sequence[Any],
        /,
        *,
        implementation: Implementation = None,
        **params: Any,
    ) -> Any:
        avals: Any = ctx.avals_in
        core, weights = self.core(*avals, **params), self.weights(**params)
        local, may_choose = self.for_partial_sums(**params), implementation is None
        if (weights.operands or weights.sums) and is_auto(ctx):
            call = partial(self.call, hardware, **local)
            return lower_with_shard_axis(ctx, call, operands, core, weights, may_choose)
        if may_choose:
            check_core_is_whole(ctx, core, weights)
        per_shard = partial(self.bind, implementation=implementation, **local)
        return lower_broadcasting(ctx, per_shard, operands, core, weights)


def check_core_is_whole(ctx: Context, core: Core, weights: Weights) -> None:
    if may_be_sharded(ctx, core, weights):
        raise Uncovered("that is sure not to gather an operand")
