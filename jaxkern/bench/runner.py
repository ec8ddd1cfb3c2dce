"""Compiles, checks and times cases."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxkern.bench.case import Case, Input
from jaxkern.bench.timer import median_microseconds, on_gpu


@dataclass(frozen=True)
class Result:
    """One measured row. Times are in microseconds.

    Attributes:
        route: Whether our program holds a "kernel" or only the "formula".
        floor: The time of the case's memory traffic, at the rate of a copy in the same run.
        error: The largest difference from the formula, over the formula's largest value.
        temporary_bytes: What XLA allocates for our program besides its inputs and results.
        peak_bytes: With its inputs and results.
    """

    op: str
    case: str
    mode: str
    dtype: str
    route: str
    ours: float
    xla: float
    floor: float | None
    error: float
    temporary_bytes: int
    peak_bytes: int
    xla_peak_bytes: int
    audio_seconds: float | None
    correct: bool


def run(cases: Sequence[tuple[str, Case]], advance: Callable[[], None]) -> Iterator[Result]:
    """Measures each (op, case). Calls `advance` twice for each: once compiled, and once timed."""

    def compile_case(case: Case) -> tuple[Any, ...]:
        structs = case.structs()
        implementation = case.implementation if on_gpu() or case.has_cpu_kernel else None
        ours = case.program(implementation).lower(*structs)
        xla = case.baseline_program().lower(*structs)
        compare = jax.jit(_relative_error).lower(ours.out_info, ours.out_info)
        programs = [lowered.compile() for lowered in (ours, xla, compare)]
        formula = programs[1]
        if case.baseline:  # which rounds more often, and is no reference
            formula = case.program("xla").lower(*structs).compile()
        advance()
        return *programs, formula

    # All compilation comes first, because XLA autotunes on the device.
    for _, case in cases:
        if on_gpu() and case.audio_seconds:
            # Other threads would disturb its choice among cuDNN's kernels, which it then keeps.
            case.program("xla").lower(*case.structs()).compile()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        compiled = list(pool.map(compile_case, [case for _, case in cases]))
    for (op, case), programs in zip(cases, compiled, strict=True):
        yield _measure(op, case, *programs)
        advance()


def _measure(op: str, case: Case, ours: Any, xla: Any, compare: Any, formula: Any) -> Result:
    arguments = [argument.sample(seed) for seed, argument in enumerate(case.arguments())]
    error = float(compare(ours(*arguments), formula(*arguments)))
    arrays = jax.tree.leaves((arguments, ours.out_info))
    largest = max(array.size * array.dtype.itemsize for array in arrays)
    probe = Input((largest // jnp.dtype(case.copy_dtype).itemsize,), case.copy_dtype).sample(0)
    times = median_microseconds(
        [(ours, arguments), (xla, arguments), (_copy, [probe])], wall=case.audio_seconds is not None
    )
    return Result(
        op=op,
        case=case.label,
        mode=case.mode,
        dtype=case.dtype,
        route="kernel" if 'custom_call_target="jaxkern_' in ours.as_text() else "formula",
        ours=times[0],
        xla=times[1],
        floor=case.traffic and times[2] * case.traffic / (2 * largest),
        error=error,
        temporary_bytes=ours.memory_analysis().temp_size_in_bytes,
        peak_bytes=_peak_bytes(ours),
        xla_peak_bytes=_peak_bytes(xla),
        audio_seconds=case.audio_seconds,
        # Allows for sums in another order and, in 16 bits, for rounding the other way.
        correct=error <= max(case.tolerance, 1e-4, 2 * float(jnp.finfo(case.dtype).eps)),
    )


def _peak_bytes(program: Any) -> int:
    memory = program.memory_analysis()
    return memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes


@jax.jit
def _copy(x: Array) -> Array:
    return -x


def _relative_error(actual: Any, expected: Any) -> Array:
    def one(a: Array, b: Array) -> Array:
        a, b = (x.astype(jnp.promote_types(x.dtype, jnp.float32)) for x in (a, b))
        # XLA's max does not reliably keep a NaN.
        error = jnp.nan_to_num(abs(a - b), nan=jnp.inf).max()
        return jnp.where(error == 0, 0, error / abs(b).max())

    return jnp.stack(jax.tree.leaves(jax.tree.map(one, actual, expected))).max()
