"""Where the files are that an extension builds with."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent.parent


def cmake_dir() -> Path:
    """The folder to give CMake as `jaxkern_DIR`. scikit-build-core finds it without being told."""
    return _root() / "cmake"


def include_dir() -> Path:
    """The folder of the headers, for an editor. `jaxkern_add_library` adds it to a build."""
    return _root() / "include"


def _root() -> Path:
    """An installation has them in the package, and a checkout beside it."""
    return _PACKAGE if (_PACKAGE / "cmake").is_dir() else _PACKAGE.parent / "ffi_src"
