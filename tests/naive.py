"""Naive CPU launchers for the kernels that only a GPU has, behind the library's own bindings.

With them, the operands, attributes, workspaces and results that a GPU would get are all exercised
without one. Each `naive.cc` under tests/ has the launchers of the family of its folder.
"""

import fcntl
import hashlib
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest import mock

import jax

from jaxkern._core import library
from jaxkern._core.primitive import Operation
from support import PLATFORM, ROOT

REAL = library.LIBRARIES["cpu"]
SOURCE = ROOT / "ffi_src"
INCLUDES = [f"-I{SOURCE}", f"-I{SOURCE}/include", "-isystem", jax.ffi.include_dir()]

# JAX's caches tell its values apart, so no other test is handed a program that was lowered here.
IN_USE = jax.make_user_context(False)


def sources():
    """The call layer, and each `naive.cc` with the binding of its family."""
    launchers = sorted(ROOT.glob("tests/**/naive.cc"))
    bindings = [
        SOURCE / path.parent.relative_to(ROOT / "tests") / "binding.cc" for path in launchers
    ]
    return [*sorted(SOURCE.glob("xla/*.cc")), *filter(Path.exists, bindings), *launchers]


def build(path):
    def compile_one(numbered):
        output = path.with_suffix(f".{numbered[0]}.o")
        flags = ["-std=c++20", "-fPIC", "-fvisibility=hidden", *INCLUDES]
        subprocess.run(["g++", *flags, "-c", numbered[1], "-o", output], check=True)
        return output

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_one, enumerate(sources())))
    subprocess.run(["g++", "-shared", *objects, "-o", path], check=True)


@cache
def load():
    """The workers share one build, which lasts until a source changes."""
    files = sorted({*sources(), *SOURCE.rglob("*.h")})
    digest = hashlib.sha256(b"".join([jax.__version__.encode(), *(f.read_bytes() for f in files)]))
    path = ROOT / "build/naive" / f"{digest.hexdigest()[:16]}.so"
    path.parent.mkdir(parents=True, exist_ok=True)
    with (path.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            build(path)
    naive = library.load(path, "cpu")
    assert naive.kernels, naive.status
    return replace(REAL, targets=REAL.targets | naive.targets, has_sm90=True)


@contextmanager
def kernels():
    """Within this, the CPU has every kernel, and gets the calls that a Hopper would."""
    with mock.patch.dict(library.LIBRARIES, cpu=load()), IN_USE(True):
        yield


def kernels_on_this_platform():
    return kernels() if PLATFORM == "cpu" else nullcontext()


@contextmanager
def formulas():
    """Within `kernels`: the ops that it adds lower to their formulas again, even with "ffi"."""
    original = Operation._lower_for

    def lower(self, *arguments, implementation, **params):
        return original(self, *arguments, implementation=None, **params)

    with (
        mock.patch.dict(library.LIBRARIES, cpu=REAL),
        mock.patch.object(Operation, "_lower_for", lower),
        IN_USE("formulas"),
    ):
        yield
