"""Naive CPU launchers for the kernels that only a GPU has, behind the library's own bindings.

With them, the operands, attributes, workspaces and results that a GPU would get are all exercised
without one. Each `naive.cc` under tests/ops has the launchers of the family of its folder.
"""

from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest import mock

import jax

import native
from jaxkern._core import binary, library
from jaxkern._core.primitive import KernelPrimitive
from support import PLATFORM, ROOT

REAL = library.BINARIES["cpu"]

# JAX's caches tell its values apart, so no other test is handed a program that was lowered here.
IN_USE = jax.make_user_context(False)


@cache
def load():
    """Each `naive.cc`, with the binding of its family and any planner for every GPU."""
    launchers = sorted(ROOT.glob("tests/ops/*/naive.cc"))
    families = [native.SOURCE / "ops" / path.parent.name for path in launchers]
    sources = [family / name for family in families for name in ("binding.cc", "plan.cc")]
    path = native.built("jaxkern", [*filter(Path.exists, sources), *launchers])
    naive = binary.load("jaxkern", path, "cpu")
    assert naive.kernels, naive.status
    return replace(REAL, targets=REAL.targets | naive.targets, has_sm90=True)


@contextmanager
def kernels():
    """Within this, the CPU has every kernel, and gets the calls that a Hopper would."""
    with mock.patch.dict(library.BINARIES, cpu=load()), IN_USE(True):
        yield


def kernels_on_this_platform():
    return kernels() if PLATFORM == "cpu" else nullcontext()


@contextmanager
def formulas():
    """Within `kernels`: the ops that it adds lower to their formulas again, even with "ffi"."""
    original = KernelPrimitive.lower

    def lower(self, *arguments, implementation, **params):
        return original(self, *arguments, implementation=None, **params)

    with (
        mock.patch.dict(library.BINARIES, cpu=REAL),
        mock.patch.object(KernelPrimitive, "lower", lower),
        IN_USE("formulas"),
    ):
        yield
