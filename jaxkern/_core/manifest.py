"""What a native library says about itself. The layouts are those of ffi_src/xla/manifest.h."""

import ctypes
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple


class Target(NamedTuple):
    """One version of a kernel's calling convention. Exported programs store it as `str(target)`."""

    kernel: str
    version: int = 1

    def __str__(self) -> str:
        return f"jaxkern_{self.kernel}_v{self.version}"


@dataclass(frozen=True)
class Support:
    """What a library can run on one GPU.

    Attributes:
        obstacle: Why none of its kernels can run there, and the fix.
        sm90: Whether those for Hopper's tensor cores can.
    """

    obstacle: str | None = None
    sm90: bool = False


class _TargetEntry(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("version", ctypes.c_int),
        ("handler", ctypes.CFUNCTYPE(None)),
    )


class _Support(ctypes.Structure):
    _fields_ = (("obstacle", ctypes.c_char * 512), ("sm90", ctypes.c_bool))


class Manifest(ctypes.Structure):
    _fields_ = (
        ("ffi_major", ctypes.c_int64),
        ("ffi_minor", ctypes.c_int64),
        ("description", ctypes.c_char_p),
        ("target_count", ctypes.c_int64),
        ("targets", ctypes.POINTER(_TargetEntry)),
        ("has_sm90", ctypes.c_bool),
        ("probe", ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(_Support))),
    )

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        manifest = cls()
        ctypes.CDLL(str(path)).jaxkern_manifest_v2(ctypes.byref(manifest))
        return manifest

    def handlers(self) -> dict[Target, Any]:
        entries = self.targets[: self.target_count]
        return {Target(entry.name.decode(), entry.version): entry.handler for entry in entries}

    def support(self, ordinal: int) -> Support:
        """Tries the kernels on the GPU with that ordinal."""
        self.probe(ordinal, ctypes.byref(answer := _Support()))
        return Support(answer.obstacle.decode() or None, answer.sm90)
