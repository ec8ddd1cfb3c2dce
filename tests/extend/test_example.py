"""docs/example_extension, copied elsewhere, built by pip and tested as its README says."""

import os
import re
import shutil
import sysconfig
from importlib import metadata

import pytest

from jaxkern import __version__
from jaxkern._core.library import BINARIES
from jaxkern.extend import cmake_dir
from support import ROOT, run_python

EXAMPLE = ROOT / "docs/example_extension"


def install(tmp_path, **switches):
    """Returns a way to run Python there. It uses the installed jaxkern, if there is one."""
    pytest.importorskip("scikit_build_core")
    source, site = shutil.copytree(EXAMPLE, tmp_path / "my op é"), tmp_path / "site"
    environment = {
        "PYTHONPATH": str(site),
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
    }
    if not list(metadata.distributions(name="jaxkern")):
        environment |= {"PYTHONPATH": f"{site}{os.pathsep}{ROOT}", "jaxkern_DIR": str(cmake_dir())}

    def run(*arguments, **more):
        process = run_python(*arguments, cwd=source, **environment, **more)
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout

    run(
        "-m",
        "pip",
        "install",
        "--no-build-isolation",
        "--no-deps",
        "--target",
        site,
        ".",
        **switches,
    )
    return run


def test_it_builds_and_passes_its_tests(tmp_path):
    has_cuda = bool(BINARIES["cuda"].kernels)
    run = install(tmp_path, JAXKERN_CUDA="AUTO" if has_cuda else "OFF")
    assert " passed" in run("-m", "pytest", "-p", "no:benchmark", "-W", "error")
    if has_cuda and shutil.which("nvcc"):
        assert (tmp_path / "site/rms_norm/librms_norm_cuda.so").exists()


def test_without_nvcc_it_builds_for_the_cpu_and_says_so_on_a_gpu(tmp_path):
    run = install(tmp_path, JAXKERN_CUDA="AUTO", CUDACXX=str(tmp_path / "no-nvcc"))
    code = """
import jax, numpy as np, pytest
from rms_norm import rms_norm
print(rms_norm(np.ones(1), np.ones(1), epsilon=3, implementation="ffi"))
with pytest.warns(RuntimeWarning, match="no CUDA compiler worked"):
    jax.jit(rms_norm).trace(np.ones(1), np.ones(1)).lower(lowering_platforms=("cuda",))
"""
    assert run("-c", code, JAX_PLATFORMS="cpu") == "[0.5]\n"


def test_its_glue_is_short_and_uses_no_private_names():
    glue = ["src/rms_norm/__init__.py", "kernels/binding.cc", "CMakeLists.txt"]
    text = "".join((EXAMPLE / name).read_text() for name in glue)
    assert len(text.splitlines()) < 80
    assert set(re.findall(r"(?:from|import) (jaxkern[\w.]*)", text)) == {"jaxkern.extend"}


@pytest.mark.parametrize(
    ("wanted", "suits"),
    [("0.1", True), (f"{__version__} EXACT", True), ("99", False), ("0.1...<0.2", False)],
)
def test_cmake_checks_the_version(tmp_path, wanted, suits):
    """It stops before the package's own file, which would look for compilers."""
    for folder in ("ffi_src/cmake", "jaxkern"):
        (tmp_path / folder).mkdir(parents=True)
    shutil.copy(ROOT / "jaxkern/__init__.py", tmp_path / "jaxkern")
    shutil.copy(cmake_dir() / "jaxkernConfigVersion.cmake", folder := tmp_path / "ffi_src/cmake")
    (folder / "jaxkernConfig.cmake").touch()
    (script := tmp_path / "find.cmake").write_text(f"find_package(jaxkern {wanted} REQUIRED)")
    pytest.importorskip("cmake")
    process = run_python("-m", "cmake", f"-Djaxkern_DIR={folder}", "-P", script)
    assert (process.returncode == 0) == suits, process.stderr
