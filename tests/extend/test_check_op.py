"""`check_op` passes a right op, and says what is wrong with a wrong one."""

import re
from functools import partial

import jax
import numpy as np
import pytest

from jaxkern.extend import Target, check_op
from samples import cumsum_op, on_the_cpu, scale_op  # noqa: F401
from support import normal, run_function

pytestmark = pytest.mark.halved


def failures(*arguments, **options):
    with pytest.raises(AssertionError) as caught:
        check_op(*arguments, **options)
    return dict(re.findall(r"^- ([^:]+): (.*)", str(caught.value), re.MULTILINE))


@pytest.fixture
def arrays(rng):
    return [normal(rng, (8, 3)), normal(rng, 3)]


def test_a_right_op_passes_with_its_kernels(arrays):
    calls = check_op(scale_op(), arrays)
    without = {name for name, targets in calls.items() if "samples_scale_v2" not in targets}
    assert without == {"eager", "independent axes"}


def test_arrays_from_the_most_usual_seed():
    """A norm's tangent along x itself is nothing but rounding, in which two right ones differ."""

    def norm(x, implementation):
        squares = (x**2).sum(-1, keepdims=True)
        return x / squares**0.5 if implementation == "xla" else x * jax.lax.rsqrt(squares)

    check_op(norm, [np.float32(np.random.default_rng(0).standard_normal((8, 33)))], checks=["jvp"])


def test_a_wrong_backward_kernel(arrays):
    failed = failures(scale_op(), arrays, {"mistake": "keeps the last row"})
    assert re.match(r"gradient 1 differs in 3 of 3 elements, first at \[0\]", failed["grad"])
    assert not failed.keys() & {"jit", "jvp", "vmap"}


@pytest.mark.parametrize(
    "wrap",
    [lambda op: op, partial, lambda op: jax.jit(op, static_argnames=["axis", "implementation"])],
)
@pytest.mark.parametrize(("axis", "core_axes"), [(-1, []), (-2, [-1]), (-1, [-2]), (-3, [-1])])
def test_an_axis_that_is_wrongly_declared_independent(rng, wrap, axis, core_axes):
    op, checks = wrap(cumsum_op(core_axes)), ["jit", "grad", "independent axes"]
    failed = failures(op, [normal(rng, (4, 3, 2))], {"axis": axis}, checks=checks)
    assert list(failed) == ["independent axes"]
    assert failed["independent axes"].startswith(
        f"cumsum on the halves of axis {axis}: result differs"
    )


def test_the_meshes_catch_a_first_axis_that_is_not_independent(rng):
    checks = ["Explicit mesh", "shard_map"]
    assert (
        list(failures(cumsum_op([-1]), [normal(rng, (4, 3))], {"axis": -2}, checks=checks))
        == checks
    )


def test_a_missing_kernel_is_not_hidden_by_the_formula(arrays):
    failed = failures(scale_op(backward=Target("absent")), arrays, checks=["jit", "grad"])
    assert list(failed) == ["grad"] and "has no target absent v1" in failed["grad"]


def test_a_nan_is_a_difference(arrays):
    def op(x, w, implementation):
        return scale_op()(x, w, gain=1 if implementation == "xla" else float("nan"))

    assert "nan for" in failures(op, arrays, checks=["jit"])["jit"]


def check_on_one_device():
    assert len(jax.devices()) == 1
    x = np.linspace(0, 1, 12, dtype="float32").reshape(4, 3)
    check_op(cumsum_op([-1]), [x])
    assert "independent axes" in failures(cumsum_op([]), [x], checks=["independent axes"])


def test_it_needs_only_one_device():
    prelude = f"import sys; sys.path.insert(0, {__file__.rpartition('/')[0]!r})"
    process = run_function(check_on_one_device, prelude=prelude, JAX_PLATFORMS="cpu")
    assert process.returncode == 0, process.stderr


def test_bad_arguments(arrays):
    with pytest.raises(ValueError, match="each of checks must be one of 'eager'"):
        check_op(scale_op(), arrays, checks=["gradient"])
    with pytest.raises(ValueError, match="args must be a list"):
        check_op(scale_op(), arrays[0])
