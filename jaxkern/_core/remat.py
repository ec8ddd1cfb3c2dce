"""Lets `jax.checkpoint`'s policies see a fused op as the JAX primitive that it stands for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array
from jax.ad_checkpoint import Offloadable, Saveable
from jax.extend.core import JaxprEqn, Primitive, Var
from jax.interpreters import partial_eval


@dataclass(frozen=True)
class StandIn:
    """What the policy is asked about, and what is kept if it agrees.

    Attributes:
        primitive, params: Of the equation that plain JAX would have on our first two operands.
        kept: How many of our last results to keep.
        restore: Gives all the results from those.
    """

    primitive: Primitive
    params: dict[str, Any]
    kept: int
    restore: Callable[..., Sequence[Array]]


def checkpoint_as(primitive: Primitive, describe: Callable[..., StandIn]) -> None:
    """`describe` takes the parameters of an equation of `primitive`."""

    def rule(
        policy: Callable[..., Any], unknown: Sequence[bool], present: Sequence[bool], eqn: JaxprEqn
    ) -> tuple[Any, ...]:
        """Returns the forward pass's equation and the backward's, whether each result is unknown
        in the first and present in the second, and the residuals that pass between them."""
        yes, no = [True] * len(eqn.outvars), [False] * len(eqn.outvars)
        inputs = [
            v for v, flag in zip(eqn.invars, present, strict=True) if type(v) is Var and not flag
        ]
        if any(unknown):
            return None, eqn, yes, yes, inputs

        avals = [v.aval for v in eqn.invars]
        verdict = policy(primitive, *avals, **eqn.params)
        if _saves(verdict):
            return eqn, None, no, no, []
        stand_in = describe(**eqn.params)
        if not isinstance(verdict, Offloadable):
            verdict = policy(stand_in.primitive, *avals[:2], **stand_in.params)
        if isinstance(verdict, Offloadable):
            forward, backward = _offloading(eqn, stand_in, verdict)
            return forward, backward, no, yes, backward.invars
        if not _saves(verdict):
            return eqn, eqn, no, yes, inputs
        if (count := len(eqn.outvars) - stand_in.kept) == 0:
            return eqn, None, no, no, []
        kept = eqn.outvars[count:]
        backward = _as_equation(lambda *saved: stand_in.restore(*saved)[:count], kept, eqn)
        backward = backward.replace(outvars=eqn.outvars[:count])
        return eqn, backward, no, yes[:count] + no[count:], kept

    partial_eval.partial_eval_jaxpr_custom_rules[primitive] = rule


def _saves(verdict: Any) -> bool:
    return verdict is True or verdict is Saveable


def _space(memory_kind: str) -> Any:
    return jax.memory.Space.Device if memory_kind == "device" else jax.memory.Space.Host


def _offloading(eqn: JaxprEqn, stand_in: StandIn, how: Offloadable) -> tuple[JaxprEqn, JaxprEqn]:
    def offload(*operands: Array) -> list[Array]:
        results = jax.tree.leaves(eqn.primitive.bind(*operands, **eqn.params))
        return [*results, *jax.device_put(results[-stand_in.kept :], _space(how.dst))]

    def reload(*offloaded: Array) -> Sequence[Array]:
        return stand_in.restore(*jax.device_put(offloaded, _space(how.src)))

    forward = _as_equation(offload, eqn.invars, eqn)
    residuals = forward.outvars[-stand_in.kept :]
    backward = _as_equation(reload, residuals, eqn).replace(outvars=eqn.outvars)
    return forward.replace(outvars=[*eqn.outvars, *residuals]), backward


def _as_equation(f: Callable[..., Any], inputs: Sequence[Any], like: JaxprEqn) -> JaxprEqn:
    """One equation that applies `f` to `inputs`, since a rule may return no more."""
    with like.ctx.manager:
        (eqn,) = jax.make_jaxpr(jax.jit(f))(*(v.aval for v in inputs)).eqns
    return eqn.replace(invars=list(inputs), source_info=like.source_info)
