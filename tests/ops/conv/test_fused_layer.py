"""What a layer fuses around its sums, against torch in float64. A CPU runs the GPU's calls."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern
import torch_reference as reference
from convolutions import rounding
from fused_layers import LEAKY, cases, fused, up
from jaxkern import Snake, conv1d, conv_transpose1d
from jaxkern._core import auto_mesh, partitioning
from jaxkern.ops.activations import ACTIVATIONS
from support import (
    CONVOLUTION_SIZES,
    FEW_ROW_SIZES,
    FLOATS,
    FUSES,
    SHORT_CLIP_SIZES,
    assert_close,
    assert_same_bits,
    count_calls,
    derivatives,
    normal,
    passes_over_signals,
    wide,
)

pytestmark = pytest.mark.usefixtures("every_kernel")
floats = pytest.mark.parametrize("dtype", FLOATS)
hopper = pytest.mark.skipif(not FUSES, reason="needs the Hopper kernels")


@pytest.mark.parametrize("name", [*ACTIVATIONS, ("leaky_relu", -2.5), ("leaky_relu", 1)], ids=str)
def test_every_input_activation(rng, name):
    fused(2, 19, 8, 16, 3, before=name, dilation=2).check(rng, "float16")


@floats
@cases(
    fused(2, 21, 24, 24, 7, residuals=3, scale=1 / 3),
    fused(2, 21, 16, 1, 7, before="leaky_relu", activation="tanh"),
    fused(2, 22, 136, 8, 5, before="elu", stride=3, residuals=1),
    up(2, 6, 8, 64, 11, stride=5, padding=(0, -2)),
    up(1, 7, 48, 24, 4, before="snake", stride=2, padding=1, activation="elu"),
)
def test_values_and_derivatives(rng, case, dtype):
    case.check(rng, dtype)


@pytest.mark.parametrize("implementation", ["ffi", "xla"])
@cases(
    fused(2, 9, 8, 8, 3, before=None, residuals=5, scale=-0.5),
    fused(2, 9, 8, 8, 3, before="tanh", activation="silu", residuals=2, scale=3),
    fused(2, 20, 5, 3, 4, stride=3),
    fused(1, 30, 8, 8, 3, before="elu", stride=4, dilation=6, padding=(5, 0)),
    fused(133, 7, 8, 8, 3, before="sigmoid", residuals=1),
    fused(133, 11, 64, 8, 4, stride=3),
    up(2, 6, 8, 64, 2, before="elu", stride=5, padding=-1),
    up(2, 9, 8, 8, 4, before="anti-aliased snake", stride=2, padding=1),
)
def test_other_layouts_and_the_formula(rng, case, implementation):
    case.check(rng, "float16", implementation)


@floats
@pytest.mark.parametrize("name", ["relu", LEAKY, ("leaky_relu", 0.5), "leaky_relu"], ids=str)
def test_a_rectifier_keeps_float32_s_slope_and_what_is_not_finite(rng, name, dtype):
    x = normal(rng, (300, 1, 64), dtype, 30)
    x[:3] = np.reshape([np.nan, np.inf, -np.inf], (3, 1, 1))
    x[..., 1:] = 0
    y = conv1d(x, np.ones((1, 64, 64), x.dtype), input_activation=name, implementation="ffi")
    expected = reference.value(partial(reference.activate, activation=name), x)[..., 0]
    np.testing.assert_array_equal(wide(y)[:3, :, 0], expected[:3])
    roundings = 2 if dtype == "float32" else 1.02  # x itself is read as TF32
    half_ulps = rounding(dtype) / (2 if dtype == "float32" else 1)
    np.testing.assert_allclose(wide(y)[3:, :, 0], expected[3:], roundings * half_ulps, 1e-7)


@pytest.mark.parametrize("slope", [0.1, 0, -0.5])
def test_the_slope_of_a_leaky_result(rng, slope):
    """Only a positive one can be read from y. Small integers keep every sum exact."""
    x, kernel, g = (np.float32(rng.integers(-3, 4, s)) for s in [(2, 9, 8), (3, 8, 8), (2, 9, 8)])
    options = {"activation": ("leaky_relu", slope), "bias": np.full(8, 0.5, np.float32)}
    actual = derivatives(
        partial(conv1d, **options, implementation="ffi"), [x, kernel], [x, kernel], g
    )
    options["bias"] = reference.tensor(options["bias"])
    expected = reference.derivatives(
        partial(reference.conv1d, **options), [x, kernel], [x, kernel], g
    )
    assert_close(actual, expected, rounding("float32"))


@pytest.mark.gpu
@floats
@pytest.mark.parametrize("sizes", CONVOLUTION_SIZES + SHORT_CLIP_SIZES + FEW_ROW_SIZES, ids=str)
def test_every_tile(rng, sizes, dtype):
    fused(*sizes, residuals=2, scale=0.5).check(rng, dtype)


@pytest.mark.gpu
@floats
@cases(
    *(fused(*sizes, before="elu", activation="silu", scale=2) for sizes in CONVOLUTION_SIZES[::2]),
    fused(2, 9001, 128, 200, 5, stride=3),
    fused(1, 30001, 72, 72, 5, before="gelu_erf", dilation=70),
    fused(40, 163, 136, 200, 5, before="relu", residuals=1),
    up(2, 3001, 200, 128, 16, stride=8, padding=4),
    up(3, 3001, 200, 128, 7, stride=3, padding=1, activation="silu"),
    up(3, 1, 200, 128, 2, stride=5),
    up(2, 9001, 136, 64, 3, before="snake", stride=5, padding=0),
)
def test_long_signals(rng, case, dtype):
    case.check(rng, dtype)


WITH_LENGTHS = [
    fused(0, 30, 8, 8, 3, before=None, padding="VALID", residuals=1),
    fused(0, 30, 8, 8, 4, before="sigmoid", dilation=3, padding=(2, 11), activation="elu"),
    fused(0, 30, 136, 8, 5, stride=3, padding=(2, 2), activation="silu", scale=2),
    fused(0, 30, 192, 8, 5, stride=3, padding=(2, 2), residuals=1),
    fused(0, 30, 3, 8, 4, before="snake", stride=2, padding="CAUSAL"),
    fused(0, 30, 8, 8, 7, before="elu", stride=5, residuals=1),
    fused(0, 30, 8, 8, 3, stride=4, dilation=2, padding=(-1, 3)),
    fused(0, 30, 8, 8, 3, before="anti-aliased snake", padding="VALID"),
    up(0, 30, 136, 64, 7, stride=3, padding=(2, 1)),
    up(0, 30, 8, 4, 4, before="snake", stride=2, padding=(1, 1), activation="elu"),
]


@pytest.mark.parametrize(
    ("steps", "dtype"),
    [(30, "float16"), *(pytest.param(3001, d, marks=pytest.mark.gpu) for d in FLOATS)],
)
@cases(*WITH_LENGTHS)
def test_each_row_gives_what_it_would_alone(rng, case, steps, dtype):
    case.check_lengths(rng, dtype, steps)


@hopper
@pytest.mark.default_flags
@cases(
    fused(2, 200, 128, 128, 3, residuals=3, scale=0.3),
    fused(2, 198, 192, 128, 5, before="elu", stride=3, padding=2, activation="tanh"),
    up(2, 200, 128, 128, 4, before="snake", stride=2, padding=1, activation=LEAKY),
)
def test_a_layer_with_lengths_is_one_kernel(rng, case):
    arrays, g = case.sample(rng, "bfloat16")
    compiled = jax.jit(case.function(None)).lower(*arrays, lengths=np.int32([3, 99])).compile()
    assert count_calls(compiled).total() == 1
    assert not passes_over_signals(compiled, min(g.size, arrays[0].size))


def residual_units(module, x, *kernels, **options):
    conv = partial(module.conv1d, input_activation="elu", **options)
    x = module.conv1d(x, kernels[0], **options)
    for first, second in zip(kernels[1::2], kernels[2::2], strict=True):
        x = conv(conv(x, first, dilation=3), second, residual=x)
    return x


@hopper
@pytest.mark.default_flags
@pytest.mark.parametrize(
    ("channels", "steps", "dtype"), [(64, 200, "float16"), (16, 1600, "float32")]
)
def test_slopes_and_residuals_stay_inside_the_backward_kernels(rng, channels, steps, dtype):
    x, g = normal(rng, (2, 2, steps, channels), dtype)
    arrays = [x, *normal(rng, (5, 3, channels, channels), dtype, (6 * channels) ** -0.5)]

    def gradients(g, *arrays):
        return jax.vjp(partial(residual_units, jaxkern), *arrays)[1](g)

    compiled = jax.jit(gradients).lower(g, *arrays).compile()
    assert count_calls(compiled) == {"conv1d": 4 + 5, "conv1d_weight_gradient": 5}
    assert not passes_over_signals(compiled, x.size)
    expected = jax.vjp(
        partial(residual_units, jaxkern, precision="highest"), *map(np.float32, arrays)
    )[1]
    assert_close(compiled(g, *arrays), jax.jit(expected)(np.float32(g)), 4 * rounding(dtype))


@hopper
@pytest.mark.default_flags
@pytest.mark.parametrize(
    ("snake", "sizes", "dtype"),
    [
        (jaxkern.snake, (150, 72), "float16"),
        (jaxkern.snake, (150, 27), "float32"),
        (jaxkern.anti_alias_snake, (150, 72), "float16"),
        (jaxkern.anti_alias_snake, (301, 24), "float32"),
        (jaxkern.anti_alias_snake, (50, 136), "float32"),
        (partial(jaxkern.anti_alias_snake, up_ratio=3, down_ratio=3), (50, 8), "float32"),
    ],
)
def test_a_snake_s_gradient_adds_the_residual_s_cotangent(rng, snake, sizes, dtype):
    x, g = normal(rng, (2, 2, *sizes), dtype)
    kernel = normal(rng, (1, sizes[1], sizes[1]), dtype, sizes[1] ** -0.5 / 2)
    arrays = x, kernel, rng.uniform(0.5, 2, sizes[1]).astype(np.float32)

    def gradients(g, *arrays, **options):
        def f(x, kernel, alpha):
            x = conv1d(x, kernel, **options)
            return conv1d(snake(x, alpha), kernel, residual=x, **options)

        return jax.vjp(f, *arrays)[1](g)

    compiled = jax.jit(partial(gradients, implementation="ffi")).lower(g, *arrays).compile()
    calls = count_calls(compiled)
    assert calls["snake_cotangent"] + calls["anti_alias_snake_cotangent"] == 1
    assert "has_addend = true" in compiled.as_text()
    expected = jax.jit(partial(gradients, precision="highest"))(*map(np.float32, [g, *arrays]))
    assert_close(compiled(g, *arrays), expected, 4 * rounding(dtype))


@hopper
def test_a_snake_s_gradient_that_is_also_read_alone_keeps_its_value(rng):
    x, g = normal(rng, (2, 2, 9, 8))

    def f(x, g, **options):
        term, of_alpha = jax.vjp(jaxkern.snake, x, jnp.ones(8))[1](g)
        return conv1d(term + g, jnp.eye(8)[None], **options), 2 * term, of_alpha

    expected = jax.jit(partial(f, precision="highest"))(x, g)
    assert_close(jax.jit(partial(f, implementation="ffi"))(x, g), expected, rounding("float32"))


@hopper
@pytest.mark.default_flags
@pytest.mark.parametrize("has_skip", [False, True])
@pytest.mark.parametrize("name", [LEAKY, "silu"], ids=str)
def test_the_next_layer_s_gradient_applies_the_slope_of_a_result(rng, name, has_skip):
    """Unless a skip connection needs that gradient as it is. Small integers keep off the kink."""
    x, g = np.float16(rng.integers(-2, 3, (2, 2, 200, 64)))
    arrays = [x, *np.float16(rng.integers(-1, 2, (2, 3, 64, 64)) / 8)]

    def gradients(g, *arrays, **options):
        def f(x, first, second):
            y = conv1d(x, first, bias=jnp.full(64, 1 / 16), activation=name, **options)
            return conv1d(x + y if has_skip else y, second, **options)

        return jax.vjp(f, *arrays)[1](g)

    compiled = jax.jit(partial(gradients, implementation="ffi")).lower(g, *arrays).compile()
    assert count_calls(compiled) == {"conv1d": 1 + 2, "conv1d_weight_gradient": 2}
    assert bool(passes_over_signals(compiled, x.size)) == has_skip
    expected = jax.jit(partial(gradients, precision="highest"))(*map(np.float32, [g, *arrays]))
    assert_close(compiled(g, *arrays), expected, 4 * rounding("float16"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_one_device_runs_several_shards_of_an_auto_mesh(rng, monkeypatch, cold_caches, dtype):
    """As it must if the batch turns out not to be sharded. The sizes are ragged, so that any array
    whose shards were misaligned would miss the tensor cores."""
    for module in (partitioning, auto_mesh):
        monkeypatch.setattr(module, "count_partitions", lambda _: 3)
    case = fused(6, 71, 13, 21, 3, residuals=1)
    assert "has_shard_axis" in jax.jit(case.function()).lower(*case.sample(rng, dtype)[0]).as_text()
    case.check(rng, dtype)


def test_symbolic_sizes_with_lengths_and_a_stride(rng):
    def f(x, lengths):
        y = conv1d(x, kernel, input_activation="elu", lengths=lengths, stride=3)
        return conv_transpose1d(y, kernel, stride=2, lengths=(lengths + 2) // 3)

    kernel, shape = normal(rng, (5, 8, 8), "float16"), jax.export.symbolic_shape("batch, time, 8")
    types = jax.ShapeDtypeStruct(shape, "float16"), jax.ShapeDtypeStruct(shape[:1], "int32")
    exported = jax.export.export(jax.jit(f), disabled_checks=jaxkern.export_checks())(*types)
    arguments = normal(rng, (3, 20, 8), "float16"), np.int32([20, 7, 9])
    assert_close(exported.call(*arguments), f(*arguments), rounding("float16"))


def test_lengths_that_would_overflow_are_refused():
    up = partial(conv_transpose1d, kernel=KERNEL, stride=4, lengths=np.int32([5]))
    with pytest.raises(ValueError, match="lengths count steps in 32 bits"):
        jax.eval_shape(up, jax.ShapeDtypeStruct((1, 2**29, 4), "float32"))


def test_a_gradient_that_is_summed_keeps_its_own_value_too(rng):
    x, g, other, kernel = (normal(rng, s, "float16") for s in [(2, 50, 8)] * 3 + [(3, 8, 8)])

    def f(x, implementation):
        conv = partial(conv1d, kernel=kernel, implementation=implementation)
        (dx,) = jax.vjp(conv, x)[1](g)
        return conv(total := dx + other), total, -dx

    assert_close(jax.jit(partial(f, implementation="ffi"))(x), f(x, "xla"), 4 * rounding("float16"))


@pytest.mark.parametrize("name", ["elu", "tanh"])
def test_small_arguments_keep_their_relative_precision(name):
    x = np.float32([-1, 1])[:, None] * np.geomspace(1e-30, 100, 4000, dtype=np.float32)
    ones = np.ones_like(x)
    f = partial(jaxkern.glu, ones, activation=name, implementation="ffi")
    expected = reference.value(partial(reference.activate, activation=name), x)
    np.testing.assert_allclose(wide(f(gate=x)), expected, rtol=2e-6)


def test_a_snake_is_a_pytree_of_its_parameters(rng):
    x, kernel, alpha = normal(rng, (9, 8)), normal(rng, (3, 8, 8)), normal(rng, 8)

    def loss(snake):
        return conv1d(x, kernel, input_activation=snake).sum()

    gradient = jax.jit(jax.grad(loss))(Snake(alpha, log_scale=True))
    assert (gradient.beta, gradient.log_scale, gradient.anti_alias) == (None, True, False)
    expected = jax.grad(lambda a: conv1d(jaxkern.snake(x, a, log_scale=True), kernel).sum())(alpha)
    assert_close(gradient.alpha, expected)


def test_x_is_activated_in_its_own_dtype(rng):
    x, kernel = normal(rng, (9, 8), "bfloat16"), np.eye(8, dtype=np.float32)[None]
    y = conv1d(x, kernel, input_activation="tanh", implementation="ffi")
    assert_same_bits(y, jnp.tanh(np.float32(x)).astype(x.dtype).astype(np.float32))


X, KERNEL = np.ones((2, 5, 4), np.float32), np.ones((3, 4, 4), np.float32)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"input_activation": "snake"}, ValueError, "input_activation must be one of"),
        ({"input_activation": "gelu"}, ValueError, "ambiguous"),
        ({"input_activation": jax.nn.relu}, ValueError, "input_activation must be one of"),
        ({"input_activation": ("elu", 2)}, ValueError, r"a name or \('leaky_relu', slope\)"),
        (
            {"activation": ("leaky_relu", "0.1")},
            TypeError,
            "slope of leaky_relu must be a constant",
        ),
        ({"activation": ("leaky_relu", np.inf)}, ValueError, "must be finite"),
        ({"activation": Snake(1.0)}, ValueError, "activation must be one of"),
        ({"input_activation": Snake(np.ones(3))}, ValueError, r"alpha must have shape \(4,\)"),
        ({"input_activation": "elu", "x": X * 1j}, TypeError, "x must be real"),
        ({"residual": (X, X[0])}, ValueError, "residual must have shape"),
        ({"scale": np.ones(4)}, TypeError, "scale must be a constant real number"),
        ({"scale": np.inf}, ValueError, "scale must be finite"),
        (
            {"scale": 2, "x": np.int32(X), "kernel": np.int32(KERNEL)},
            TypeError,
            "a floating result",
        ),
        ({"lengths": 3}, ValueError, r"lengths must have shape \(2,\)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        conv1d(**{"x": X, "kernel": KERNEL, **options})


def test_a_traced_slope_or_scale_is_refused():
    up = partial(conv_transpose1d, X, KERNEL, stride=2)
    for f in (
        lambda s: up(input_activation=("leaky_relu", s)),
        lambda s: conv1d(X, KERNEL, scale=s),
    ):
        with pytest.raises(TypeError, match="must be a constant real number"):
            jax.jit(f)(0.5)
