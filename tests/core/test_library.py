"""Loading the native libraries, and what happens when that fails."""

import shutil
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jaxkern
from jaxkern._core import binary, library, primitive
from jaxkern._core.manifest import ABI_VERSION, Support, Target
from native import compile_library
from op_table import ROWS
from subject import Subject
from support import (
    ROOT,
    is_hopper,
    kernels_in,
    lower_for,
    needs_cuda_build,
    run_function,
    run_python,
)

X, ALPHA = np.linspace(-1, 1, 12, dtype=np.float32).reshape(6, 2), np.float32([1, 2])


def own(platform):
    return library._find(library.OWN_FOLDERS, f"libjaxkern_{platform}.so")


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
    assert library.BINARIES["cuda"].kernels >= library.BINARIES["cpu"].kernels > frozenset()


def test_a_read_only_copy_under_a_non_ascii_path_runs_without_a_compiler(tmp_path):
    package = shutil.copytree(ROOT / "jaxkern", tmp_path / "größe 音" / "jaxkern")
    for platform in library.BINARIES:
        if path := own(platform):
            shutil.copy(path, package)
    before = sorted(package.rglob("*"))
    for path in (package, *before):
        path.chmod(0o555)
    code = """
import jaxkern, numpy as np
assert "größe 音" in str(jaxkern._core.library._LOADED["jaxkern", "cpu"])
print(jaxkern.anti_alias_snake(np.zeros((3, 1)), 1, implementation="ffi").sum())
"""
    process = run_python("-B", "-c", code, cwd=package.parent, PATH="")
    assert process.stdout == "0.0\n", process.stderr
    assert sorted(package.rglob("*")) == before
    for path in (package, *before):
        path.chmod(0o755)


@pytest.mark.parametrize("version", [(0, 0), (1, 9)])
def test_a_library_for_another_ffi_version_is_not_registered(monkeypatch, version):
    monkeypatch.setattr(binary, "_jaxlib_ffi_version", lambda: version)
    monkeypatch.setattr(jax.ffi, "register_ffi_target", lambda *_: pytest.fail("registered"))
    loaded = binary.load("jaxkern", own("cpu"), "cpu")
    assert not loaded.kernels
    assert "built for XLA FFI" in loaded.status


@pytest.mark.parametrize(
    ("sabotage", "message"),
    [
        ("ctypes.CDLL = refuse", "does not load"),
        ("jax.ffi.include_dir = lambda: sys.argv[1]", "built for XLA FFI"),
    ],
    ids=["library", "version"],
)
def test_jax_and_the_formulas_work_after_a_failed_load(tmp_path, sabotage, message):
    header = tmp_path / "xla/ffi/api/c_api.h"
    header.parent.mkdir(parents=True)
    header.write_text("#define XLA_FFI_API_MAJOR 0\n#define XLA_FFI_API_MINOR 0\n")
    code = f"""
import ctypes, sys, jax, jax.numpy as jnp
def refuse(path): raise OSError("no such file")
original = ctypes.CDLL
{sabotage}
import jaxkern
ctypes.CDLL = original
print(jaxkern.add(jnp.ones(1), 2))
"""
    process = run_python("-c", code, str(tmp_path))
    assert process.stdout == "[3.]\n", process.stderr
    assert "falls back to plain JAX" in process.stderr and message in process.stderr


def test_a_missing_library_warns_once_or_raises(monkeypatch):
    monkeypatch.setitem(library.BINARIES, "cuda", binary.Binary("cause and fix"))
    primitive._warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match="falls back to plain JAX.*cause and fix"):
        assert not kernels_in(lower_for("cuda", lambda x: jaxkern.anti_alias_snake(x, 1), X))
    assert not kernels_in(lower_for("cuda", lambda x: jaxkern.anti_alias_snake(x, 2), X))
    with pytest.raises(NotImplementedError, match="cause and fix"):
        lower_for("cuda", lambda x: jaxkern.anti_alias_snake(x, 1, implementation="ffi"), X)


def check_every_op():
    for row in ROWS:
        subject = Subject(row, np.random.default_rng(0))
        subject.check(subject.on_floats(subject.value_and_gradient), "forward cotangent")


@pytest.mark.skipif(sys.platform != "linux", reason="only x86-64 Linux has two instruction sets")
def test_the_baseline_instruction_set():
    process = run_function(check_every_op, JAXKERN_CPU_ISA="baseline", JAX_PLATFORMS="cpu")
    assert process.returncode == 0, process.stderr


OLD_DRIVER = 'extern "C" int cuDriverGetVersion(int* version) { return *version = 11000, 0; }'


def test_a_gpu_that_cannot_run_the_kernels_gets_the_formula(monkeypatch):
    """The kernels' own probe gives the obstacle, as the next test shows."""
    support = Support("no kernel image is available")
    cuda = binary.Binary("CUDA", frozenset([Target("add")]), probe=lambda _: support)
    monkeypatch.setitem(library.BINARIES, "cuda", cuda)
    monkeypatch.setattr(primitive, "local_gpus", lambda _: [SimpleNamespace(local_hardware_id=0)])
    primitive._warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match="falls back to plain JAX.*no kernel image") as caught:
        assert not kernels_in(lower_for("cuda", lambda x: jaxkern.add(jaxkern.add(x, x), 1), X))
    assert len(caught) == 1
    with pytest.raises(NotImplementedError, match="no kernel image"):
        lower_for("cuda", lambda x: jaxkern.add(x, x, implementation="ffi"), X)


@needs_cuda_build
def test_an_old_driver_is_an_obstacle_that_names_the_fix(tmp_path):
    (tmp_path / "driver.cc").write_text(OLD_DRIVER)
    compile_library([tmp_path / "driver.cc"], tmp_path / "libcuda.so.1")
    code = "from jaxkern._core.library import BINARIES; print(BINARIES['cuda'].probe(0))"
    process = run_python("-c", code, LD_LIBRARY_PATH=str(tmp_path), JAX_PLATFORMS="cpu")
    assert "too new for this NVIDIA driver. Update the driver, or reinstall" in process.stdout


@pytest.mark.gpu
def test_this_gpu_has_no_obstacle():
    assert library.BINARIES["cuda"].obstacle(jax.local_devices()) is None
    assert library.BINARIES["cuda"].runs_sm90(jax.local_devices()) == is_hopper()


# Its handler and its manifest tell a version that XLA has dropped, as a later XLA will drop ours.
OUTDATED_LIBRARY = """
#include "xla/manifest.h"
#include "xla/ffi/api/c_api.h"
XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
  auto* const extension = reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start);
  *extension->metadata = {XLA_FFI_Metadata_STRUCT_SIZE, {XLA_FFI_Api_Version_STRUCT_SIZE}};
  return nullptr;
}
const jaxkern::TargetEntry kAdd{"add", 1, handler};
extern "C" int jaxkern_abi_version() { return ABI; }
extern "C" void jaxkern_manifest(jaxkern::Manifest* out) { *out = {0, 0, "", 1, &kAdd}; }
"""


def test_a_jax_that_refuses_our_ffi_version_keeps_working(tmp_path):
    package = shutil.copytree(ROOT / "jaxkern", tmp_path / "jaxkern")
    (tmp_path / "outdated.cc").write_text(OUTDATED_LIBRARY)
    compile_library(
        [tmp_path / "outdated.cc"], package / "libjaxkern_cpu.so", f"-DABI={ABI_VERSION}"
    )
    code = "import jaxkern; print(jaxkern.add(1, 2), jaxkern.glu(1, gate=0))"
    process = run_python("-c", code, cwd=tmp_path, JAX_PLATFORMS="cpu")
    assert process.stdout == "3 0.5\n", process.stderr
    assert process.stderr.count("which refuses it; upgrade jaxkern") == 1


def test_the_cpu_has_no_product_kernel_and_says_so():
    with pytest.raises(NotImplementedError, match="no matmul kernel for cpu"):
        lower_for("cpu", lambda x: jaxkern.matmul(x, x.T, implementation="ffi"), X)
