"""`jaxkern bench --losses`: the rows in which the default is slower than plain JAX."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from jaxkern.bench.case import Case
from jaxkern.bench.runner import Result
from jaxkern.bench.timer import on_gpu

MARGIN = 1.1
CPU_JITTER = 100  # µs: one program's wall time differs by up to this, as its threads wake up
TRIES = 3  # a row must lose in each, since a shared host moves short times by more than the margin

Rows = Sequence[tuple[str, Case]]


def measure(rows: Rows, run: Callable[[Rows], Sequence[Result]]) -> list[Result]:
    """With `implementation=None`. Each result is that of its row's last try."""
    rows = [(op, replace(case, implementation=None)) for op, case in rows]
    results = list(run(rows))
    for _ in range(TRIES - 1):
        losing = [n for n, result in enumerate(results) if loses(result) and result.correct]
        for n, result in zip(losing, run([rows[n] for n in losing]), strict=True):
            results[n] = result
    return results


def loses(result: Result) -> bool:
    return result.ours > max(MARGIN * result.xla, 0 if on_gpu() else result.xla + CPU_JITTER)


def describe(rows: Rows, results: Sequence[Result]) -> Iterator[str]:
    lost = [(case, r) for (_, case), r in zip(rows, results, strict=True) if loses(r)]
    count = f"{len(lost)} of {len(rows)} rows"
    yield f"The default is over {MARGIN - 1:.0%} slower than plain JAX in {count}."
    for case, r in lost:
        reason = f"for {case.gain}" if case.gain else "FOR NOTHING"
        yield f"{r.op}: {r.case}, {r.mode}, {r.dtype}: {r.ours / r.xla:.2f} times as long, {reason}"


def are_justified(rows: Rows, results: Sequence[Result]) -> bool:
    return all(case.gain or not loses(r) for (_, case), r in zip(rows, results, strict=True))
