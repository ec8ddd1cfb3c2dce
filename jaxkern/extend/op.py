"""A function that runs native kernels, and behaves under JAX's transforms as its formula does."""

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.typing import DTypeLike

from jaxkern._core.arguments import as_axis, check_choice
from jaxkern._core.core_axes import Core, without
from jaxkern._core.custom_call import CustomCall
from jaxkern._core.derivatives import Mask, is_inexact, nonlinear
from jaxkern._core.dispatch import jitted
from jaxkern._core.dtypes import KERNEL_FLOATS
from jaxkern._core.library import JAXKERN, Library
from jaxkern._core.manifest import Target
from jaxkern._core.primitive import EVERYWHERE, Implementation
from jaxkern.extend.fingerprint import fingerprint
from jaxkern.extend.signature import Signature

Attributes = tuple[tuple[str, Any], ...]  # hashable, as a primitive's parameters must be


class Op:
    """Joins a formula in plain JAX to the kernels that compute the same.

    The result is called as the formula is, with `implementation=` besides. It works under `jit`,
    `grad`, `jvp`, `vmap`, sharding and export.

    Args:
        formula: It returns an array or a tuple of them. Its positional parameters with no default
            are arrays, which the kernels get in that order. The others are attributes: constants
            that the kernels read by name.
        library: The one that has the targets.
        forward: The kernel for the results.
        backward: The kernel for the gradients. Without one, they come from the formula.
        jvp: The kernel for the results' tangents. Without one, they come from the formula.
        core_axes: The axes of the first array that a kernel needs whole, counted from the end.
            The others are independent, and every array but the weights has them too. It may also
            be the name of an attribute that holds one axis, or None for no axis.
        weights: The names of the arrays that all positions along the independent axes share.
        dtypes: The floating-point types that the kernels take. Others run the formula.
        platforms: Those of "cpu" and "cuda" that should have the kernels. On the other, the
            formula runs with no warning.
    """

    def __init__(
        self,
        formula: Callable[..., Any],
        library: Library,
        *,
        forward: Target | None,
        backward: Target | None = None,
        jvp: Target | None = None,
        core_axes: Sequence[int] | str,
        weights: Collection[str] = (),
        dtypes: Collection[DTypeLike] = KERNEL_FLOATS,
        platforms: Collection[str] = EVERYWHERE,
    ) -> None:
        if not callable(formula):
            raise TypeError(f"formula must be a function, got {formula!r}")
        if not isinstance(library, Library):
            raise TypeError(f"library must be an extend.Library, got {library!r}")
        for name, target in {"forward": forward, "backward": backward, "jvp": jvp}.items():
            if not isinstance(target, Target | None):
                raise TypeError(f"{name} must be an extend.Target or None, got {target!r}")
        for platform in (platforms := _several(platforms)):
            check_choice("each of platforms", platform, EVERYWHERE)

        self._formula, self._signature = formula, Signature(formula)
        self._core_axes = _checked_core_axes(core_axes, self._signature)
        self._weights = _checked_weights(_several(weights), self._signature)
        self._dtypes = _checked_dtypes(_several(dtypes))
        functools.update_wrapper(self, formula, updated=())
        self.__name__ = forward.name if forward else getattr(formula, "__name__", "op").lstrip("_")
        self.__signature__ = self._signature.with_implementation()
        self._primitive = nonlinear(
            self.__name__, [forward, jvp, backward], formula=self._flat_formula,
            results=self._results, plan=self._plan, weights=self._weights, library=library,
            platforms=platforms,
        )  # fmt: skip

        def apply(
            arrays: list[Array], names: Sequence[str], attributes: Any, implementation: Any
        ) -> Any:
            return self._apply(dict(zip(names, arrays, strict=True)), attributes, implementation)

        apply.__name__ = self.__name__
        self._jitted = jitted(arrays=lambda _, arrays: arrays)(apply)

    def __call__(self, *args: Any, implementation: Implementation = None, **kwargs: Any) -> Any:
        """The formula's results, by the kernel with "ffi", by the formula itself with "xla", and
        with None by the kernel wherever it can run."""
        arrays, attributes = self._signature.bind(args, kwargs)
        return self._jitted(list(arrays.values()), list(arrays), attributes, implementation)

    def __deepcopy__(self, memo: Any) -> "Op":
        """Like a function, it never changes. Model libraries copy the layers that hold one."""
        return self

    def __repr__(self) -> str:
        return f"<Op {self.__name__} of {self._primitive.library.name}>"

    def _apply(
        self, arrays: dict[str, Array], attributes: dict[str, Any], implementation: Implementation
    ) -> Array | tuple[Array, ...]:
        if not (operands := list(map(jnp.asarray, arrays.values()))):
            raise TypeError(f"{self.__name__} needs at least one array")
        if isinstance(name := self._core_axes, str) and attributes[name] is not None:
            attributes = {**attributes, name: as_axis(name, attributes[name], operands[0].ndim)}
        self._check_rows(list(zip(arrays, operands, strict=True)), attributes)
        results = self._primitive(
            *operands,
            attributes=tuple(attributes.items()),
            rank=operands[0].ndim,
            implementation=implementation,
            uncovered=self._uncovered(operands, attributes),
        )
        return results[0] if len(results) == 1 else tuple(results)

    def _uncovered(self, operands: Sequence[Array], attributes: dict[str, Any]) -> str | None:
        """Names what the kernels cannot take, if anything."""
        floats = (array.dtype for array in operands if is_inexact(array))
        return next((str(dtype) for dtype in floats if dtype not in self._dtypes), None)

    def _span(self, attributes: dict[str, Any]) -> tuple[int | None, int]:
        """The last core axis, and their number. Any axes between two of them count too."""
        axes = self._core_axes
        if isinstance(axes, str):
            axes = [] if attributes[axes] is None else [attributes[axes]]
        return (max(axes), max(axes) - min(axes) + 1) if axes else (None, 0)

    def _check_rows(self, arrays: Sequence[tuple[str, Array]], attributes: dict[str, Any]) -> None:
        (first_name, first), *others = without(arrays, self._weights)
        core = Core.of(first.ndim, *self._span(attributes))
        if core.before < 0:
            raise ValueError(
                f"{first_name} needs at least {first.ndim - core.before} axes, "
                f"got shape {first.shape}"
            )
        for name, array in others:
            if not _has_rows(array, first, core, may_broadcast=True):
                raise ValueError(
                    f"{name} {array.shape} must have the independent axes of {first_name} "
                    f"{first.shape}, of sizes {core.others(first.shape)}, unless the op lists it "
                    "among its weights"
                )

    def _flat_formula(self, *operands: Array, attributes: Attributes, rank: int) -> list[Array]:
        """`rank` is the first array's as the caller saw it. The formula need take no other, so it
        is mapped over the axes that `vmap` has put in front since."""
        if operands[0].ndim > rank:
            axes = tuple(None if n in self._weights else 0 for n in range(len(operands)))
            entry = functools.partial(self._flat_formula, attributes=attributes, rank=rank)
            return jax.vmap(entry, axes)(*operands)
        results = self._formula(*operands, **dict(attributes))
        flat = list(results) if isinstance(results, tuple | list) else [results]
        if not flat or not all(isinstance(result, Array) for result in flat):
            raise TypeError(
                f"the formula of {self.__name__} must return an array or a tuple of them"
            )
        return flat

    def _results(
        self, *avals: ShapedArray, attributes: Attributes, rank: int
    ) -> Sequence[ShapedArray]:
        formula = functools.partial(self._flat_formula, attributes=attributes, rank=rank)
        traced = jax.make_jaxpr(formula)(*avals)
        if any(isinstance(constant, jax.core.Tracer) for constant in traced.consts):
            raise TypeError(
                f"the formula of {self.__name__} closes over a traced value, which its kernels "
                "cannot see. Pass that as an array: a positional parameter with no default."
            )
        results = [aval.update(weak_type=False) for aval in traced.out_avals]
        core = Core.of(avals[0].ndim, *self._span(dict(attributes)))
        for result in results:
            if not _has_rows(result, avals[0], core, may_broadcast=False):
                raise ValueError(
                    f"{self.__name__} turns shape {avals[0].shape} into {result.shape}, so not all "
                    f"axes outside core_axes={self._core_axes!r} are independent"
                )
        return results

    def _plan(
        self,
        target: Target,
        *avals: ShapedArray,
        attributes: Attributes,
        rank: int,
        live: Mask = (),
    ) -> CustomCall:
        workspaces = []
        if target.workspace:
            scratch = target.workspace(*avals, **dict(attributes))
            if not (hasattr(scratch, "shape") and hasattr(scratch, "dtype")):
                raise TypeError(
                    f"the workspace of {target.name} must return a jax.ShapeDtypeStruct, "
                    f"got {scratch!r}"
                )
            workspaces.append(ShapedArray(scratch.shape, scratch.dtype))
        axis, span = self._span(dict(attributes))
        given = {name: value for name, value in attributes if value is not None}
        if names := self._must_read(avals, attributes, rank, live):
            given["must_read"] = "".join(f"{name} " for name in names)
        return CustomCall(given, axis, workspaces, span=span)

    def _must_read(
        self, avals: Sequence[ShapedArray], attributes: Attributes, rank: int, live: Mask
    ) -> list[str]:
        """The attributes without which a kernel would be wrong: those that have no default, and
        those whose default would give another formula, or for a derivative other gradients."""
        if self._primitive.library is JAXKERN:  # whose formulas have no defaults to compare with
            return []

        @functools.cache
        def program(attributes: Attributes) -> str:
            formula = functools.partial(self._flat_formula, attributes=attributes, rank=rank)
            return fingerprint(formula, avals, live)

        def matters(name: str) -> bool:
            try:
                usual = tuple({**dict(attributes), name: self._signature.default(name)}.items())
                return usual != attributes and program(usual) != program(attributes)
            except Exception:  # there is no default, or it does not even suit these arrays
                return True

        return [name for name, _ in attributes if matters(name)]


def _several(values: Any) -> tuple[Any, ...]:
    """One value stands for a list of it."""
    is_one = isinstance(values, str) or not isinstance(values, Iterable)
    return (values,) if is_one else tuple(values)


def _checked_dtypes(dtypes: Sequence[Any]) -> set[Any]:
    if not any(dtype is None for dtype in dtypes):  # which NumPy would take for float64
        with suppress(TypeError):
            return set(map(jnp.dtype, dtypes))
    raise TypeError(f"dtypes must list dtypes, such as ['float32']; got {list(dtypes)}")


def _checked_core_axes(axes: Any, signature: Signature) -> Sequence[int] | str:
    if isinstance(axes, str):
        if axes not in signature.parameters or axes in signature.arrays:
            raise ValueError(f"core_axes={axes!r} is not an attribute of the formula")
        return axes
    if not isinstance(axes, tuple | list) or not all(type(a) is int and a < 0 for a in axes):
        raise ValueError(
            "core_axes must list negative axes, such as [-1], because vmap adds axes in front; "
            f"got {axes!r}"
        )
    return list(axes)


def _checked_weights(names: Sequence[str], signature: Signature) -> list[int]:
    if unknown := [name for name in names if name not in signature.arrays[1:]]:
        raise ValueError(
            f"weights must be among the formula's arrays after its first, {signature.arrays[1:]}; "
            f"got {unknown[0]!r}"
        )
    return [signature.arrays.index(name) for name in names]


def _has_rows(array: Any, first: Any, core: Core, *, may_broadcast: bool) -> bool:
    sizes = zip(core.others(array.shape), core.others(first.shape), strict=True)
    return array.ndim >= sum(core) and all(n == m or (may_broadcast and n == 1) for n, m in sizes)
