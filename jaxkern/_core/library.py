"""Finds the native libraries and registers their targets with XLA, without starting a backend."""

import ctypes
import re
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import jax

_XLA_PLATFORMS = {"cpu": "cpu", "cuda": "CUDA"}


@dataclass(frozen=True)
class Library:
    """One platform's kernels. `status` says what was built, or why nothing loaded and the fix."""

    status: str
    kernels: frozenset[str] = frozenset()


class _Target(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("handler", ctypes.CFUNCTYPE(None)))


class _Manifest(ctypes.Structure):
    _fields_ = (
        ("ffi_major", ctypes.c_int64),
        ("ffi_minor", ctypes.c_int64),
        ("description", ctypes.c_char_p),
        ("target_count", ctypes.c_int64),
        ("targets", ctypes.POINTER(_Target)),
    )


def target_name(kernel: str) -> str:
    """Exported programs store this name, so a changed calling convention needs a new version."""
    return f"jaxkern_{kernel}_v1"


def _find(filename: str) -> Path | None:
    """Looks beside this package, then in the installed copy that a source checkout shadows."""
    folders = [Path(__file__).parent.parent]
    folders += [Path(str(d.locate_file("jaxkern"))) for d in metadata.distributions(name="jaxkern")]
    return next((folder / filename for folder in folders if (folder / filename).exists()), None)


def _jaxlib_ffi_version() -> tuple[int, ...]:
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text(encoding="utf-8")
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))


def _load(platform: str) -> Library:
    path = _find(f"libjaxkern_{platform}.so")
    if path is None and _find("libjaxkern_cpu.so") is None:
        return Library("this is a source tree that has not been built; run `pip install .` in it")
    if path is None:
        return Library("this is a CPU-only build; reinstall on Linux with JAXKERN_CUDA=ON")

    manifest = _Manifest()
    try:
        ctypes.CDLL(str(path)).jaxkern_manifest(ctypes.byref(manifest))
    except (OSError, AttributeError) as error:
        return Library(f"{path} does not load ({error}); reinstall jaxkern on this machine")

    # Registering a handler that is newer than the runtime would break every JAX computation.
    major, minor = _jaxlib_ffi_version()
    if manifest.ffi_major != major or manifest.ffi_minor > minor:
        return Library(
            f"it was built for XLA FFI {manifest.ffi_major}.{manifest.ffi_minor} and this jaxlib "
            f"has {major}.{minor}; reinstall jaxkern with `pip install .`, or upgrade JAX"
        )

    targets = {t.name.decode(): t.handler for t in manifest.targets[: manifest.target_count]}
    for kernel, handler in targets.items():
        capsule = jax.ffi.pycapsule(handler)
        jax.ffi.register_ffi_target(target_name(kernel), capsule, _XLA_PLATFORMS[platform])
    return Library(manifest.description.decode(), frozenset(targets))


LIBRARIES = {platform: _load(platform) for platform in _XLA_PLATFORMS}

for _kernel in frozenset().union(*(library.kernels for library in LIBRARIES.values())):
    jax.ffi.register_ffi_target_as_batch_partitionable(target_name(_kernel))
