"""A library that is missing, stale or incomplete never gives way to the formula without a word."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import native
import samples
from jaxkern.extend import Library, Op, Target, cmake_dir, include_dir
from samples import on_the_cpu  # noqa: F401
from support import lower_for, run_python

X = np.float32([[1, 2]])


def assert_is_refused(library, message, target="cumsum", version=1):
    op = Op(samples.cumsum, library, forward=Target(target, version), core_axes=[-1])
    with pytest.raises(NotImplementedError, match=message):
        op(X, implementation="ffi")
    with pytest.warns(RuntimeWarning, match=f"{library.name} falls back .*{message}") as caught:
        assert op(X).tolist() == [[1, 3]] and op(X[0]).tolist() == [1, 3]
    assert len(caught) == 1


def test_a_missing_library(tmp_path):
    assert_is_refused(Library("absent", tmp_path), "no libabsent_cpu.so in .* run `pip install .`")


def test_a_damaged_library(tmp_path):
    (tmp_path / "libdamaged_cpu.so").write_bytes(b"not a library")
    assert_is_refused(Library("damaged", str(tmp_path)), "libdamaged_cpu.so does not load")


@pytest.mark.parametrize(("target", "version"), [("cumsun", 1), ("cumsum", 2)])
def test_a_missing_target(target, version):
    message = f"no target {target} v{version}, only cumsum v1, peak v1"
    assert_is_refused(samples.library(), message, target, version)


def test_a_library_from_other_headers(tmp_path):
    headers = shutil.copytree(include_dir(), tmp_path / "include")
    abi = headers / "jaxkern/abi.h"
    abi.write_text(abi.read_text().replace("kAbiVersion = ", "kAbiVersion = 1000 + "))
    sources = [*native.SOURCE.glob("xla/*.cc"), Path(samples.__file__).with_suffix(".cc")]
    native.compile_library(sources, tmp_path / "libstale_cpu.so", f"-I{headers}")
    message = r"version 10\d\d of jaxkern's headers.*reinstall stale from its source"
    assert_is_refused(Library("stale", tmp_path), message)


def test_a_library_without_the_headers(tmp_path):
    (tmp_path / "plain.cc").write_text('extern "C" void jaxkern_manifest(void*) {}')
    native.compile_library([tmp_path / "plain.cc"], tmp_path / "libplain_cpu.so")
    assert_is_refused(Library("plain", tmp_path), "built with other headers")


def test_a_cpu_only_build_says_why_on_a_gpu(tmp_path):
    (tmp_path / "libpartial_cpu.so").touch()
    (tmp_path / "libpartial_cuda_failure.txt").write_text("no CUDA compiler worked")
    op = Op(samples.cumsum, Library("partial", tmp_path), forward=Target("cumsum"), core_axes=[-1])
    with pytest.warns(RuntimeWarning, match="CPU-only build, because no CUDA compiler worked"):
        lower_for("cuda", op, X)


def test_a_platform_that_is_not_meant_to_have_kernels_gets_no_warning():
    op = samples.scale_op(platforms=["cpu"])
    assert "custom_call" not in lower_for("cuda", op, X, X[0]).as_text()
    with pytest.raises(NotImplementedError, match="for cuda, where it is left to XLA"):
        lower_for("cuda", lambda x: op(x, x[0], implementation="ffi"), X)


def test_a_rebuilt_library_is_not_mistaken_for_the_loaded_one(tmp_path):
    folder = tmp_path / "größe 音"
    folder.mkdir()
    built = native.built("samples", [Path(samples.__file__).with_suffix(".cc")])
    path = shutil.copy(built, folder / "libagain_cpu.so")
    for _ in range(2):
        library = Library("again", [tmp_path, folder])
        op = Op(samples.cumsum, library, forward=Target("cumsum"), core_axes=[-1])
        assert op(X, implementation="ffi").tolist() == [[1, 3]]
    os.utime(path, (0, 0))
    with pytest.raises(RuntimeError, match="restart Python, or build it under another name"):
        Library("again", folder)


def test_a_path_is_not_a_name():
    with pytest.raises(ValueError, match=r"that in libNAME_cpu\.so"):
        Library("build/libnorms_cpu.so", ".")


@pytest.mark.parametrize(
    ("flag", "folder", "file"),
    [
        ("--cmake-dir", cmake_dir, "jaxkernConfig.cmake"),
        ("--include-dir", include_dir, "jaxkern/call.h"),
    ],
)
def test_the_command_prints_the_folders(flag, folder, file):
    assert run_python("-m", "jaxkern", flag, JAX_PLATFORMS="none").stdout == f"{folder()}\n"
    assert (folder() / file).is_file()
