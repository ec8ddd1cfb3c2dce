"""The primitive factory: eager calls, `vmap`, `shard_map`, and the choice of kernel or formula."""

import warnings
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from typing import Any, Literal

import jax
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir, xla

from jaxkern._core.arguments import check_choice
from jaxkern._core.custom_call import CustomCall, Uncovered, emit, is_partitioned
from jaxkern._core.explicit_mesh import lower_per_shard
from jaxkern._core.library import LIBRARIES

Implementation = Literal["ffi", "xla"] | None
Formula = Callable[..., Sequence[Array]]


class Kernel(Primitive):
    """A primitive that lowers to the native kernel of the same name, or else to `formula`.

    `formula` takes the operands, `results` and `plan` take their types, and all three take the
    primitive's parameters by keyword. Axes in parameters count from the end.

    Args:
        formula: The same results in plain JAX, as a list.
        results: Their types.
        plan: The custom call. It may raise `Uncovered`.
        shared: The operands that the kernel broadcasts along leading axes of size 1. `vmap` does
            not copy these.
    """

    multiple_results = True

    def __init__(
        self,
        name: str,
        *,
        formula: Formula,
        results: Callable[..., Sequence[ShapedArray]],
        plan: Callable[..., CustomCall],
        shared: Collection[int] = (),
    ) -> None:
        super().__init__(name)
        self.formula, self.results, self.plan, self.shared = formula, results, plan, shared
        self.def_impl(partial(xla.apply_primitive, self))
        self.def_abstract_eval(self._evaluate_types)
        batching.fancy_primitive_batchers[self] = self._batch
        mlir.register_lowering(self, partial(self._lower, None))
        # A cached rule would not see the real operands, and so whether they are donated.
        for platform in LIBRARIES:
            mlir.register_lowering(
                self, partial(self._lower, platform), platform=platform, cacheable=False
            )

    def __call__(
        self,
        *operands: Array,
        implementation: Implementation,
        uncovered: str | None = None,
        **params: Any,
    ) -> Sequence[Array]:
        """Applies the op as `implementation` asks. `uncovered` names what has no kernel, if any."""
        check_choice("implementation", implementation, (None, "ffi", "xla"))
        if uncovered and implementation == "ffi":
            raise self._no_kernel(f"for {uncovered}")
        if uncovered or implementation == "xla":
            return self.formula(*operands, **params)
        return self.bind(*_vary_alike(operands), implementation=implementation, **params)

    def _no_kernel(self, why: str) -> NotImplementedError:
        return NotImplementedError(
            f"jaxkern has no {self.name} kernel {why}. implementation=None runs plain JAX instead."
        )

    def _evaluate_types(
        self, *operands: ShapedArray, implementation: Implementation, **params: Any
    ) -> list[ShapedArray]:
        return list(self.results(*operands, **params))

    def _batch(
        self, vmap: Any, operands: Sequence[Array], dims: Sequence[int | None], /, **params: Any
    ) -> tuple[Sequence[Array], list[int | None]]:
        """The mapped axis becomes one more leading axis."""
        mapped = any(dim is not None for dim in dims)
        if mapped:
            operands = [
                operand[None]
                if dim is None and index in self.shared
                else batching.bdim_at_front(
                    operand, dim, vmap.size, mesh_axis=vmap.explicit_mesh_axis
                )
                for index, (operand, dim) in enumerate(zip(operands, dims, strict=True))
            ]
        results = self.bind(*operands, **params)
        return results, [0 if mapped else None] * len(results)

    def _lower(
        self,
        platform: str | None,
        ctx: mlir.LoweringRuleContext,
        *operands: Any,
        implementation: Implementation,
        **params: Any,
    ) -> Any:
        try:
            self._check_built(platform, warn=implementation is None)
            call = self.plan(*ctx.avals_in, **params)
            if call.is_splittable(ctx) or not is_partitioned(ctx):
                return emit(ctx, self.name, call, operands)
            bind = partial(self.bind, implementation=implementation, **params)
            return lower_per_shard(ctx, call, bind, operands)
        except Uncovered as why:
            if implementation == "ffi":
                raise self._no_kernel(str(why)) from None
        return mlir.lower_fun(self.formula, multiple_results=True)(ctx, *operands, **params)

    def _check_built(self, platform: str | None, *, warn: bool) -> None:
        if platform is None:
            raise Uncovered("for this platform, only for CPU and CUDA")
        if not LIBRARIES[platform].kernels:
            why = f"for {platform}: {LIBRARIES[platform].status}"
            if warn:
                _warn_once(f"jaxkern falls back to plain JAX, having no kernels {why}")
            raise Uncovered(why)


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _vary_alike(operands: Sequence[Array]) -> list[Array]:
    """Inside `shard_map`, the transpose of this cast sums a replicated operand's gradient."""
    varying = [jax.typeof(operand).manual_axis_type.varying for operand in operands]
    union = frozenset().union(*varying)
    return [
        lax.pcast(operand, tuple(sorted(union - axes, key=str)), to="varying")
        if union - axes
        else operand
        for operand, axes in zip(operands, varying, strict=True)
    ]
