"""Depthwise layers against torch in float64. A CPU runs the GPU's calls."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from convolutions import layer
from fused_layers import LEAKY, cases, fused
from jaxkern import Snake, conv1d, conv_transpose1d
from jaxkern._core import auto_mesh, partitioning
from jaxkern.ops.activations import ACTIVATIONS
from jaxkern.ops.conv import depthwise as primitives
from support import (
    FLOATS,
    assert_close,
    assert_same_bits,
    count_calls,
    implementations,
    kernels_in,
    normal,
    passes_over_signals,
)

pytestmark = pytest.mark.usefixtures("every_kernel")
floats = pytest.mark.parametrize("dtype", FLOATS)


def depthwise(batch, steps, channels, taps, multiplier=1, make=fused, **options):
    return make(batch, steps, channels, channels * multiplier, taps, groups=channels, **options)


linear = partial(depthwise, make=layer)
up = partial(depthwise, transposed=True)


@implementations
@cases(
    linear(2, 301, 72, 4, padding="CAUSAL"),
    linear(3, 1, 2, 7),
    linear(2, 3, 8, 3, dilation=9),
    linear(1, 150, 5, 64, residual=True),
    linear(2, 211, 8, 5, dilation=9, padding=(-2, 41)),
    linear(2, 203, 16, 12, stride=2, padding=5),
    linear(2, 99, 3, 2, stride=5, dilation=3),
    linear(1, 90, 8, 3, stride=4, dilation=6, padding=(5, 0)),
    linear(2, 77, 8, 12, transposed=True, stride=2, padding=(5, 3)),
    linear(2, 9, 7, 2, transposed=True, stride=5, padding=-1),
)
def test_a_linear_layer_is_rounded_once(rng, case, implementation):
    case.check(rng, "float32", implementation)


@floats
@cases(
    depthwise(2, 141, 136, 4, before=None, activation="silu", padding="CAUSAL"),
    depthwise(2, 301, 8, 3, before=None, activation="gelu_tanh", dilation=2, scale=3, residuals=1),
    depthwise(2, 150, 24, 7, before="snake", dilation=3, residuals=1),
    depthwise(2, 75, 13, 31, before="elu", activation="gelu_erf", residuals=5, scale=0.5),
    depthwise(2, 100, 8, 9, before="snake", stride=3, activation="silu", scale=-2),
    up(2, 40, 16, 7, before="sigmoid", stride=3, padding=2, activation="elu"),
)
def test_the_whole_fused_layer(rng, case, dtype):
    case.check(rng, dtype)


@implementations
@cases(
    depthwise(2, 40, 3, 5, multiplier=4, before="snake", activation="silu"),
    up(2, 11, 8, 4, multiplier=2, stride=2, padding=1),
    depthwise(2, 30, 8, 3, before="anti-aliased snake"),
    depthwise(1, 100, 8, 65),
    up(1, 3, 2, 2, stride=300, padding=0),
)
def test_a_multiplier_and_what_the_kernel_leaves_to_others(rng, case, implementation):
    case.check(rng, "float16", implementation)


@pytest.mark.parametrize("stride", [1, 5, 63, 256])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.halved
def test_the_largest_windows_fit_99_kb_of_shared_memory(rng, stride, transposed):
    """The naive launchers check that."""
    options = {"before": None, "activation": "silu", "stride": stride, "padding": 0}
    depthwise(1, 3 if transposed else 600, 8, 64, transposed=transposed, **options).check(
        rng, "float16"
    )


@pytest.mark.parametrize("name", [*ACTIVATIONS, ("leaky_relu", -2.5)], ids=str)
@pytest.mark.halved
def test_every_activation(rng, name):
    depthwise(2, 19, 8, 3, before=name).check(rng, "float32")
    depthwise(2, 19, 8, 3, before=None, activation=name).check(rng, "float32")


@pytest.mark.gpu
@floats
@cases(
    depthwise(3, 4099, 1032, 4, before=None, activation="silu", padding="CAUSAL"),
    depthwise(9, 9001, 520, 2, before=None, activation="elu", padding=(-3, 7)),
    depthwise(2, 70001, 72, 7, before="snake", dilation=9, residuals=1),
    depthwise(37, 750, 200, 31, before=None),
    depthwise(5, 9001, 136, 64, before=None, activation="tanh"),
    depthwise(5, 9001, 131, 17, before=LEAKY, activation="silu", residuals=2),
    depthwise(3, 30001, 128, 41, before=None, stride=4, activation="silu"),
    depthwise(2, 30001, 64, 3, before=None, stride=256),
    depthwise(2, 30001, 64, 3, before=None, dilation=1024),
    up(3, 9001, 136, 12, before="snake", stride=2, padding=5),
    up(3, 301, 72, 64, before=None, stride=33, padding=5, activation="silu"),
)
def test_long_signals(rng, case, dtype):
    case.check(rng, dtype)


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.gpu) for n in range(4, 60))]
)
def test_random_layers(rng, seed):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    taps, stride = pick(1, 2, 3, 4, 5, 8, 9, 17, 33, 64), pick(1, 1, 1, 2, 3, 7, 20)
    sizes = pick(1, 3), int(rng.integers(4, 700)), pick(2, 8, 33, 64, 72), taps
    options = {
        "before": pick(None, "elu", "snake"),
        "activation": pick(None, "silu"),
        "stride": stride,
    }
    if rng.random() < 0.3:
        case = up(*sizes, padding=(pick(0, 1), pick(-3, 0, 2)), **options)
    else:
        dilation = pick(1, 1, 2, 5)
        wide = (taps - 1) * dilation + pick(2, 9), pick(-2, 0)
        padding = pick("SAME", "CAUSAL", wide, wide[::-1])
        case = depthwise(*sizes, dilation=dilation, padding=padding, **options)
    case.check(rng, pick(*FLOATS))


@pytest.mark.parametrize(
    ("steps", "dtype"),
    [(30, "float16"), *(pytest.param(3001, d, marks=pytest.mark.gpu) for d in FLOATS)],
)
@cases(
    depthwise(0, 0, 8, 4, before=None, padding="CAUSAL", activation="silu", residuals=1),
    depthwise(0, 0, 5, 4, before="sigmoid", dilation=3, padding=(2, 11), scale=2),
    depthwise(0, 0, 72, 7, before="snake", stride=3),
    up(0, 0, 8, 7, before="elu", stride=3, padding=(2, 1), activation="tanh"),
)
def test_each_row_gives_what_it_would_alone(rng, case, steps, dtype):
    case.check_lengths(rng, dtype, steps)


@implementations
def test_nan_reaches_only_its_own_channel_and_window(rng, implementation):
    x, kernel = normal(rng, (3, 50, 8)), normal(rng, (5, 1, 8))
    x[1, 0, 3] = np.nan
    y = conv1d(x, kernel, groups=8, dilation=2, padding="CAUSAL", implementation=implementation)
    assert np.argwhere(np.isnan(y)).tolist() == [[1, step, 3] for step in range(0, 10, 2)]


@pytest.mark.default_flags
@pytest.mark.parametrize("before", [None, "elu", "snake"])
def test_training_is_two_kernels_that_keep_only_the_operands(rng, before):
    case = depthwise(2, 200, 64, 4, before=before, activation="silu", scale=2)
    (arrays, g), f = case.sample(rng, "bfloat16"), case.function(lengths=np.int32([9, 200]))

    def passes(g, *arrays):
        y, pull = jax.vjp(f, *arrays)
        return y, pull(g)

    compiled = jax.jit(passes).lower(g, *arrays).compile()
    assert count_calls(compiled) == {"depthwise_conv1d": 1, "depthwise_conv1d_cotangent": 1}
    assert not passes_over_signals(compiled, g.size)
    kept = jax.tree.leaves(jax.vjp(f, *arrays)[1])
    assert [each.shape for each in kept if each.size >= g.size] == [arrays[0].shape]
    assert_same_bits(compiled(g, *arrays), compiled(g, *arrays))


@pytest.mark.parametrize("wanted", [0, 1, 2, 3])
def test_one_gradient_alone(rng, wanted):
    case = depthwise(2, 50, 8, 4, before="snake", activation="silu" if wanted % 2 else None)
    arrays, g = case.sample(rng, "float32")

    def gradient(implementation):
        return jax.grad(lambda *a: jnp.vdot(case.function(implementation)(*a), g), wanted)(*arrays)

    assert_close(gradient("ffi"), gradient("xla"))


def test_second_derivatives(rng):
    case = depthwise(2, 20, 8, 3, before="snake", activation="tanh", residuals=1)
    arrays, _ = case.sample(rng, "float32")

    def curvature(implementation):
        gradient = jax.grad(lambda arrays: (case.function(implementation)(*arrays) ** 2).sum())
        return jax.jit(lambda arrays: jax.jvp(gradient, [arrays], [arrays]))(arrays)

    assert_close(curvature("ffi"), curvature("xla"))


@pytest.mark.parametrize("shape", [(0, 9, 8), (2, 0, 8)], ids=str)
def test_an_empty_signal_has_zero_gradients(shape):
    f = partial(conv1d, groups=8, implementation="ffi")
    y, pull = jax.vjp(f, jnp.ones(shape), jnp.ones((3, 1, 8)))
    assert y.shape == shape
    np.testing.assert_array_equal(pull(y)[1], np.zeros((3, 1, 8)))


def test_float32_is_exact_at_any_precision_and_short_clips_take_the_formula():
    def kernels(steps, **options):
        f = partial(conv1d, groups=64, **options)
        return kernels_in(jax.jit(f).lower(jnp.ones((64, steps, 64)), jnp.ones((4, 1, 64))))

    assert kernels(200, precision="highest") == {"depthwise_conv1d"}
    assert not kernels(1)


def test_one_device_runs_several_shards_of_an_auto_mesh(rng, monkeypatch, cold_caches):
    for module in (partitioning, auto_mesh, primitives):
        monkeypatch.setattr(module, "count_partitions", lambda _: 3)
    case, ids = depthwise(6, 71, 24, 3, before="elu", residuals=1), rng.integers(2, size=(6, 71))
    arrays, _ = case.sample(rng, "float32")
    assert "has_channel_shards" in jax.jit(case.function()).lower(*arrays).as_text()
    case.check(rng, "float32", segment_ids=ids)


def test_a_snake_with_both_parameters_on_a_log_scale(rng):
    arrays = normal(rng, (2, 40, 8)), normal(rng, (4, 8, 1)), *normal(rng, (2, 8), scale=0.3)

    def gradients(implementation):
        def loss(x, kernel, alpha, beta):
            options = {"input_activation": Snake(alpha, beta, log_scale=True), "groups": 8}
            y = conv_transpose1d(x, kernel, stride=2, **options, implementation=implementation)
            return (y**2).sum()

        return jax.value_and_grad(loss, range(4))(*arrays)

    assert_close(gradients("ffi"), gradients("xla"))
