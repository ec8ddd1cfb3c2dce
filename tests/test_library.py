"""Loading the native libraries, and what happens when that fails."""

import shutil
import sys

import jax
import numpy as np
import pytest

import jaxkern
from jaxkern._core import library, primitive
from support import ROOT, assert_close, kernels_in, lower_for, needs_cuda_build, run_python

X, ALPHA = np.linspace(-1, 1, 12, dtype=np.float32).reshape(6, 2), np.float32([1, 2])


def test_importing_starts_no_backend_and_needs_no_torch():
    code = """
import sys, jax, jaxkern
jax.config.update("jax_num_cpu_devices", 3)  # refused once a backend has started
assert "torch" not in sys.modules
"""
    process = run_python("-W", "error", "-c", code)
    assert process.returncode == 0, process.stderr


@needs_cuda_build
def test_cuda_has_every_kernel_that_the_cpu_has():
    assert library.LIBRARIES["cuda"].kernels >= library.LIBRARIES["cpu"].kernels > frozenset()


def test_a_read_only_copy_under_a_non_ascii_path_runs_without_a_compiler(tmp_path):
    package = shutil.copytree(ROOT / "jaxkern", tmp_path / "größe 音" / "jaxkern")
    for platform in library.LIBRARIES:
        if path := library._find(f"libjaxkern_{platform}.so"):
            shutil.copy(path, package)
    before = sorted(package.rglob("*"))
    for path in (package, *before):
        path.chmod(0o555)
    code = """
import jaxkern, numpy as np
assert "größe 音" in str(jaxkern._core.library._find("libjaxkern_cpu.so"))
print(jaxkern.anti_alias_snake(np.zeros((3, 1)), 1, implementation="ffi").sum())
"""
    process = run_python("-B", "-c", code, cwd=package.parent, PATH="")
    assert process.stdout == "0.0\n", process.stderr
    assert sorted(package.rglob("*")) == before
    for path in (package, *before):
        path.chmod(0o755)


def test_an_unbuilt_tree_says_so(monkeypatch):
    monkeypatch.setattr(library, "_find", lambda filename: None)
    assert "has not been built; run `pip install .`" in library._load("cpu").status


def test_a_damaged_library_says_so(monkeypatch, tmp_path):
    (tmp_path / "damaged.so").write_bytes(b"not a library")
    monkeypatch.setattr(library, "_find", lambda filename: tmp_path / "damaged.so")
    assert "damaged.so does not load" in library._load("cpu").status


@pytest.mark.parametrize("version", [(0, 0), (1, 9)])
def test_a_library_for_another_ffi_version_is_not_registered(monkeypatch, version):
    monkeypatch.setattr(library, "_jaxlib_ffi_version", lambda: version)
    monkeypatch.setattr(jax.ffi, "register_ffi_target", lambda *_: pytest.fail("registered"))
    loaded = library._load("cpu")
    assert not loaded.kernels
    assert "built for XLA FFI" in loaded.status


def test_a_missing_library_warns_once_or_raises(monkeypatch):
    monkeypatch.setitem(library.LIBRARIES, "cuda", library.Library("cause and fix"))
    primitive._warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match="falls back to plain JAX.*cause and fix"):
        assert not kernels_in(lower_for("cuda", lambda x: jaxkern.anti_alias_snake(x, 1), X))
    assert not kernels_in(lower_for("cuda", lambda x: jaxkern.anti_alias_snake(x, 2), X))
    with pytest.raises(NotImplementedError, match="cause and fix"):
        lower_for("cuda", lambda x: jaxkern.anti_alias_snake(x, 1, implementation="ffi"), X)


def check_every_op():
    from op_table import ROWS
    from test_transforms import Subject

    for row in ROWS:
        subject = Subject(row, np.random.default_rng(0))
        subject.check(subject.on_floats(subject.value_and_gradient), "forward cotangent")


@pytest.mark.skipif(sys.platform != "linux", reason="only x86-64 Linux has two instruction sets")
def test_the_baseline_instruction_set():
    code = "import test_library; test_library.check_every_op()"
    process = run_python("-c", code, JAXKERN_CPU_ISA="baseline", JAX_PLATFORMS="cpu")
    assert process.returncode == 0, process.stderr


TAPS = np.full(12, 1 / 12, np.float32)
ATTRIBUTES = {"axis": np.int64(-2), "log_scale": False, "up_filter": TAPS, "down_filter": TAPS}
ATTRIBUTES |= {"has_lengths": False, "up_ratio": np.int64(2), "down_ratio": np.int64(2)}


def call_snake(operands, result=X, **changes):
    call = jax.ffi.ffi_call(library.target_name("anti_alias_snake"), jax.typeof(result))
    attributes = {k: v for k, v in {**ATTRIBUTES, **changes}.items() if v is not None}
    return jax.block_until_ready(call(*operands, **attributes))


def test_a_handler_can_be_called_directly():
    ones = np.ones_like(X)
    assert_close(call_snake([ones, ALPHA[None], ALPHA[None]]), ones + np.sin(ALPHA) ** 2 / ALPHA)


@pytest.mark.parametrize(
    ("operands", "changes", "message"),
    [
        ([X, ALPHA[None]], {}, "operand beta is missing"),
        ([X, ALPHA[None], ALPHA[None], X], {}, "got 4 operands and 1 results, expected 3 and 1"),
        ([X, ALPHA, ALPHA], {}, r"alpha has shape \[2\], expected \[1, 2\]"),
        ([X, ALPHA[None], np.int32(ALPHA[None])], {}, "beta has dtype int32, expected float32"),
        ([X, ALPHA[None], ALPHA[None]], {"result": X[1:]}, r"y has shape \[5, 2\]"),
        ([np.int32(X), ALPHA[None], ALPHA[None]], {"result": np.int32(X)}, "got int32"),
        ([X, ALPHA[None], ALPHA[None]], {"axis": np.int64(-3)}, "has no axis -3"),
        ([X, ALPHA[None], ALPHA[None]], {"log_scale": None}, "attribute log_scale is missing"),
        ([X, ALPHA[None], ALPHA[None]], {"up_filter": TAPS[:3]}, "up_filter has 3 taps"),
        ([X, ALPHA[None], ALPHA[None]], {"down_ratio": np.int64(0)}, "down_ratio is 0"),
    ],
)
def test_a_handler_checks_what_it_is_given(operands, changes, message):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        call_snake(operands, **changes)
