"""What a native library says about itself. The layouts are those of ffi_src/xla/manifest.h."""

import ctypes
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import jax

ABI_VERSION = 4  # ffi_src/include/jaxkern/abi.h says what it covers


@dataclass(frozen=True)
class Target:
    """A kernel of a library, as its `jaxkern::Target` names it in C++.

    Args:
        name: The name there.
        version: The version there. Exported programs store both.
        workspace: For a kernel that needs scratch memory. It takes the formula's arguments, with
            a shape and a dtype in place of each array, and returns a `jax.ShapeDtypeStruct`.
    """

    name: str
    version: int = 1
    _: KW_ONLY
    workspace: Callable[..., jax.ShapeDtypeStruct] | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or type(self.version) is not int:
            raise TypeError(
                f"name must be a string and version an integer, got {self.name!r} and "
                f"{self.version!r}"
            )
        if not (self.workspace is None or callable(self.workspace)):
            raise TypeError(
                "workspace must be a function of the formula's arguments, such as `lambda *_, "
                f"**__: jax.ShapeDtypeStruct((1000,), 'float32')`; got {self.workspace!r}"
            )

    def full_name(self, library: str = "jaxkern") -> str:
        """That of the custom call, as lowered programs show it."""
        return f"{library}_{self.name}_v{self.version}"


@dataclass(frozen=True)
class Support:
    """What a library can run on one GPU.

    Attributes:
        obstacle: Why none of its kernels can run there, and the fix.
        sm90: Whether those for Hopper's tensor cores can.
    """

    obstacle: str | None = None
    sm90: bool = False


def abi_version(shared_object: ctypes.CDLL) -> int | None:
    """That of the headers which it was built with, if it says."""
    function = getattr(shared_object, "jaxkern_abi_version", None)
    return function() if function else None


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
    def read(cls, shared_object: ctypes.CDLL) -> "Manifest":
        manifest = cls()
        shared_object.jaxkern_manifest(ctypes.byref(manifest))
        return manifest

    def handlers(self) -> dict[Target, Any]:
        entries = self.targets[: self.target_count]
        return {Target(entry.name.decode(), entry.version): entry.handler for entry in entries}

    def support(self, ordinal: int) -> Support:
        """Tries the kernels on the GPU with that ordinal."""
        self.probe(ordinal, ctypes.byref(answer := _Support()))
        return Support(answer.obstacle.decode() or None, answer.sm90)
