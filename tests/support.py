"""Comparisons and probes that the tests share."""

import inspect
import math
import os
import re
import subprocess
import sys
import zlib
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkern._core.library import BINARIES

FLOATS = ["float32", "bfloat16", "float16"]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
NARROW_DTYPES = [name for name in dir(jnp) if re.fullmatch(r"float[48]_\w+|u?int[24]", name)]
IMPLEMENTATIONS = ["ffi", "xla"]
PLATFORM = "cuda" if jax.default_backend() == "gpu" else "cpu"
ROOT = Path(__file__).parent.parent
TINY = ROOT / "tests/data/bigvgan_tiny"

# Ragged (M, K, N) that between them take every kind of plan, as ops/matmul/test_plan.py checks.
PRODUCT_SIZES = [
    (75, 200, 184),
    (984, 8888, 168),
    (2440, 728, 1320),
    (72, 2296, 4856),
    (4344, 88, 1000),
    (72, 1896, 1432),
    (4376, 88, 152),
    (1288, 1784, 3096),
    (936, 2104, 4312),
]
GATED_SIZES = [(75, 200, 88), (2248, 1432, 936), (72, 136, 4264), (20, 9000, 168)]
# Ragged (batch, steps, inputs, outputs, taps) that between them take every kind of plan of the
# convolutions' kernels, as ops/conv/test_conv_plan.py checks.
CONVOLUTION_SIZES = [
    (1, 17001, 40, 24, 3),
    (1, 12001, 88, 504, 3),
    (2, 17001, 24, 56, 3),
    (3, 9001, 136, 24, 3),
    (3, 33001, 40, 24, 3),
    (3, 33001, 72, 56, 7),
    (3, 5501, 136, 376, 11),
    (3, 5501, 248, 376, 11),
    (3, 3001, 248, 288, 15),
    (2, 9001, 72, 56, 3),
    (1, 17001, 248, 24, 5),
]
SHORT_CLIP_SIZES = [
    (261, 13, 504, 88, 3),
    (1, 7, 504, 376, 11),
    (130, 61, 184, 760, 5),
    (75, 61, 40, 760, 5),
]
FEW_ROW_SIZES = [(1, 1, 1160, 3000, 1), (3, 13, 200, 264, 1), (75, 3, 1000, 328, 1)]

# The error that TF32's 11 bits allow, over a few products in a row.
TF32 = 4e-3

implementations = pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
layouts = pytest.mark.parametrize("channel_axis", [-1, -2], ids=["last", "first"])
needs_cuda_build = pytest.mark.skipif(not BINARIES["cuda"].kernels, reason="a CPU-only build")


def is_hopper():
    capability = getattr(jax.devices()[0], "compute_capability", None)
    return capability == "9.0" and BINARIES["cuda"].has_sm90


# Whether a test with `every_kernel` gets the calls of a Hopper.
FUSES = PLATFORM == "cpu" or is_hopper()


def stream(name):
    """Random numbers that depend on the name alone. JAXKERN_TEST_SEED draws them afresh."""
    seed = int(os.environ.get("JAXKERN_TEST_SEED", 0))
    return np.random.default_rng([seed, zlib.crc32(name.encode())])


def normal(rng, shape, dtype="float32", scale=1.0):
    return (scale * rng.standard_normal(shape)).astype(jnp.dtype(dtype))


def wide(array):
    return np.asarray(array).astype(np.float64)


def half_ulp(expected, dtype):
    """The rounding error of a 16-bit result. Wider types get no allowance."""
    info = jnp.finfo(dtype)
    if info.bits > 16:
        return 0.0
    exponent = np.floor(np.log2(np.maximum(abs(expected), float(info.tiny))))
    return float(info.eps) / 2 * 2**exponent


def assert_close(actual, expected, tolerance=1e-5):
    """Every element is within `tolerance` of the largest expected value, plus its own rounding."""
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    for index, (a, e) in enumerate(pairs):
        assert a.shape == e.shape
        e = wide(e)
        allowed = tolerance * abs(e).max(initial=0) + half_ulp(e, a.dtype)
        excess = abs(wide(a) - e) - allowed
        assert (excess <= 0).all(), (
            f"array {index} is off by {np.max(excess):.3g} more than allowed, "
            f"at {np.unravel_index(np.argmax(excess), e.shape)} of {e.shape}"
        )


def assert_same_bits(actual, expected):
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, e = np.asarray(a), np.asarray(e)
        assert (a.shape, a.dtype) == (e.shape, e.dtype)
        assert a.tobytes() == e.tobytes(), f"{np.sum(a != e)} of {a.size} elements differ"


def derivatives(f, primals, tangents, cotangent):
    """The value, the JVP and the gradients, from one compiled program."""

    def run(primals, tangents, cotangent):
        value, tangent = jax.jvp(f, primals, tangents)
        return value, tangent, jax.vjp(f, *primals)[1](cotangent)

    return jax.jit(run)(tuple(primals), tuple(tangents), cotangent)


def kernels_in(program):
    """The kernels that a lowered or compiled program calls."""
    return set(
        re.findall(r'(?:custom_call @|custom_call_target=")jaxkern_(\w+)_v\d', program.as_text())
    )


def passes_over_signals(compiled, size):
    """The lines of a compiled program in which XLA itself writes at least that many elements."""
    entry = compiled.as_text().partition("\nENTRY")[2]
    free = "custom-call|call|parameter|bitcast|get-tuple-element|opt-barrier|constant"
    pattern = rf"^.* = \w+\[([\d,]+)\]\S* (?!{free})[\w-]+\(.*$"
    found = re.finditer(pattern, entry, re.MULTILINE)
    return [line[0] for line in found if math.prod(map(int, line[1].split(","))) >= size]


def count_calls(compiled):
    """How many times a compiled program calls each kernel."""
    return Counter(re.findall(r'custom_call_target="jaxkern_(\w+)_v\d', compiled.as_text()))


def jit_reference(f):
    """`jax.jit` for what gives the expected values, which a CPU need not spend time optimising."""
    options = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
    return jax.jit(f, compiler_options=options if PLATFORM == "cpu" else None)


def lower_for(platform, f, *args):
    return jax.jit(f).trace(*args).lower(lowering_platforms=(platform,))


@contextmanager
def compilations():
    events = []

    def record(event, duration, **_):
        events.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(record)


def run_python(*arguments, cwd=ROOT, **environment):
    """Runs a new interpreter, which finds `jaxkern` in `cwd` and these helpers on its path."""
    path = os.pathsep.join([str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])])
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": path, **environment},
        capture_output=True,
        text=True,
        timeout=600,
    )


def run_function(f, *arguments, prelude="", **environment):
    """Calls a function of a test file in a new interpreter, with `prelude` before any backend."""
    call = f"runpy.run_path({inspect.getfile(f)!r})[{f.__name__!r}](*{arguments!r})"
    return run_python("-c", f"import runpy, jax\n{prelude}\n{call}", **environment)


@contextmanager
def printing_cache_counts():
    """Prints the hits and the misses of JAX's compilation cache."""
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    yield
    print(*(events.count(f"/jax/compilation_cache/cache_{kind}") for kind in ("hits", "misses")))


def cache_counts_of_two_processes(f, folder):
    """What `f` prints under `printing_cache_counts`, in two processes that share a cache."""
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(folder),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    runs = [run_function(f, **settings) for _ in range(2)]
    assert not any(run.returncode for run in runs), [run.stderr for run in runs]
    return [tuple(map(int, run.stdout.split())) for run in runs]


def assert_reuses_donated(f, arguments, donated):
    """With that argument donated, `f` returns its buffer, and copies and allocates nothing."""
    expected = np.array(f(*arguments))
    arguments = [jnp.array(argument, copy=True) for argument in arguments]
    address = arguments[donated].unsafe_buffer_pointer()
    compiled = jax.jit(f, donate_argnums=donated).lower(*arguments).compile()
    assert kernels_in(compiled) and not re.search(r" copy\(", compiled.as_text())
    assert compiled.memory_analysis().temp_size_in_bytes < expected.nbytes / 2
    result = compiled(*arguments)
    assert result.unsafe_buffer_pointer() == address
    assert_same_bits(result, expected)


def random_array(rng, shape, dtype):
    """Any dtype, with values over its whole range if it is an integer."""
    dtype = jnp.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    values = 4 * rng.standard_normal(shape)
    return np.asarray(values * (1 + 2j) if dtype.kind == "c" else values).astype(dtype)
