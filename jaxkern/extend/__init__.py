"""Gives a kernel of your own `grad`, `jvp`, `vmap`, sharding and export. See docs/extending.md."""

from jaxkern._core.library import Library
from jaxkern._core.manifest import Target
from jaxkern.extend.checking import check_op
from jaxkern.extend.op import Op
from jaxkern.extend.paths import cmake_dir, include_dir

__all__ = ["Library", "Op", "Target", "check_op", "cmake_dir", "include_dir"]
