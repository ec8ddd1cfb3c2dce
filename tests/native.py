"""Compiles the tests' own CPU libraries, with the call layer."""

import fcntl
import hashlib
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import jax

from support import ROOT

SOURCE = ROOT / "ffi_src"
INCLUDES = [f"-I{SOURCE}", f"-I{SOURCE}/include", "-isystem", jax.ffi.include_dir()]


def compile_library(sources, path, *flags):
    def compile_one(numbered):
        output = path.with_suffix(f".{numbered[0]}.o")
        # The naive launchers are slow to run, and the rest would be slow to optimise.
        level = "-O2" if numbered[1].name == "naive.cc" else "-O0"
        command = ["g++", "-std=c++20", "-fPIC", level, *flags, *INCLUDES]
        subprocess.run([*command, "-c", numbered[1], "-o", output], check=True)
        return output

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_one, enumerate(sources)))
    subprocess.run(["g++", "-shared", *objects, "-o", path], check=True)


def built(name, sources):
    """The path of that library. The workers share one build, which lasts until a source changes."""
    sources = [*sorted(SOURCE.glob("xla/*.cc")), *sources]
    files = sorted({*sources, *SOURCE.rglob("*.h")})
    digest = hashlib.sha256(b"".join([jax.__version__.encode(), *(f.read_bytes() for f in files)]))
    path = ROOT / "build/tests" / digest.hexdigest()[:16] / f"lib{name}_cpu.so"
    path.parent.mkdir(parents=True, exist_ok=True)
    with (path.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            compile_library(sources, path, "-fvisibility=hidden", f'-DJAXKERN_LIBRARY="{name}"')
    return path
