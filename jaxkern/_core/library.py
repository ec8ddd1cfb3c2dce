"""Finds the native libraries and registers their targets with XLA, without starting a backend."""

import ctypes
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
from jaxlib import xla_client

from jaxkern._core.manifest import Manifest, Support, Target

_XLA_PLATFORMS = {"cpu": "cpu", "cuda": "CUDA"}


@dataclass(frozen=True)
class Library:
    """One platform's kernels.

    Attributes:
        status: What was built, or why nothing loaded and the fix.
        has_sm90: Whether it has the kernels for Hopper's tensor cores.
        probe: Tries the kernels on the GPU with that ordinal.
    """

    status: str
    targets: frozenset[Target] = frozenset()
    has_sm90: bool = False
    probe: Callable[[int], Support] = lambda _: Support()

    @property
    def kernels(self) -> frozenset[str]:
        return frozenset(target.kernel for target in self.targets)

    def obstacle(self, gpus: Sequence[Any]) -> str | None:
        """Why the kernels cannot run on all of these JAX devices, and the fix."""
        if not self.targets:
            return self.status
        obstacles = (self.probe(gpu.local_hardware_id).obstacle for gpu in gpus)
        return next(filter(None, obstacles), None)

    def runs_sm90(self, gpus: Sequence[Any]) -> bool:
        """With no GPU to ask, Hopper is assumed. The launcher checks again."""
        return self.has_sm90 and all(self.probe(gpu.local_hardware_id).sm90 for gpu in gpus)


def _find(filename: str) -> Path | None:
    """Looks beside this package, then in the installed copy that a source checkout shadows."""
    folders = [Path(__file__).parent.parent]
    folders += [Path(str(d.locate_file("jaxkern"))) for d in metadata.distributions(name="jaxkern")]
    return next((folder / filename for folder in folders if (folder / filename).exists()), None)


def _jaxlib_ffi_version() -> tuple[int, ...]:
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text(encoding="utf-8")
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))


def _is_accepted(handler: Any) -> bool:
    """Whether this jaxlib still takes handlers of that FFI version. Only XLA knows its oldest.

    JAX puts off registering until a backend starts, and a refusal then stops the backend. So this
    goes to XLA's registry directly, under a name of its own.
    """
    register = getattr(getattr(xla_client, "_xla", None), "register_custom_call_target", None)
    address = ctypes.cast(handler, ctypes.c_void_p).value
    try:
        if register:
            register(f"jaxkern_trial_{address}", jax.ffi.pycapsule(handler), "cpu", 1)
    except jax.errors.JaxRuntimeError:
        return False
    return True


def _why_missing(platform: str) -> str:
    if platform == "cpu" or _find("libjaxkern_cpu.so") is None:
        return "this is a source tree that has not been built; run `pip install .` in it"
    if note := _find("cuda_build_failure.txt"):
        return f"this is a CPU-only build, because {note.read_text(encoding='utf-8').strip()}"
    return "this is a CPU-only build; reinstall on Linux with JAXKERN_CUDA=ON"


def _load(platform: str) -> Library:
    path = _find(f"libjaxkern_{platform}.so")
    return load(path, platform) if path else Library(_why_missing(platform))


def load(path: Path, platform: str) -> Library:
    """Registers the targets of the library at `path`, unless that could break JAX."""
    try:
        manifest = Manifest.read(path)
    except (OSError, AttributeError) as error:
        return Library(f"{path} does not load ({error}); reinstall jaxkern on this machine")
    handlers = manifest.handlers()

    # To register a handler that XLA refuses would break every JAX computation.
    built, runtime = (manifest.ffi_major, manifest.ffi_minor), _jaxlib_ffi_version()
    mismatch = "it was built for XLA FFI {}.{} and this jaxlib has {}.{}".format(*built, *runtime)
    if built > runtime:
        return Library(f"{mismatch}; reinstall jaxkern with `pip install .`, or upgrade JAX")
    if built[0] < runtime[0] or not _is_accepted(next(iter(handlers.values()))):
        return Library(
            f"{mismatch}, which refuses it; upgrade jaxkern, or rebuild it on this jaxlib with "
            "`pip install --no-build-isolation .`"
        )
    for target, handler in handlers.items():
        jax.ffi.register_ffi_target(
            str(target), jax.ffi.pycapsule(handler), _XLA_PLATFORMS[platform]
        )
    description, probe = manifest.description.decode(), cache(lambda n: manifest.support(n))
    return Library(description, frozenset(handlers), manifest.has_sm90, probe)


LIBRARIES = {platform: _load(platform) for platform in _XLA_PLATFORMS}
TARGETS = sorted(frozenset().union(*(library.targets for library in LIBRARIES.values())))

for _target in TARGETS:
    jax.ffi.register_ffi_target_as_batch_partitionable(str(_target))
