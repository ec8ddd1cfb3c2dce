"""Results as tables, and the record of what they were measured on."""

import datetime
import platform
from collections.abc import Sequence
from pathlib import Path

import jax
import jaxlib
from rich import box
from rich.table import Table

import jaxkern
from jaxkern._core.library import BINARIES
from jaxkern.bench.runner import Result
from jaxkern.bench.timer import on_gpu


def environment() -> dict[str, str]:
    device = jax.devices()[0]
    return {
        "device": _processor() if device.platform == "cpu" else device.device_kind,
        "timer": "kernel time by CUPTI" if on_gpu() else "wall time",
        "versions": f"jaxkern {jaxkern.__version__}, jax {jax.__version__}, "
        f"jaxlib {jaxlib.__version__}, Python {platform.python_version()}",
        **{f"{name} kernels": binary.status for name, binary in BINARIES.items()},
        "date": datetime.date.today().isoformat(),
    }


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"CPU: {models[0]}, {len(models)} threads" if models else f"CPU: {platform.machine()}"


def check_table(results: Sequence[Result]) -> Table:
    table = _table(None, ["op", "pass", "runs as", "check"], ["µs", "XLA µs"])
    for r in results:
        table.add_row(r.op, r.mode, r.route, _verdict(r), f"{r.ours:.1f}", f"{r.xla:.1f}")
    return table


SPEED_WORDS, SPEED_FIGURES = ["case", "pass", "dtype"], ["µs", "XLA µs", "speed-up", "× floor"]


def speed_cells(r: Result) -> list[str]:
    return [
        r.case if r.route == "kernel" else f"{r.case} (formula)",
        r.mode,
        r.dtype,
        f"{r.ours:.1f}",
        f"{r.xla:.1f}",
        f"{r.xla / r.ours:.2f}" if r.ours else "",
        f"{r.ours / r.floor:.2f}" if r.floor else "",
    ]


def model_notes(results: Sequence[Result]) -> list[str]:
    return [
        f"{r.case}, {r.mode}, {r.dtype}: {r.audio_seconds * 1e6 / r.ours:.0f} × real time "
        f"(XLA: {r.audio_seconds * 1e6 / r.xla:.0f}), peak memory {r.peak_bytes / 1e6:.0f} MB "
        f"(XLA: {r.xla_peak_bytes / 1e6:.0f})"
        for r in results
        if r.audio_seconds
    ]


def speed_table(op: str, results: Sequence[Result]) -> Table:
    table = _table(op, SPEED_WORDS, [*SPEED_FIGURES, "check"])
    for result in results:
        table.add_row(*speed_cells(result), _verdict(result))
    return table


def _verdict(result: Result) -> str:
    return "ok" if result.correct else f"WRONG by {result.error:.1e}"


def _table(title: str | None, words: Sequence[str], figures: Sequence[str]) -> Table:
    table = Table(title=title, box=box.SIMPLE_HEAD, title_justify="left", pad_edge=False)
    for heading in words:
        table.add_column(heading, overflow="fold")
    for heading in figures:
        table.add_column(heading, justify="right", no_wrap=True)
    return table
