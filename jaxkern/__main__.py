"""The `jaxkern` command."""

import argparse
import json
import os
import signal
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import jax
from rich.console import Console
from rich.progress import Progress

from jaxkern import __version__
from jaxkern._core.library import BINARIES
from jaxkern.bench import losses, report, runner
from jaxkern.bench.case import TRAINING, Case
from jaxkern.bench.cases import SUITES
from jaxkern.bench.timer import on_gpu
from jaxkern.extend import cmake_dir, include_dir


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _dispatch(_parse(argv))
    except KeyboardInterrupt:
        print("jaxkern: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT


def _dispatch(options: argparse.Namespace) -> int:
    if options.folder:
        print(options.folder)
        return 0
    if problem := _why_no_backend():
        print(f"jaxkern: {problem}", file=sys.stderr)
        return 1
    return _vocode(options) if options.command == "vocode" else _measure(options)


def _vocode(options: argparse.Namespace) -> int:
    try:
        from jaxkern.vocode.command import run
    except ImportError as error:
        print(f"jaxkern: {error}. Install av, its audio extra.", file=sys.stderr)
        return 1
    return run(options)


def _measure(options: argparse.Namespace) -> int:
    console = Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 140)
    environment = report.environment()
    for key, value in environment.items():
        console.print(f"{key + ':':14}{value}", soft_wrap=True)

    binary = BINARIES["cuda" if on_gpu() else "cpu"]
    if obstacle := binary.obstacle(jax.local_devices() if on_gpu() else []):
        print(f"jaxkern: no kernels for this device: {obstacle}", file=sys.stderr)
        return 1

    if options.command == "bench":
        ops = list(dict.fromkeys(options.ops or SUITES))
        tables = {op: SUITES[op].gpu if on_gpu() else SUITES[op].cpu for op in ops}
        rows = [(op, case) for op, cases in tables.items() for case in cases()]
        if options.losses:
            rows = losses.with_neighbours(rows, options.seed)
        results = losses.measure(rows, _run) if options.losses else _run(rows)
        for op in ops:
            console.print(report.speed_table(op, [r for r in results if r.op == op]))
        for note in report.model_notes(results):
            console.print(note)
        if options.json:
            record = {"format": 1, **environment, "results": list(map(asdict, results))}
            options.json.write_text(json.dumps(record, indent=1) + "\n")
        if options.losses:
            console.print(*losses.describe(rows, results), sep="\n", soft_wrap=True)
            if not losses.are_justified(rows, results):
                return 1
    else:
        results = _run(
            [(op, suite.quick(m)) for op, suite in SUITES.items() if suite.quick for m in TRAINING]
        )
        console.print(report.check_table(results))
    return 0 if all(result.correct for result in results) else 1


def _why_no_backend() -> str | None:
    try:
        jax.devices()
    except (AssertionError, RuntimeError) as error:  # JAX asserts if it has no plugin to try
        platforms = os.environ.get("JAX_PLATFORMS")
        setting = f" with JAX_PLATFORMS={platforms}" if platforms else ""
        cause = " ".join(str(error).split()) or "it found no such device, or no plugin for it"
        return f"JAX cannot start{setting}: {cause}"
    return None


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="jaxkern",
        description="Say what is built, then check and time every op, forward and under grad.",
    )
    parser.add_argument("--version", action="version", version=f"jaxkern {__version__}")
    for flag, folder in {"--cmake-dir": cmake_dir(), "--include-dir": include_dir()}.items():
        text = "print that folder, for building an extension"
        parser.add_argument(flag, dest="folder", action="store_const", const=folder, help=text)
    commands = parser.add_subparsers(dest="command")
    _add_vocode(commands.add_parser("vocode", help="turn audio, mel frames or codes into audio"))
    bench = commands.add_parser("bench", help="run the full tables")
    bench.add_argument("ops", nargs="*", metavar="op", help=f"any of {', '.join(SUITES)}")
    bench.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    bench.add_argument(
        "--losses", action="store_true", help="time the default, and list where it is slower"
    )
    bench.add_argument("--seed", type=int, default=0, help="for the random sizes of --losses")
    options = parser.parse_args(argv)
    if options.command == "bench":
        if unknown := [op for op in options.ops if op not in SUITES]:
            bench.error(f"unknown op {unknown[0]!r}; choose from {', '.join(SUITES)}")
        if (path := options.json) and (
            path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK)
        ):
            bench.error(f"cannot write {path}")
    return options


def _add_vocode(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Run a vocoder or a codec on audio files, or on frames or codes in .npy files."
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, a weights file, or a Hugging Face Hub id")
    add(
        "inputs",
        metavar="INPUT",
        nargs="+",
        type=Path,
        help="an audio file, a .npy file, or a folder",
    )
    add("-o", "--output", required=True, help="an audio file, or a folder for several inputs")
    add("--overwrite", action="store_true", help="replace files that the output folder has")
    dtypes = ["float32", "bfloat16", "float16"]
    add("--dtype", choices=dtypes, default="float32", help="of the arithmetic (default: float32)")
    add("--config", type=Path, metavar="FILE", help="JSON or YAML, in place of config.json")
    add("--prefix", help="what precedes the model's keys in a larger model's weights")
    add("--revision", help="the branch, tag or commit of a Hub id")
    add("--any-scale", action="store_true", help="take frames that seem not to be natural logs")
    add("--mel-axis", choices=["first", "last"], help="of the mels or codes, if both fit")


def _run(cases: Sequence[tuple[str, Case]]) -> list[runner.Result]:
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Compiling and timing", total=2 * len(cases))
        return list(runner.run(cases, lambda: progress.advance(task)))


if __name__ == "__main__":
    sys.exit(main())
