"""Loads one shared object and registers its targets with XLA, without starting a backend."""

import ctypes
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import jax
from jaxlib import xla_client

from jaxkern._core.manifest import ABI_VERSION, Manifest, Support, Target, abi_version

XLA_PLATFORMS = {"cpu": "cpu", "cuda": "CUDA"}


@dataclass(frozen=True)
class Binary:
    """A library's kernels for one platform.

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
        return frozenset(target.name for target in self.targets)

    def obstacle(self, gpus: Sequence[Any]) -> str | None:
        """Why the kernels cannot run on all of these JAX devices, and the fix."""
        if not self.targets:
            return self.status
        obstacles = (self.probe(gpu.local_hardware_id).obstacle for gpu in gpus)
        return next(filter(None, obstacles), None)

    def lack(self, target: Target) -> str:
        """Says that it has no such target, and the fix."""
        present = ", ".join(sorted(f"{each.name} v{each.version}" for each in self.targets))
        return (
            f"its library has no target {target.name} v{target.version}, only {present}. "
            "Correct the name, or rebuild the library"
        )

    def runs_sm90(self, gpus: Sequence[Any]) -> bool:
        """With no GPU to ask, Hopper is assumed. The launcher checks again."""
        return self.has_sm90 and all(self.probe(gpu.local_hardware_id).sm90 for gpu in gpus)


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


def load(library: str, path: Path, platform: str) -> Binary:
    """Registers the targets of the file at `path`, unless that could go wrong or break JAX."""
    try:
        shared_object = ctypes.CDLL(str(path))
    except OSError as error:
        return Binary(f"{path} does not load ({error}); reinstall {library} on this machine")
    if (version := abi_version(shared_object)) != ABI_VERSION:
        headers = f"version {version} of jaxkern's headers" if version else "other headers"
        return Binary(
            f"{path} was built with {headers}, and this jaxkern needs version {ABI_VERSION}; "
            f"reinstall {library} from its source, in this environment"
        )
    manifest = Manifest.read(shared_object)
    if not (handlers := manifest.handlers()):
        return Binary(f"{path} has no targets; define a jaxkern::Target for each binding")

    # To register a handler that XLA refuses would break every JAX computation.
    built, runtime = (manifest.ffi_major, manifest.ffi_minor), _jaxlib_ffi_version()
    mismatch = "it was built for XLA FFI {}.{} and this jaxlib has {}.{}".format(*built, *runtime)
    if built > runtime:
        return Binary(f"{mismatch}; reinstall {library} with `pip install .`, or upgrade JAX")
    if built[0] < runtime[0] or not _is_accepted(next(iter(handlers.values()))):
        return Binary(
            f"{mismatch}, which refuses it; upgrade {library}, or rebuild it on this jaxlib with "
            "`pip install --no-build-isolation .`"
        )
    for target, handler in handlers.items():
        name = target.full_name(library)
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), XLA_PLATFORMS[platform])
    description, probe = manifest.description.decode(), cache(lambda n: manifest.support(n))
    return Binary(description, frozenset(handlers), manifest.has_sm90, probe)
