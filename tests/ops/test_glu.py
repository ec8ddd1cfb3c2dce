"""The gated units against torch in float64."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import torch_reference as reference
from jaxkern import geglu, glu, swiglu
from support import (
    FLOATS,
    assert_close,
    assert_same_bits,
    derivatives,
    implementations,
    normal,
    wide,
)

activations = pytest.mark.parametrize("activation", reference.ACTIVATIONS)


def check(rng, primals, implementation="ffi", **options):
    def ours(x, gate=None):
        return glu(x, gate=gate, implementation=implementation, **options)

    result = jax.eval_shape(ours, *primals)
    directions = (
        [normal(rng, p.shape, p.dtype) for p in primals],
        normal(rng, result.shape, result.dtype),
    )
    expected = reference.derivatives(partial(reference.glu, **options), primals, *directions)
    assert_close(derivatives(ours, primals, *directions), expected, 1e-6)


@implementations
@activations
@pytest.mark.parametrize("dtype", FLOATS)
def test_activations(rng, implementation, activation, dtype):
    check(rng, [normal(rng, (5, 48), dtype, 2)], implementation, activation=activation)


@activations
@pytest.mark.parametrize("dtype", FLOATS)
def test_two_arrays_of_an_odd_size(rng, activation, dtype):
    check(rng, [normal(rng, (3, 1371), dtype, 2) for _ in range(2)], activation=activation)


@pytest.mark.parametrize("gate_first", [False, True])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((2, 6840), -1),
        ((2, 6), -1),
        ((700, 2), 1),
        ((2,), 0),
        ((6, 5, 8), 0),
        ((3, 10, 8), 1),
        ((3, 2, 7), -2),
    ],
    ids=str,
)
def test_axes_and_misaligned_halves(rng, shape, axis, gate_first):
    check(
        rng, [normal(rng, shape, "bfloat16")], activation="silu", axis=axis, gate_first=gate_first
    )


@implementations
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("limit", "offset"), [(7.0, 1.0), (2, 0), (None, -0.25), (np.inf, 1)])
def test_gpt_oss_s_clamped_unit(rng, implementation, dtype, limit, offset):
    x = normal(rng, (5, 2 * 171), dtype, 5)
    x[0] = np.resize([7, -7, 2, -2, 7], x.shape[1])  # where torch's slope is still 1
    options = {"activation": "quick_gelu", "limit": limit, "value_offset": offset}
    check(rng, [x], implementation, gate_first=True, **options)


@implementations
def test_a_limit_keeps_a_nan_and_tames_an_infinity(implementation):
    value, gate = np.float32([[np.nan, 1, np.inf, -np.inf], [1, np.nan, np.inf, 1]])
    y = glu(value, gate=gate, activation="relu", limit=2, implementation=implementation)
    np.testing.assert_array_equal(y, [np.nan, np.nan, 4, -2])


def assert_within_a_millionth(actual, expected, value):
    scale = np.maximum(1, np.maximum(abs(value), abs(expected)))
    assert (abs(wide(actual) - expected) <= 1e-6 * scale).all()


def test_geglu_on_tensorrt_llm_s_case(rng):
    x = rng.random((12, 2, 96), np.float32)
    y = geglu(x, implementation="ffi")
    assert y.shape == (12, 2, 48)
    assert_within_a_millionth(
        y, reference.value(partial(reference.glu, activation="gelu_erf"), x), x[..., :48]
    )


@activations
@pytest.mark.parametrize("limit", [8, 200])
def test_accuracy_across_gates(rng, activation, limit):
    gate = np.linspace(-limit, limit, 200_000, dtype=np.float32)
    primals, ones = (normal(rng, gate.shape, scale=3), gate), np.ones_like(gate)
    directions = (0 * ones, ones), ones
    ours = derivatives(
        lambda x, g: glu(x, gate=g, activation=activation, implementation="ffi"),
        primals,
        *directions,
    )
    expected = reference.derivatives(
        partial(reference.glu, activation=activation), primals, *directions
    )
    for actual, exact in zip(jax.tree.leaves(ours), jax.tree.leaves(expected), strict=True):
        assert_within_a_millionth(actual, exact, primals[0])


@implementations
def test_known_values(implementation):
    def at(op, x, **options):
        return float(op(jnp.array(x), implementation=implementation, **options)[0])

    assert at(swiglu, [1, 2]) == pytest.approx(1.7616, abs=5e-5)
    assert at(swiglu, [1, 2], gate_first=True) == pytest.approx(1.4621, abs=5e-5)
    assert at(geglu, [1, -3]) == pytest.approx(-0.0040497, abs=2e-7)
    assert at(geglu, [1, -3], approximate=True) == pytest.approx(-0.0036374, abs=2e-7)
    assert at(glu, [3, 0]) == 1.5


@activations
def test_extreme_gates_match_the_formula(activation):
    gate = np.float32([np.nan, np.inf, -np.inf, 1e30, -1e30, 1e-30, 0])
    f = partial(glu, np.ones_like(gate), gate=gate, activation=activation)
    np.testing.assert_allclose(f(implementation="ffi"), f(implementation="xla"), 1e-6, 1e-30)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_16_bit_value_converts_and_rounds_as_numpy_does(dtype):
    x = np.arange(2**16, dtype=np.uint16).view(jnp.dtype(dtype))
    gate = np.full(x.shape, 1.5, x.dtype)  # many exact ties, and some overflow
    with np.errstate(all="ignore"):
        expected = (x.astype(np.float32) * 1.5).astype(x.dtype)
        compared = ~(abs(x.astype(np.float32)) < 2.0**-126)  # XLA's CPU threads flush these
        actual = np.asarray(glu(x, gate=gate, activation="relu", implementation="ffi"))
        np.testing.assert_array_equal(wide(actual[compared]), wide(expected[compared]))


def test_mixed_dtypes_promote(rng):
    x, gate = normal(rng, 9, "bfloat16"), normal(rng, 9)
    assert_same_bits(swiglu(x, gate=gate), swiglu(np.float32(x), gate=gate))


@implementations
@pytest.mark.parametrize("shape", [(0, 4), (3, 0)], ids=str)
def test_empty_input(implementation, shape):
    y, pull = jax.vjp(partial(geglu, implementation=implementation), jnp.ones(shape))
    assert y.shape == (shape[0], shape[1] // 2)
    assert pull(y)[0].shape == shape


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"x": np.ones((2, 7), jnp.bfloat16)},
            ValueError,
            r"even size on axis -1, got shape \(2, 7\)",
        ),
        ({"x": 1.0}, ValueError, "axis=-1 is out of range"),
        ({"activation": "gelu"}, ValueError, "'gelu_erf'.*'gelu_tanh'"),
        ({"activation": jax.nn.silu}, ValueError, "activation must be one of"),
        ({"limit": 0}, ValueError, "limit must be positive"),
        ({"limit": np.nan}, ValueError, "limit must not be NaN"),
        ({"limit": "7"}, TypeError, "limit must be a constant real number"),
        ({"limit": True}, TypeError, "limit must be a constant real number"),
        ({"value_offset": np.ones(2)}, TypeError, "value_offset must be a constant real"),
        ({"value_offset": np.inf}, ValueError, "value_offset must be finite"),
        ({"gate": np.ones(4)}, ValueError, r"gate must have x's shape \(2, 4\), got \(4,\)"),
        ({"gate": np.ones((2, 4)), "gate_first": True}, ValueError, "cannot be used with gate="),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        glu(**{"x": np.ones((2, 4)), **options})


@implementations
@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_derivatives_are_finite_wherever_the_value_is(implementation, activation, dtype):
    gate = jnp.array([-3e38, -1e20, -1e13, -2e3, 2e3, 1e13, 1e20, 1e38], dtype)
    if is_squared := activation == "squared_relu":  # whose value overflows sooner
        gate = gate[:-2]

    def f(gate):
        value = jnp.full_like(gate, 2)
        return glu(value, gate=gate, activation=activation, implementation=implementation)

    below, above = reference.FAR_SLOPES.get(activation, (0, 1))
    slope = jnp.where(gate > 0, 4 * gate if is_squared else 2 * above, 2 * below).astype(dtype)
    _, tangent, (gradient,) = derivatives(f, [gate], [jnp.ones_like(gate)], jnp.ones_like(gate))
    np.testing.assert_array_equal([tangent, gradient], [slope, slope])
    curvature = jax.grad(lambda gate: jax.grad(lambda g: f(g).sum())(gate).sum())(gate)
    np.testing.assert_array_equal(curvature, 4 * (gate > 0) * is_squared)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", [(3, 1710), (9, 1365), (8300, 6), (9001, 3)], ids=str)
def test_misaligned_halves_in_every_slab(rng, dtype, shape):
    x, dx = (normal(rng, (shape[0], 2 * shape[1]), dtype) for _ in range(2))
    directions = [dx], normal(rng, shape, dtype)
    assert_close(
        derivatives(partial(geglu, implementation="ffi"), [x], *directions),
        reference.derivatives(partial(reference.glu, activation="gelu_erf"), [x], *directions),
    )
