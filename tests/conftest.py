"""The suite runs on JAX's default device, with four CPU devices beside it for the mesh tests."""

import gc
import os
import shutil
import tempfile
import zlib
from collections import Counter

import hypothesis
import jax
import pytest

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # workers share the GPU
# XLA's autotuner can take most of a GPU for scratch, and JAX never gives memory back.
WORKER = os.environ.get("PYTEST_XDIST_WORKER")
WORKERS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
if WORKERS > 2 and "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:
    os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", str(2 / WORKERS))
jax.config.update("jax_num_cpu_devices", 4)

# Each example compiles, so there are few. JAXKERN_TEST_EXAMPLES asks for more, and for fresh ones.
EXAMPLES = int(os.environ.get("JAXKERN_TEST_EXAMPLES", 0))
hypothesis.settings.register_profile(
    "jaxkern",
    max_examples=EXAMPLES or 15,
    derandomize=not EXAMPLES,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("jaxkern")


CACHE_KEY = jax.make_user_context(None)  # JAX's caches tell its values apart
MANY_CASES = 16  # of one test of an op's values


def pytest_addoption(parser):
    parser.addoption(
        "--sample",
        type=int,
        choices=[0, 1],
        help="which of two disjoint samples to take from the tests that have many cases",
    )


def pytest_collection_modifyitems(config, items):
    """CI gives the oldest JAX and the newest a sample each. That is a quarter of the op table's
    tests, in a pattern that has every row and every transform, and half of the other long lists."""
    if (sample := config.getoption("sample", None)) is None:
        return
    from op_table import ROWS

    rank = {row.name: index for index, row in enumerate(ROWS)}
    cases = Counter(item.nodeid.partition("[")[0] for item in items)

    def is_kept(item):
        params = dict(item.callspec.params) if hasattr(item, "callspec") else {}
        row = params.pop("row", None)
        name = row.split()[0] if isinstance(row, str) else getattr(row, "name", None)
        test = item.nodeid.partition("[")[0]
        if item.get_closest_marker("halved") or (
            test.startswith("tests/ops/") and cases[test] >= MANY_CASES
        ):
            return zlib.crc32(item.name.encode()) % 2 == sample
        if name not in rank or item.path.name == "test_overlap.py":  # which differs by version
            return True
        words = [item.originalname, *(value for value in params.values() if type(value) is str)]
        return (rank[name] + zlib.crc32(" ".join(words).encode())) % 4 == sample

    items[:] = filter(is_kept, items)


def pytest_configure(config):
    """Many tests compile the same reference program, so a run's workers share a cache of them."""
    if not WORKER:
        os.environ["JAXKERN_TEST_CACHE"] = folder = tempfile.mkdtemp()
        config.add_cleanup(lambda: shutil.rmtree(folder))
    jax.config.update("jax_compilation_cache_dir", os.environ["JAXKERN_TEST_CACHE"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # An entry that another worker is still writing is compiled again.
    config.addinivalue_line("filterwarnings", "ignore:Error reading persistent compilation cache")


def pytest_collection_finish():
    """By default, a tenth of the suite's time goes to searching imports and caches for cycles."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    # Compiling is most of the suite's time on a CPU. But optimisations can expose faults of ours.
    is_default = jax.default_backend() == "gpu" or item.get_closest_marker("default_flags")
    jax.config.update("jax_disable_most_optimizations", not is_default)
    needs_gpu = item.get_closest_marker("gpu") or item.get_closest_marker("huge")
    if needs_gpu and jax.default_backend() != "gpu":
        pytest.skip("needs a CUDA GPU, and JAX found none")


@pytest.fixture
def rng(request):
    """Each test has its own stream."""
    from support import stream  # which starts a backend, and so must follow the settings above

    return stream(request.node.name)


@pytest.fixture
def cold_caches(request):
    """As after `jax.clear_caches()`, without making every later test trace everything again."""
    with CACHE_KEY(request.node.nodeid):
        yield


@pytest.fixture
def every_kernel():
    """The GPU's kernels, or on a CPU the naive launchers for those that it lacks."""
    import naive

    with naive.kernels_on_this_platform():
        yield


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
