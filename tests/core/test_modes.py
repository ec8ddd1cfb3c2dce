"""Every op under JAX's global modes. The whole suite also runs with warnings as errors."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from op_table import ROWS
from subject import Subject
from support import PLATFORM, assert_close, assert_same_bits, kernels_in

pytestmark = pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)


@pytest.fixture
def subject(row, rng):
    return Subject(row, rng)


def all_passes(subject, implementation=...):
    """The value, the JVP and the gradients, by the kernels unless `implementation` is given."""
    if implementation is ...:
        implementation = subject.row.implementation_on(PLATFORM)
    op = partial(subject.row.function, implementation=implementation)

    def transform(f):
        def run(floats):
            value, pull = jax.vjp(f, floats)
            return jax.jvp(f, [floats], [floats]), pull(value)

        return run

    return subject.on_floats(transform)(op)


@contextmanager
def strict():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


MODES = {
    "x64": jax.enable_x64,
    "debug_nans": partial(jax.debug_nans, True),
    "disable_jit": jax.disable_jit,
    "strict promotion": strict,
    "compile-time eval": jax.ensure_compile_time_eval,
    "checks": partial(jax.enable_checks, True),
    "leaks": jax.checking_leaks,
}


@pytest.mark.parametrize("mode", MODES)
def test_a_mode_changes_no_result(subject, mode):
    expected = jax.jit(all_passes(subject, "xla"))(*subject.arrays)
    arrays = jax.device_put(subject.arrays)
    with MODES[mode]():
        results = jax.jit(all_passes(subject))(*arrays)
    subject.row.assert_close(results, expected)
    assert {result.dtype.name for result in jax.tree.leaves(results)} == {"float32"}


@pytest.mark.parametrize("implementation", [..., "xla"], ids=["ours", "xla"])
def test_strict_promotion_in_16_bits(subject, implementation):
    arrays = [a.astype(jnp.bfloat16) if a.dtype == np.float32 else a for a in subject.arrays]
    with strict():
        results = jax.eval_shape(all_passes(subject, implementation), *arrays)
    values, gradients = ({each.dtype.name for each in jax.tree.leaves(part)} for part in results)
    assert values == {"float32" if subject.row.widens else "bfloat16"} and gradients == {"bfloat16"}


def test_float64_keeps_its_precision(row, subject, x64):
    """Against central differences, which float32 anywhere would spoil."""
    arrays = [a.astype(np.float64 if a.dtype == np.float32 else np.int64) for a in subject.arrays]
    f = jax.jit(subject.close_over(row.function, arrays))
    floats = [a for a in arrays if a.dtype == np.float64]
    above, below = (f([(1 + step) * a for a in floats]) for step in (1e-6, -1e-6))
    assert_close(jax.jvp(f, [floats], [floats])[1], (above - below) / 2e-6, 1e-8)


def test_debug_nans_stops_at_a_nan(row, subject):
    first = jnp.full_like(subject.arrays[0], jnp.nan)
    subject.arrays[1:] = [np.ones_like(a) for a in subject.arrays[1:]]
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        jax.jit(row.function)(first, *subject.arrays[1:])


def test_compile_time_evaluation_leaves_no_kernel_in_the_program(every_kernel, row, subject):
    op = partial(row.function, implementation=row.implementation)

    def constant():
        with jax.ensure_compile_time_eval():
            return op(*subject.arrays)

    assert kernels_in(jax.jit(lambda: op(*subject.arrays)).lower())
    assert not kernels_in(jax.jit(constant).lower())
    assert_close(jax.jit(constant)(), op(*subject.arrays))


def test_eval_shape(subject):
    ours, formula = (jax.eval_shape(all_passes(subject, i), *subject.arrays) for i in (..., "xla"))
    assert ours == formula


def test_calls_from_eight_threads(row, subject, rng):
    f = jax.jit(all_passes(subject))
    inputs = [[operand.sample(rng) for operand in row.operands] for _ in range(64)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda arrays: jax.device_get(f(*arrays)), inputs))
        eager = list(pool.map(lambda arrays: row.function(*arrays), inputs))
    assert_same_bits(results, [f(*arrays) for arrays in inputs])
    tolerance = row.tolerance if row.fused else 1e-5  # differentiation runs other kernels
    assert_close(eager, [value for (value, _), _ in results], tolerance)


def test_an_eager_call_compiles_once_for_each_shape(row, subject, rng, caplog, cold_caches):
    def compilations():
        caplog.clear()
        with jax.log_compiles():
            all_passes(subject)(*(jnp.asarray(operand.sample(rng)) for operand in row.operands))
        return sum(record.getMessage().startswith("Compiling") for record in caplog.records)

    assert compilations() > 0
    assert compilations() == 0
