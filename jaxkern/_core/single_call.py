"""Row-wise ops whose operands go to one custom call as they are."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
from jax import Array
from jax.core import ShapedArray

from jaxkern._core.core_axes import Core, Weights
from jaxkern._core.custom_call import CustomCall, call_target, emit
from jaxkern._core.platforms import Hardware
from jaxkern._core.primitive import Context, Formula, Implementation, Results
from jaxkern._core.rowwise import RowwisePrimitive, check_core_is_whole


def off_cpu(platform: str, *_: Any, **__: Any) -> bool:
    """`pays`, for a kernel that only moves data. On a CPU, XLA's own loops do that as fast."""
    return platform != "cpu"


class SingleCallPrimitive(RowwisePrimitive):
    """It is described by functions, and needs no subclass.

    Args:
        plan: Takes the operands' types and the parameters, and returns the custom call. It may
            raise `Uncovered`.
        weights: Takes the parameters, and says which arrays belong to all rows at once.
        pays: Takes the platform, then what `plan` takes.
        source: The rest of `KernelPrimitive`'s arguments.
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
        self.plan, self.shared = plan, shared
        self._results, self._weights, self._pays = results, weights, pays

    def core(self, *avals: ShapedArray, **params: Any) -> Core:
        return self.plan(*avals, **params).core(avals[0])

    def weights(self, **params: Any) -> Weights:
        return self._weights(**params)

    def pays(self, hardware: Hardware, /, *avals: ShapedArray, **params: Any) -> bool:
        return self._pays(hardware.platform, *avals, **params)

    def call(self, hardware: Hardware, /, *operands: Array, **params: Any) -> Sequence[Array]:
        avals = list(map(jax.typeof, operands))
        call, results = self.plan(*avals, **params), self._results(*avals, **params)
        types = [*results, *call.workspaces]
        return call_target(self.target_name, types, *operands, **call.attributes)[: len(results)]

    def lower_local(
        self, hardware: Hardware, ctx: Context, operands: Sequence[Any], /, **params: Any
    ) -> Any:
        return emit(ctx, self.target_name, self.plan(*ctx.avals_in, **params), operands)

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
        """XLA itself splits a call whose arrays all split alike."""
        avals: Any = ctx.avals_in
        call, weights = self.plan(*avals, **params), self.weights(**params)
        if weights.operands or not call.is_splittable(ctx):
            return super().lower_sharded(
                hardware, ctx, operands, implementation=implementation, **params
            )
        if implementation is None and not call.gathers:
            check_core_is_whole(ctx, call.core(avals[0]), weights)
        return emit(ctx, self.target_name, call, operands)
