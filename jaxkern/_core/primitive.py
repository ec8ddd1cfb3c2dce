"""The base of all our primitives: eager calls, `vmap`, and the choice of kernel or formula."""

import warnings
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from typing import Any, Literal, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxkern._core import routes
from jaxkern._core.arguments import check_implementation
from jaxkern._core.custom_call import Uncovered
from jaxkern._core.library import JAXKERN, Library
from jaxkern._core.manifest import Target
from jaxkern._core.partitioning import is_partitioned
from jaxkern._core.platforms import Hardware, is_offloaded, local_gpus, lower_per_platform

Implementation = Literal["ffi", "xla"] | None
Formula = Callable[..., Sequence[Array]]
Results = Callable[..., Sequence[ShapedArray]]
Context = mlir.LoweringRuleContext

EVERYWHERE, CUDA_ALONE = ("cpu", "cuda"), ("cuda",)

# While this is set, an op is traced as one equation even if it must run as its formula. A transform
# that needs to know what each op is sets it.
KEEPS_OPS = jax.make_user_context(False)


class KernelPrimitive(Primitive):
    """A primitive that lowers to the native kernel of the same name, or else to `formula`.

    `lower` decides between the two for every op. A subclass says when its kernel `pays`, and how to
    call it on one device and on a mesh.

    Args:
        formula: Takes the operands and, by keyword, the parameters. Returns the results as a list.
        results: The same for their types.
        version: Of the kernel's calling convention. None if there is only the formula.
        platforms: Those where the kernel should be, so that its absence is worth a warning.
    """

    multiple_results = True

    def __init__(
        self,
        name: str,
        *,
        formula: Formula,
        results: Results,
        version: int | None = 1,
        library: Library = JAXKERN,
        platforms: Collection[str] = EVERYWHERE,
    ) -> None:
        super().__init__(name)
        self.formula, self.has_kernel = formula, version is not None
        self.target, self.library, self.platforms = Target(name, version or 0), library, platforms
        self.target_name = self.target.full_name(library.name)
        self.def_impl(partial(xla.apply_primitive, self))
        self.def_abstract_eval(lambda *avals, implementation, **params: results(*avals, **params))
        batching.fancy_primitive_batchers[self] = self._batch
        ad.primitive_transposes[self] = self.transpose_formula
        # A cached rule would not see where the operands come from, such as a donated argument.
        mlir.register_lowering(self, self._lower_per_platform, cacheable=False)

    def __call__(
        self,
        *operands: Array,
        implementation: Implementation,
        uncovered: str | None = None,
        **params: Any,
    ) -> Sequence[Array]:
        """Applies the op as `implementation` asks. `uncovered` names what has no kernel, if any."""
        check_implementation(implementation)
        if uncovered and implementation == "ffi":
            raise self._no_kernel(f"for {uncovered}")
        if uncovered or implementation == "xla":
            routes.note_formula(f"there is no kernel for {uncovered}" if uncovered else "as asked")
            if not KEEPS_OPS.value:
                return self.formula(*operands, **params)
            implementation = "xla"
        return self.bind(*vary_alike(operands), implementation=implementation, **params)

    def batch(
        self, vmap: Any, operands: Sequence[Array], dims: Sequence[int | None], /, **params: Any
    ) -> Sequence[Array]:
        """The results, with the mapped axis first. At least one operand is mapped."""
        raise NotImplementedError

    def batch_apart(
        self,
        operands: Sequence[Array],
        dims: Sequence[int | None],
        *,
        implementation: Implementation,
        **params: Any,
    ) -> Sequence[Array]:
        """Runs the kernel once for each entry. Given the choice, the formula is likely faster."""
        if implementation is None or not self.has_kernel:
            return jax.vmap(partial(self.formula, **params), tuple(dims))(*operands)

        def one(entry: dict[int, Array]) -> Sequence[Array]:
            merged = (entry.get(index, operand) for index, operand in enumerate(operands))
            return self.bind(*merged, implementation=implementation, **params)

        mapped = [(index, dim) for index, dim in enumerate(dims) if dim is not None]
        return lax.map(one, {n: jnp.moveaxis(operands[n], dim, 0) for n, dim in mapped})

    def pays(self, hardware: Hardware, /, *avals: ShapedArray, **params: Any) -> bool:
        """Whether `implementation=None` should take the kernel."""
        return True

    def rival(self, hardware: Hardware, /, *avals: ShapedArray, **params: Any) -> Formula:
        """What runs where the kernel does not pay. It must be as exact."""
        return self.formula

    def substitute(
        self, hardware: Hardware, /, *avals: ShapedArray, implementation: Any, **params: Any
    ) -> Formula | None:
        """A function of the operands that should run though the hardware has the kernel, if any."""
        if implementation is None and not self.pays(hardware, *avals, **params):
            return partial(self.rival(hardware, *avals, **params), **params)
        return None

    def call(self, hardware: Hardware, /, *operands: Array, **params: Any) -> Sequence[Array]:
        """The kernel on one device's arrays, with any rearranging that it needs."""
        raise NotImplementedError

    def lower_local(
        self, hardware: Hardware, ctx: Context, operands: Sequence[Any], /, **params: Any
    ) -> Any:
        """Emits `call`. Override it to look at where the operands come from."""
        return lower_function(ctx, partial(self.call, hardware, **params), operands)

    def lower_sharded(
        self, hardware: Hardware, ctx: Context, operands: Sequence[Any], /, **params: Any
    ) -> Any:
        """Emits the kernel in a program that XLA will split over devices. Here `params` include
        `implementation`."""
        raise NotImplementedError

    def lower(
        self,
        platform: str,
        ctx: Context,
        operands: Sequence[Any],
        /,
        *,
        implementation: Implementation,
        **params: Any,
    ) -> Any:
        """Any step may raise `Uncovered`, as long as it has emitted nothing."""
        avals = cast(Sequence[ShapedArray], ctx.avals_in)
        try:
            if self.has_kernel and implementation != "xla":
                hardware = self._find_hardware(platform, ctx, warn=implementation is None)
                all_params = {**params, "implementation": implementation}
                if substitute := self.substitute(hardware, *avals, **all_params):
                    routes.note_formula("XLA is as fast at these sizes, on this device")
                    return lower_function(ctx, substitute, operands)
                if is_partitioned(ctx):
                    return self.lower_sharded(hardware, ctx, operands, **all_params)
                return self.lower_local(hardware, ctx, operands, **params)
        except Uncovered as why:
            if implementation == "ffi":
                raise self._no_kernel(str(why)) from None
            routes.note_formula(f"there is no kernel {why}")
        return lower_function(ctx, partial(self.formula, **params), operands)

    def transpose_formula(
        self,
        cotangents: Sequence[Any],
        *operands: Any,
        implementation: Implementation,
        **params: Any,
    ) -> list[Any]:
        """What plain JAX makes of `linear_transpose`, where no kernel is the transpose."""
        wanted = [n for n, operand in enumerate(operands) if ad.is_undefined_primal(operand)]

        def restricted(chosen: dict[int, Array]) -> Sequence[Array]:
            return self.formula(*(chosen.get(n, v) for n, v in enumerate(operands)), **params)

        transposed = jax.linear_transpose(restricted, {n: operands[n].aval for n in wanted})
        (results,) = transposed(list(map(ad.instantiate_zeros, cotangents)))
        return [results.get(n) for n in range(len(operands))]

    def _batch(
        self, vmap: Any, operands: Sequence[Array], dims: Sequence[int | None], /, **params: Any
    ) -> tuple[Sequence[Array], list[int | None]]:
        mapped = any(dim is not None for dim in dims)
        results = (
            self.batch(vmap, operands, dims, **params) if mapped else self.bind(*operands, **params)
        )
        return results, [0 if mapped else None] * len(results)

    def _lower_per_platform(self, ctx: Context, /, *operands: Any, **params: Any) -> Any:
        routes.note_scope(ctx.name_stack)
        return lower_per_platform(ctx, lambda name, ctx: self.lower(name, ctx, operands, **params))

    def _find_hardware(self, platform: str, ctx: Context, *, warn: bool) -> Hardware:
        if platform == "cuda" and is_offloaded(ctx):
            raise Uncovered("for the part of a GPU's program that is offloaded to the host")
        return self.hardware(platform, local_gpus(ctx) if platform == "cuda" else [], warn=warn)

    def hardware(self, platform: str, gpus: Sequence[Any], *, warn: bool) -> Hardware:
        """Raises `Uncovered` unless the library has the kernel for it."""
        if platform not in self.library.binaries:
            raise Uncovered("for this platform, only for CPU and CUDA")
        binary = self.library.binaries[platform]
        obstacle = binary.obstacle(gpus)
        if not obstacle and self.target in binary.targets:
            return Hardware.of(platform, gpus, binary.runs_sm90(gpus))
        if platform not in self.platforms:
            raise Uncovered(f"for {platform}, where it is left to XLA")
        obstacle = obstacle or binary.lack(self.target)
        if warn:
            _warn_once(f"{self.library.name} falls back to plain JAX for {platform}: {obstacle}")
        raise Uncovered(f"for {platform}: {obstacle}")

    def _no_kernel(self, why: str) -> NotImplementedError:
        return NotImplementedError(
            f"{self.library.name} has no {self.name} kernel {why}. "
            "implementation=None runs plain JAX instead."
        )


def lower_function(ctx: Context, f: Formula, operands: Sequence[Any]) -> Any:
    """Emits a JAX function in the equation's place."""
    return mlir.lower_fun(f, multiple_results=True)(ctx, *operands)


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def vary_alike(operands: Sequence[Array]) -> list[Array]:
    """Inside `shard_map`, the transpose of this cast sums a replicated operand's gradient."""
    varying = [jax.typeof(operand).manual_axis_type.varying for operand in operands]
    union = frozenset().union(*varying)
    return [
        lax.pcast(operand, tuple(sorted(union - axes, key=str)), to="varying")
        if union - axes
        else operand
        for operand, axes in zip(operands, varying, strict=True)
    ]
