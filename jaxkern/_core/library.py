"""Finds a library's shared objects: jaxkern's own, or an extension's."""

import os
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path

import jax

from jaxkern._core.binary import XLA_PLATFORMS, Binary, load

Folder = str | os.PathLike[str]

TARGET_NAMES: set[str] = set()  # of all libraries, as XLA knows them
_LOADED: dict[tuple[str, str], tuple[object, Binary]] = {}


class Library:
    """The kernels that CMake's `jaxkern_add_library` built. Loading them starts no backend.

    A file that is missing or cannot be used is no error here. An op that needs it says why.

    Args:
        name: As given to `jaxkern_add_library`. A process can load one library of each name.
        folder: Where the library was installed, or several to try, such as a package's `__path__`.
    """

    def __init__(self, name: str, folder: Folder | Iterable[Folder]) -> None:
        if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
            raise ValueError(f"name must be that in libNAME_cpu.so, such as 'norms'; got {name!r}")
        given = [folder] if isinstance(folder, str | os.PathLike) else folder
        folders = [Path(each).resolve() for each in given]
        self.name = name
        self.binaries = {platform: _load(name, folders, platform) for platform in XLA_PLATFORMS}
        targets = {t.full_name(name) for binary in self.binaries.values() for t in binary.targets}
        for target in sorted(targets - TARGET_NAMES):
            jax.ffi.register_ffi_target_as_batch_partitionable(target)
            TARGET_NAMES.add(target)

    def __deepcopy__(self, memo: object) -> "Library":
        """It stands for code that the process has loaded once."""
        return self

    def __repr__(self) -> str:
        statuses = (f"{platform}: {binary.status}" for platform, binary in self.binaries.items())
        return f"<Library {self.name}. {'. '.join(statuses)}>"


def _find(folders: Sequence[Path], filename: str) -> Path | None:
    return next((folder / filename for folder in folders if (folder / filename).exists()), None)


def _load(name: str, folders: Sequence[Path], platform: str) -> Binary:
    if not (path := _find(folders, f"lib{name}_{platform}.so")):
        return Binary(_why_missing(name, folders, platform))
    # XLA keeps a target's first handler, and the dynamic loader a path's first contents.
    build = path, path.stat().st_mtime_ns
    if (name, platform) not in _LOADED:
        if not (binary := load(name, path, platform)).targets:
            return binary
        _LOADED[name, platform] = build, binary
    loaded_build, binary = _LOADED[name, platform]
    if loaded_build != build:
        raise RuntimeError(
            f"another build of a library named {name} is loaded already. To load {path}, restart "
            "Python, or build it under another name."
        )
    return binary


def _why_missing(name: str, folders: Sequence[Path], platform: str) -> str:
    if platform == "cpu" or not _find(folders, f"lib{name}_cpu.so"):
        return (
            f"there is no lib{name}_{platform}.so in {' or '.join(map(str, folders))}. If that is "
            "a source tree that has not been built, run `pip install .` in it"
        )
    if note := _find(folders, f"lib{name}_cuda_failure.txt"):
        return f"this is a CPU-only build, because {note.read_text(encoding='utf-8').strip()}"
    return f"this is a CPU-only build; reinstall {name} on Linux with JAXKERN_CUDA=ON"


# This package's folder, then the installed copy that a source checkout shadows.
_installed = (str(each.locate_file("jaxkern")) for each in metadata.distributions(name="jaxkern"))
OWN_FOLDERS = [Path(__file__).parent.parent, *map(Path, _installed)]
JAXKERN = Library("jaxkern", OWN_FOLDERS)
BINARIES = JAXKERN.binaries
