"""How XLA is made to run a served program as one CUDA graph, in place of hundreds of launches."""

import ctypes
import threading
from functools import cache
from typing import Any

RUNS_TO_CAPTURE = 2  # XLA launches a program's kernels one by one on its first run

# XLA can crash when threads record these graphs at once. A launch does not wait for the device, so
# taking turns costs little.
LAUNCH_LOCK = threading.Lock()

OPTIONS: dict[str, Any] = {
    # Any kind of kernel that is not listed would cut the graph in two.
    "xla_gpu_enable_command_buffer": (
        "FUSION,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,CONVOLUTION,CUDNN,CUBLAS,CUBLASLT"
    ),
    "xla_gpu_graph_min_graph_size": 1,
}
SIDE_BY_SIDE = {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"}


@cache
def gpu_options(has_branches: bool = False) -> dict[str, Any]:
    """A slice fusion lets a kernel read its weights where they lie in a page, and not a copy.
    Before CUDA 12.9 it cannot join a graph, and the copy costs less than the launches."""
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    options = {**OPTIONS, "xla_gpu_enable_dynamic_slice_fusion": version.value >= 12090}
    return options | SIDE_BY_SIDE if has_branches else options
