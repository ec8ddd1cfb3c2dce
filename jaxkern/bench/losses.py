"""`jaxkern bench --losses`: the rows in which the default is slower than plain JAX."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from jaxkern.bench.case import Case
from jaxkern.bench.runner import Result
from jaxkern.bench.timer import on_gpu

MARGIN = 1.1
CPU_JITTER = 100  # µs: one program's wall time differs by up to this, as its threads wake up
TRIES = 3  # a row must lose in each, since a shared host moves short times by more than the margin

LEAST_RESIZED = 16  # a smaller size, such as one channel or one token, is what a row is about
SPREAD = 0.2  # a neighbour's sizes are within this share of its row's

Rows = list[tuple[str, Case]]


def with_neighbours(rows: Rows, seed: int) -> Rows:
    """Follows each product and convolution with one of sizes that no tile or rule was fitted to.

    They are all odd, which needs padding, or all multiples of 8 but not of 16, which needs none
    but starts every second 16-bit row in the middle of a sector of memory.
    """

    def neighbour(case: Case) -> Iterator[Case]:
        rng = random.Random(f"{seed} {case.label} {case.mode} {case.dtype}")
        unit = rng.choice([1, 8])

        def resize(size: int) -> int:
            near = int(size * rng.uniform(1 - SPREAD, 1 + SPREAD))
            return size if size < LEAST_RESIZED else (near // unit | 1) * unit

        if case.resized and case.implementation != "xla":
            other = case.resized(resize)
            yield replace(other, label=f"neighbour: {other.label}")

    return [(op, each) for op, case in rows for each in (case, *neighbour(case))]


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
