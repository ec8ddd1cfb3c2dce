"""`check_op`: runs an op beside its formula, and reports every way in which they differ."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxkern._core.arguments import check_choice
from jaxkern._core.derivatives import is_inexact
from jaxkern._core.library import TARGET_NAMES
from jaxkern.extend.independence import by_halves
from jaxkern.extend.op import Op
from jaxkern.extend.transforms import PROGRAMS, Function, Program, Subject

CHECKS = ["eager", "independent axes", *PROGRAMS]

_RESHARDING = re.compile("all-gather|all-to-all|collective-permute")
# A CPU would spend longer on optimising the expected values' program than on running it.
_UNOPTIMISED = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}


def check_op(
    op: Callable[..., Any],
    args: Sequence[ArrayLike],
    kwargs: Mapping[str, Any] | None = None,
    *,
    weights: Collection[int] | None = None,
    tolerance: float | None = None,
    checks: Collection[str] | None = None,
) -> dict[str, set[str]]:
    """Compares an op's kernels with its formula under every transform, on JAX's default device.

    It raises an AssertionError that names each check that fails, and says what differs there. The
    meshes have as many of that platform's devices as divide the first axis, up to four.

    Args:
        op: An `Op`, or any function that takes `implementation=`.
        args: Its arrays. The first axis of the first must be independent.
        kwargs: Its attributes. Unless they include `implementation`, that is "ffi", and on an
            Auto mesh None.
        weights: The positions in `args` of the arrays that lack that axis. By default they are an
            `Op`'s own weights, or else the arrays whose first axis has another size.
        tolerance: The largest error, as a share of an array's largest expected value. The default
            is 1e-4, or four times the epsilon of a narrower dtype among the arrays and results.
        checks: Some of the result's keys, to run only those.

    Returns:
        For each check, the custom calls in its compiled program.

    >>> import jaxkern
    >>> check_op(jaxkern.geglu, [jnp.linspace(-2, 2, 24).reshape(4, 6)], checks=["jit"])
    {'jit': {'jaxkern_glu_v1'}}
    """
    __tracebackhide__ = True
    for name in (checks := CHECKS if checks is None else checks):
        check_choice("each of checks", name, CHECKS)
    if not isinstance(args, tuple | list) or not args or not np.ndim(args[0]):
        raise ValueError("args must be a list of the op's arrays, the first with a batch axis")
    arrays, kwargs = list(map(jnp.asarray, args)), dict(kwargs or {})
    if weights is None:
        unlike = [n for n, array in enumerate(arrays) if array.shape[:1] != arrays[0].shape[:1]]
        weights = op._weights if isinstance(op, Op) else unlike

    formula = partial(op, **{**kwargs, "implementation": "xla"})
    subject = Subject(formula, arrays, weights)
    if tolerance is None:
        floats = [*subject.floats, *subject.cotangents]
        tolerance = max([1e-4, *(4 * float(jnp.finfo(array.dtype).eps) for array in floats)])

    calls, failures = {}, []
    for name in checks:
        ours = partial(op, **{"implementation": None if name == "Auto mesh" else "ffi", **kwargs})
        try:
            calls[name] = _check(name, subject, ours, formula, tolerance)
        except Exception as error:
            failures.append((name, error))
    if failures:
        raise AssertionError(_report(failures, len(checks))) from failures[0][1]
    return calls


def _check(
    name: str, subject: Subject, ours: Function, formula: Function, tolerance: float
) -> set[str]:
    if name == "eager":
        expected = _expected(Program(subject.value_and_gradient, subject.arrays), formula)
        _compare(subject.value_and_gradient(ours, *subject.arrays), expected, tolerance)
        return set()
    if name == "independent axes":
        differentiated = partial(subject.value_and_gradient, ours)
        for label, joined, whole in by_halves(differentiated, subject.arrays):
            _compare({f"{label}: result": joined}, {f"{label}: result": whole}, tolerance)
        return set()

    program = PROGRAMS[name](subject)
    text, actual = _run(program, ours)
    _compare(actual, _expected(program.unsharded or program, formula), tolerance)
    if (moves := set(_RESHARDING.findall(text))) and (
        extra := moves.difference(_RESHARDING.findall(_run(program, formula)[0]))
    ):
        raise AssertionError(f"it moves data by {min(extra)}, which the formula does not")
    return TARGET_NAMES.intersection(re.findall(r'custom_call_target="(\w+)"', text))


def _run(program: Program, op: Function, options: Any = None) -> tuple[str, Any]:
    with jax.set_mesh(program.mesh) if program.mesh else nullcontext():
        compiled = jax.jit(partial(program.run, op)).lower(*program.arrays).compile(options)
        return compiled.as_text() or "", jax.device_get(compiled(*program.arrays))


def _expected(program: Program, formula: Function) -> Any:
    return _run(program, formula, _UNOPTIMISED if jax.default_backend() == "cpu" else None)[1]


def _compare(actual: dict[str, Any], expected: dict[str, Any], tolerance: float) -> None:
    problems = []
    for part in expected:
        ours, wanted = (jax.tree.leaves(each[part]) for each in (actual, expected))
        for index, (a, e) in enumerate(zip(ours, wanted, strict=True)):
            if problem := _difference(np.asarray(a), np.asarray(e), tolerance):
                problems.append(f"{part} {index} {problem}" if wanted[1:] else f"{part} {problem}")
    if problems:
        raise AssertionError(", and ".join(problems[:2]))


def _difference(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> str | None:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return f"is {actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
    if is_inexact(expected):
        a, e = (x.astype(complex if x.dtype.kind == "c" else float) for x in (actual, expected))
        allowed = tolerance * abs(e[np.isfinite(e)]).max(initial=0)
        wrong = ~np.isclose(a, e, rtol=0, atol=allowed, equal_nan=True)
    else:
        wrong = actual != expected
    if not wrong.any():
        return None
    at = tuple(np.argwhere(wrong)[0].tolist())
    return (
        f"differs in {wrong.sum()} of {wrong.size} elements, first at {list(at)}: "
        f"{actual[at].item():.6g} for {expected[at].item():.6g}"
    )


def _report(failures: Sequence[tuple[str, Exception]], count: int) -> str:
    lines = [f"The op fails {len(failures)} of {count} checks against its formula."]
    for name, error in failures:
        kind = "" if type(error) is AssertionError else f"{type(error).__name__}: "
        lines.append(f"- {name}: {kind}{str(error).partition(chr(10))[0]}")
    return "\n".join(lines)
