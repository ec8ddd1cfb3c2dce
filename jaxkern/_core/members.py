"""Merges independent calls of one target into one custom call. See ffi_src/ops/members.h."""

from collections.abc import Callable, Collection, Generator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.extend.core import Literal

from jaxkern._core.custom_call import call_p, call_target
from jaxkern._core.parts import PartOf

MAX_MEMBERS = 3


class _Call(NamedTuple):
    target: str
    types: Sequence[Any]
    operands: Sequence[Array]
    attributes: dict[str, Any]


_Run = Generator[_Call, Sequence[Array] | None, list[Array]]


def run_together(
    functions: Sequence[Callable[[], Sequence[Array]]], targets: Collection[str]
) -> list[Array]:
    """All the results of some functions, in order. Only a lowering may call it.

    Each runs up to its next `call_target` of one of the `targets`. Those that then wait for the
    same target share a call, and all go on.
    """
    runs = [_run(jax.make_jaxpr(f)(), targets) for f in functions]
    results: dict[_Run, list[Array]] = {}
    waiting: dict[_Run, _Call] = {}

    def resume(run: _Run, arrays: Sequence[Array] | None) -> None:
        try:
            waiting[run] = run.send(arrays)
        except StopIteration as end:
            results[run] = end.value

    for run in runs:
        resume(run, None)
    while waiting:
        target = next(iter(waiting.values())).target
        calls = {run: waiting.pop(run) for run in list(waiting) if waiting[run].target == target}
        arrays = iter(_call_members(list(calls.values())))
        for run, call in calls.items():
            resume(run, list(islice(arrays, len(call.types))))
    return [array for run in runs for array in results[run]]


def _call_members(calls: Sequence[_Call]) -> list[Array]:
    attributes: dict[str, Any] = calls[0].attributes | {"members": len(calls)}
    for member, call in enumerate(calls[1:], 1):
        first = sum(len(each.operands) for each in calls[:member])
        for name, value in call.attributes.items():
            is_part = type(value) is PartOf
            attributes[f"{member}.{name}"] = PartOf(first + value.operand) if is_part else value
    types = [each for call in calls for each in call.types]
    operands = (each for call in calls for each in call.operands)
    return call_target(calls[0].target, types, *operands, **attributes)


def _run(closed: Any, targets: Collection[str]) -> _Run:
    """Evaluates a jaxpr of no arguments, but yields its calls of the `targets`."""
    values = dict(zip(closed.jaxpr.constvars, closed.consts, strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for eqn in closed.jaxpr.eqns:
        operands, primitive, p = list(map(read, eqn.invars)), eqn.primitive, eqn.params
        if primitive is call_p and p["target"] in targets:
            results: Any = yield _Call(p["target"], p["types"], operands, dict(p["attributes"]))
        else:
            results = primitive.bind(*operands, **primitive.get_bind_params(p))
        results = results if primitive.multiple_results else [results]
        values.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, closed.jaxpr.outvars))
