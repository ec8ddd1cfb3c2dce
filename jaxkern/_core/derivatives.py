"""Derivative rules that keep both modes of differentiation inside fused kernels.

A non-linear op f is three primitives, where J is its Jacobian at the primal operands:

    primal     f(*primals)
    tangent    J @ tangents        the primal's JVP; its transpose is the cotangent
    cotangent  J.T @ cotangents    its transpose is the tangent again

Only the primals are kept as residuals. The parameter `live` has a flag for each primal, and says
which tangents come in or which cotangents go out, so zeros are never built. The derivatives of
J itself, which only second order needs, come from the formula.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import jax
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import ad, partial_eval

from jaxkern._core.custom_call import CustomCall
from jaxkern._core.explicit_mesh import Weights
from jaxkern._core.kernel import Kernel
from jaxkern._core.primitive import Formula, Operation

Mask = tuple[bool, ...]


def nonlinear(
    name: str,
    *,
    formula: Formula,
    results: Callable[..., Sequence[ShapedArray]],
    plan: Callable[..., CustomCall],
    cotangent_workspaces: Callable[..., Sequence[ShapedArray]] = lambda *_, **__: (),
    weights: Collection[int] = (),
    versions: tuple[int, int, int] = (1, 1, 1),
) -> Kernel:
    """Defines the kernels `name`, `name_tangent` and `name_cotangent` of an op with float results.

    The arguments are `Kernel`'s and describe the primal. `cotangent_workspaces` also takes `live`.
    `weights` are the operands that all rows share: the cotangent kernel sums theirs over the rows.
    `versions` has one for each kernel.
    """

    def tangent_formula(*operands: Array, live: Mask, **params: Any) -> Sequence[Array]:
        primals, tangents = operands[: len(live)], operands[len(live) :]
        return _jvp_in(live, partial(formula, **params), primals, tangents)

    def cotangent_formula(*operands: Array, live: Mask, **params: Any) -> Sequence[Array]:
        primals, cotangents = operands[: len(live)], operands[len(live) :]
        restricted = _restrict(partial(formula, **params), primals, live)
        return jax.vjp(restricted, *compress(primals, live))[1](list(cotangents))

    def derivative_plan(*avals: ShapedArray, live: Mask, **params: Any) -> CustomCall:
        call = plan(*avals[: len(live)], **params)
        bits = sum(flag << index for index, flag in enumerate(live))
        return replace(call, attributes={**call.attributes, "live": bits})

    def tangent_plan(*avals: ShapedArray, live: Mask, **params: Any) -> CustomCall:
        call = derivative_plan(*avals, live=live, **params)
        tangents = enumerate(compress(range(len(live)), live), len(live))
        repeating = [index for index, primal in tangents if primal in call.may_repeat]
        return replace(call, may_repeat=[*call.may_repeat, *repeating])

    def cotangent_plan(*avals: ShapedArray, live: Mask, **params: Any) -> CustomCall:
        workspaces = cotangent_workspaces(*avals[: len(live)], live=live, **params)
        return replace(derivative_plan(*avals, live=live, **params), workspaces=workspaces)

    def live_weights(live: Mask, start: int = 0) -> list[int]:
        """The weights' positions among the live derivatives."""
        numbered = enumerate(compress(range(len(live)), live), start)
        return [position for position, index in numbered if index in weights]

    primal = Kernel(
        name,
        formula=formula,
        results=results,
        plan=plan,
        weights=lambda **_: Weights(weights),
        version=versions[0],
    )
    tangent = Kernel(
        f"{name}_tangent",
        formula=tangent_formula,
        results=lambda *avals, live, **params: results(*avals[: len(live)], **params),
        plan=tangent_plan,
        weights=lambda live, **_: Weights([*weights, *live_weights(live, len(live))]),
        version=versions[1],
    )
    cotangent = Kernel(
        f"{name}_cotangent",
        formula=cotangent_formula,
        results=lambda *avals, live, **_: [
            a.update(weak_type=False) for a in compress(avals, live)
        ],
        plan=cotangent_plan,
        weights=lambda live, **_: Weights(weights, live_weights(live)),
        version=versions[2],
    )
    ad.primitive_jvps[primal] = partial(_primal_jvp, primal, tangent)
    ad.primitive_jvps[tangent] = partial(_second_order_jvp, tangent, True)
    ad.primitive_jvps[cotangent] = partial(_second_order_jvp, cotangent, False)
    ad.primitive_transposes[tangent] = partial(_transpose_tangent, cotangent)
    ad.primitive_transposes[cotangent] = partial(_transpose_cotangent, tangent)
    partial_eval.dce_rules[cotangent] = _drop_unused_cotangents
    return primal


def nonzero(tangents: Sequence[Any]) -> tuple[Mask, list[Array]]:
    """Which tangents are not symbolic zeros, and those tangents."""
    mask = tuple(type(t) is not ad.Zero and t.dtype != jax.float0 for t in tangents)
    return mask, list(compress(tangents, mask))


def unless_zero(tangent: Any) -> Any:
    return tangent if nonzero([tangent])[1] else None


def jvp_through(
    f: Formula, primals: Sequence[Array], tangents: Sequence[Any], **params: Any
) -> tuple[Any, Any]:
    """A JVP rule that differentiates `f` in the primitive's place."""
    live, present = nonzero(tangents)
    restricted = _restrict(partial(f, **params), primals, live)
    return jax.jvp(restricted, list(compress(primals, live)), present)


def drop_unused_saves(operation: Operation, parameter: str) -> None:
    """Its results after the first are there only if that parameter's field `save` is set."""

    def rule(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
        equation = rest[-1]  # the arguments before it vary with the JAX version
        if any(used) and not any(used[1:]):
            params = {**equation.params, parameter: replace(equation.params[parameter], save=False)}
            equation = equation.replace(outvars=equation.outvars[:1], params=params)
        return [any(used)] * len(equation.invars), equation if any(used) else None

    partial_eval.dce_rules[operation] = rule


def _merge(mask: Mask, chosen: Iterable[Any], others: Iterable[Any]) -> list[Any]:
    """`others`, with `chosen` in turn wherever `mask` is set."""
    remaining = iter(chosen)
    return [next(remaining) if flag else other for flag, other in zip(mask, others, strict=True)]


def _narrow(live: Mask, kept: Iterable[bool]) -> Mask:
    return tuple(_merge(live, kept, live))


def _restrict(f: Formula, operands: Sequence[Array], mask: Mask) -> Formula:
    """`f` as a function of the masked operands alone."""
    return lambda *chosen: f(*_merge(mask, chosen, operands))


def _jvp_in(
    mask: Mask, f: Formula, operands: Sequence[Array], tangents: Sequence[Array]
) -> Sequence[Array]:
    chosen = list(compress(operands, mask))
    return jax.jvp(_restrict(f, operands, mask), chosen, list(tangents))[1]


def _primal_jvp(
    primal: Kernel,
    tangent: Kernel,
    primals: Sequence[Array],
    tangents: Sequence[Any],
    **params: Any,
) -> tuple[Any, Any]:
    live, present = nonzero(tangents)
    return primal.bind(*primals, **params), tangent.bind(*primals, *present, live=live, **params)


def _second_order_jvp(
    kernel: Kernel,
    takes_tangents: bool,
    operands: Sequence[Array],
    tangents: Sequence[Any],
    *,
    live: Mask,
    implementation: str | None,
    **params: Any,
) -> tuple[Any, Any]:
    """The kernel is linear in all but the primals, so that part of its JVP is the kernel again."""
    bind = partial(kernel.bind, *operands[: len(live)], implementation=implementation, **params)
    linear = operands[len(live) :]
    terms = []
    mask, present = nonzero(tangents[: len(live)])
    if present:
        formula = partial(kernel.formula, live=live, **params)
        terms.append(_jvp_in(mask + (False,) * len(linear), formula, operands, present))
    mask, present = nonzero(tangents[len(live) :])
    if present and takes_tangents:
        terms.append(bind(*present, live=_narrow(live, mask)))
    elif present:
        terms.append(bind(*map(ad.instantiate_zeros, tangents[len(live) :]), live=live))
    return bind(*linear, live=live), [sum(rest, first) for first, *rest in zip(*terms, strict=True)]


def _transpose_tangent(
    cotangent: Kernel, cotangents: Sequence[Any], *operands: Any, live: Mask, **params: Any
) -> list[Any]:
    nothing = [None] * len(operands)
    if not nonzero(cotangents)[1]:
        return nothing
    cotangents = list(map(ad.instantiate_zeros, cotangents))
    wanted = tuple(map(ad.is_undefined_primal, operands))
    primals, live = operands[: len(live)], _narrow(live, wanted[len(live) :])
    return _merge(wanted, cotangent.bind(*primals, *cotangents, live=live, **params), nothing)


def _transpose_cotangent(
    tangent: Kernel, cotangents: Sequence[Any], *operands: Any, live: Mask, **params: Any
) -> list[Any]:
    primals = operands[: len(live)]
    mask, present = nonzero(cotangents)
    if not present:
        return [None] * len(operands)
    results = tangent.bind(*primals, *present, live=_narrow(live, mask), **params)
    pairs = zip(operands, [None] * len(primals) + results, strict=True)
    return [result if ad.is_undefined_primal(operand) else None for operand, result in pairs]


def _drop_unused_cotangents(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    equation = rest[-1]  # the arguments before it vary with the JAX version
    if not any(used):
        return [False] * len(equation.invars), None
    params = {**equation.params, "live": _narrow(equation.params["live"], used)}
    outvars = list(compress(equation.outvars, used))
    return [True] * len(equation.invars), equation.replace(outvars=outvars, params=params)
