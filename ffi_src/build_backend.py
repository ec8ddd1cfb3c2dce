"""scikit-build-core, plus the CUDA packages that suit this machine's g++ and C library.

No environment marker can tell those, so `pyproject.toml` cannot make the choice.
"""

import os
import platform
import shutil
import subprocess
from typing import Any

from scikit_build_core import build

build_editable, build_sdist, build_wheel = (
    build.build_editable,
    build.build_sdist,
    build.build_wheel,
)
get_requires_for_build_sdist = build.get_requires_for_build_sdist
prepare_metadata_for_build_editable = build.prepare_metadata_for_build_editable
prepare_metadata_for_build_wheel = build.prepare_metadata_for_build_wheel

_TOOLKIT = ["nvidia-cuda-nvcc", "nvidia-nvvm", "nvidia-cuda-crt", "nvidia-cuda-runtime"]


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return [*build.get_requires_for_build_wheel(config_settings), *_cuda_packages()]


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:
    return [*build.get_requires_for_build_editable(config_settings), *_cuda_packages()]


def _cuda_packages() -> list[str]:
    """CuTe's headers, and a compiler for machines that have none."""
    is_off = os.environ.get("JAXKERN_CUDA", "").lower() in ("0", "off", "no", "false")
    if is_off or platform.system() != "Linux":
        return []
    # The older the compiler, the more drivers can read its PTX.
    toolkit, cccl = ("13.0", "13.0") if _suits_cuda_13_0() else ("13.4", "13.3.4")
    compiler = [f"{name}=={toolkit}.*" for name in _TOOLKIT]
    return [*compiler, f"nvidia-cuda-cccl=={cccl}.*", "nvidia-cutlass==4.2.*"]


def _suits_cuda_13_0() -> bool:
    """It refuses g++ 16, and its `rsqrt` clashes with the one that glibc 2.42 added."""
    glibc = [int(part) for part in platform.libc_ver()[1].split(".") if part.isdigit()]
    compiler = shutil.which(os.environ.get("CUDAHOSTCXX", "gcc"))
    version = subprocess.check_output([compiler, "-dumpversion"], text=True) if compiler else "0"
    return glibc < [2, 42] and int(version.partition(".")[0]) < 16
