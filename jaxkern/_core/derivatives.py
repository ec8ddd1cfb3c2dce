"""Derivative rules that keep both modes of differentiation inside fused kernels.

A non-linear op f is three primitives, where J is its Jacobian at the primal operands:

    primal     f(*primals)
    tangent    J @ tangents        the primal's JVP; its transpose is the cotangent
    cotangent  J.T @ cotangents    its transpose is the tangent again

Only the primals are kept as residuals. The parameter `live` has a flag for each primal, and says
which tangents come in or which cotangents go out, so zeros are never built. Integer results have
neither. The derivatives of J itself, which only second order needs, come from the formula.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import ad, partial_eval

from jaxkern._core.core_axes import Weights
from jaxkern._core.custom_call import CustomCall
from jaxkern._core.manifest import Target
from jaxkern._core.primitive import Formula, KernelPrimitive, Results
from jaxkern._core.single_call import SingleCallPrimitive

Mask = tuple[bool, ...]


def nonlinear(
    name: str,
    targets: Sequence[Target | None],
    *,
    formula: Formula,
    results: Results,
    plan: Callable[..., CustomCall],
    weights: Collection[int],
    **source: Any,
) -> SingleCallPrimitive:
    """Defines the three primitives, and returns the primal. They take the other keywords.

    Args:
        targets: The kernel of each, or None where the formula serves.
        plan: Takes a target, the primals' types, the parameters and, for a derivative, `live`.
        weights: The operands that all rows share. The cotangent kernel sums theirs over the rows.
    """

    def derivative_plan(target: Any, *avals: ShapedArray, live: Mask, **params: Any) -> CustomCall:
        call = plan(target, *avals[: len(live)], live=live, **params)
        bits = sum(flag << index for index, flag in enumerate(live))
        return replace(call, attributes={**call.attributes, "live": bits})

    def tangent_plan(*avals: ShapedArray, live: Mask, **params: Any) -> CustomCall:
        call = derivative_plan(targets[1], *avals, live=live, **params)
        tangents = enumerate(compress(range(len(live)), live), len(live))
        repeating = [index for index, primal in tangents if primal in call.may_repeat]
        return replace(call, may_repeat=[*call.may_repeat, *repeating])

    def define(target: Target | None, suffix: str, **rules: Any) -> SingleCallPrimitive:
        if target is None:
            return SingleCallPrimitive(name + suffix, version=None, **rules, **source)
        return SingleCallPrimitive(target.name, version=target.version, **rules, **source)

    primal = define(
        targets[0],
        "",
        formula=formula,
        results=results,
        plan=partial(plan, targets[0]),
        weights=lambda **_: Weights(weights),
    )
    tangent = define(
        targets[1],
        "_tangent",
        formula=partial(tangent_formula, formula),
        results=lambda *avals, live, **params: list(
            filter(is_inexact, results(*avals[: len(live)], **params))
        ),
        plan=tangent_plan,
        weights=lambda live, **_: tangent_weights(weights, live),
    )
    cotangent = define(
        targets[2],
        "_cotangent",
        formula=partial(cotangent_formula, formula),
        results=cotangent_types,
        plan=partial(derivative_plan, targets[2]),
        weights=lambda live, **_: cotangent_weights(weights, live),
    )
    ad.primitive_jvps[primal] = partial(_primal_jvp, primal, tangent)
    link_derivatives(tangent, cotangent)
    return primal


def link_derivatives(tangent: KernelPrimitive, cotangent: KernelPrimitive) -> None:
    """Registers all the rules of those two."""
    ad.primitive_jvps[tangent] = partial(_second_order_jvp, tangent, True)
    ad.primitive_jvps[cotangent] = partial(_second_order_jvp, cotangent, False)
    ad.primitive_transposes[tangent] = partial(_transpose_tangent, cotangent)
    ad.primitive_transposes[cotangent] = partial(_transpose_cotangent, tangent)
    partial_eval.dce_rules[cotangent] = _drop_unused_cotangents


def tangent_formula(formula: Formula, /, *operands: Array, live: Mask, **params: Any) -> Any:
    primals, tangents = operands[: len(live)], operands[len(live) :]
    return _jvp_in(live, partial(_floats_of, formula, **params), primals, tangents)


def cotangent_formula(formula: Formula, /, *operands: Array, live: Mask, **params: Any) -> Any:
    primals, cotangents = operands[: len(live)], operands[len(live) :]
    restricted = restrict(partial(_floats_of, formula, **params), primals, live)
    return jax.vjp(restricted, *compress(primals, live))[1](list(cotangents))


def cotangent_types(*avals: ShapedArray, live: Mask, **_: Any) -> list[ShapedArray]:
    return [aval.update(weak_type=False) for aval in compress(avals, live)]


def tangent_weights(weights: Collection[int], live: Mask) -> Weights:
    """`weights` are positions among the primals. Their tangents are weights too."""
    return Weights([*weights, *_live_positions(weights, live, len(live))])


def cotangent_weights(weights: Collection[int], live: Mask) -> Weights:
    """And their cotangents are sums."""
    return Weights(weights, _live_positions(weights, live, 0))


def _live_positions(primals: Collection[int], live: Mask, start: int) -> list[int]:
    """Of those primals' derivatives, where the live ones are numbered from `start`."""
    numbered = enumerate(compress(range(len(live)), live), start)
    return [position for position, index in numbered if index in primals]


def _floats_of(formula: Formula, /, *primals: Array, **params: Any) -> Sequence[Array]:
    return list(filter(is_inexact, formula(*primals, **params)))


def is_inexact(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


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
    restricted = restrict(partial(f, **params), primals, live)
    return jax.jvp(restricted, list(compress(primals, live)), present)


def drop_unused_saves(primitive: KernelPrimitive, parameter: str) -> None:
    """Its results after the first are there only if that parameter's field `save` is set."""

    def rule(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
        equation = rest[-1]  # the arguments before it vary with the JAX version
        if any(used) and not any(used[1:]):
            params = {**equation.params, parameter: replace(equation.params[parameter], save=False)}
            equation = equation.replace(outvars=equation.outvars[:1], params=params)
        return [any(used)] * len(equation.invars), equation if any(used) else None

    partial_eval.dce_rules[primitive] = rule


def _merge(mask: Mask, chosen: Iterable[Any], others: Iterable[Any]) -> list[Any]:
    """`others`, with `chosen` in turn wherever `mask` is set."""
    remaining = iter(chosen)
    return [next(remaining) if flag else other for flag, other in zip(mask, others, strict=True)]


def _narrow(live: Mask, kept: Iterable[bool]) -> Mask:
    return tuple(_merge(live, kept, live))


def restrict(f: Formula, operands: Sequence[Array], mask: Mask) -> Formula:
    """`f` as a function of the masked operands alone."""
    return lambda *chosen: f(*_merge(mask, chosen, operands))


def _jvp_in(
    mask: Mask, f: Formula, operands: Sequence[Array], tangents: Sequence[Array]
) -> Sequence[Array]:
    chosen = list(compress(operands, mask))
    return jax.jvp(restrict(f, operands, mask), chosen, list(tangents))[1]


def _primal_jvp(
    primal: SingleCallPrimitive,
    tangent: SingleCallPrimitive,
    primals: Sequence[Array],
    tangents: Sequence[Any],
    **params: Any,
) -> tuple[Any, Any]:
    live, present = nonzero(tangents)
    results = primal.bind(*primals, **params)
    zeros = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    if not (present and any(mask := tuple(map(is_inexact, results)))):
        return results, zeros
    return results, _merge(mask, tangent.bind(*primals, *present, live=live, **params), zeros)


def _second_order_jvp(
    kernel: KernelPrimitive,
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
    cotangent: KernelPrimitive,
    cotangents: Sequence[Any],
    *operands: Any,
    live: Mask,
    **params: Any,
) -> list[Any]:
    nothing = [None] * len(operands)
    if not nonzero(cotangents)[1]:
        return nothing
    cotangents = list(map(ad.instantiate_zeros, cotangents))
    wanted = tuple(map(ad.is_undefined_primal, operands))
    primals, live = operands[: len(live)], _narrow(live, wanted[len(live) :])
    return _merge(wanted, cotangent.bind(*primals, *cotangents, live=live, **params), nothing)


def _transpose_cotangent(
    tangent: KernelPrimitive,
    cotangents: Sequence[Any],
    *operands: Any,
    live: Mask,
    **params: Any,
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
