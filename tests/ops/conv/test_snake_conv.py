"""`snake_conv1d` against torch in float64. A CPU runs the GPU's calls, on the naive launchers."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import torch_reference as reference
from convolutions import rounding
from jaxkern import anti_alias_snake, conv1d, snake, snake_conv1d
from support import (
    CONVOLUTION_SIZES,
    FLOATS,
    FUSES,
    PLATFORM,
    SHORT_CLIP_SIZES,
    assert_close,
    assert_same_bits,
    derivatives,
    kernels_in,
    normal,
    wide,
)

pytestmark = pytest.mark.usefixtures("every_kernel")
both_snakes = pytest.mark.parametrize("anti_alias", [False, True], ids=["plain", "anti_alias"])
floats = pytest.mark.parametrize("dtype", FLOATS)
FUSED = {False: {"snake_conv1d"}, True: {"anti_alias_snake_conv1d"}}
APART = {False: {"snake", "conv1d"}, True: {"anti_alias_snake", "conv1d"}}


@dataclass
class Layer:
    """With a bias and a residual."""

    anti_alias: bool
    sizes: tuple  # batch, steps, inputs, outputs, taps
    options: dict

    def ours(self, x, alpha, beta, kernel, bias, residual, implementation="ffi", **options):
        return snake_conv1d(
            x, alpha, beta, kernel, anti_alias=self.anti_alias, bias=bias, residual=residual,
            implementation=implementation, **self.options, **options,
        )  # fmt: skip

    def torch(self, x, alpha, beta, kernel, bias, residual):
        options = dict(self.options)
        activate = reference.anti_alias_snake if self.anti_alias else reference.snake
        x = activate(x, alpha, beta, log_scale=options.pop("log_scale", False))
        return reference.conv1d(x, kernel, bias=bias, residual=residual, **options)

    def sample(self, rng, dtype):
        batch, steps, inputs, outputs, taps = self.sizes
        depth = inputs // self.options.get("groups", 1)
        parameters = rng.uniform(0.5, 2, (2, inputs)).astype(np.float32)
        operands = [
            normal(rng, (batch, steps, inputs), dtype),
            *(np.log(parameters) if self.options.get("log_scale") else parameters),
            normal(rng, (taps, depth, outputs), dtype, (taps * depth) ** -0.5),
            normal(rng, outputs, dtype),
        ]
        y = jax.eval_shape(partial(self.ours, residual=None, implementation="xla"), *operands)
        return [*operands, normal(rng, y.shape, dtype)]

    def check(self, rng, dtype, kernels=None):
        operands = self.sample(rng, dtype)
        compiled = jax.jit(self.ours).lower(*operands).compile()
        y = compiled(*operands)
        assert y.dtype == dtype
        assert_close(y, reference.value(self.torch, *operands), rounding(dtype))
        assert not (kernels and FUSES) or kernels_in(compiled) == kernels[self.anti_alias]


def layer(anti_alias, *sizes, **options):
    return Layer(anti_alias, sizes, options)


@both_snakes
@floats
@pytest.mark.parametrize("implementation", ["ffi", "xla"])
def test_values_and_derivatives(rng, anti_alias, dtype, implementation):
    case = layer(anti_alias, 2, 37, 24, 40, 3, dilation=3, log_scale=True)
    primals, tangents = case.sample(rng, dtype), case.sample(rng, dtype)
    arguments = primals, tangents, abs(tangents[-1])
    f = partial(case.ours, implementation=implementation)
    actual = jax.jit(f)(*primals), derivatives(f, *arguments)
    expected = reference.derivatives(case.torch, *arguments)
    assert [g.dtype for g in actual[1][2]] == [p.dtype for p in primals]
    assert_close(actual, (expected[0], expected), 4 * rounding(dtype))


@both_snakes
@pytest.mark.parametrize("steps", [1, 2, 5, 7, 8, 9, 15, 16, 17, 63, 64, 65])
def test_both_ends_of_clips_shorter_than_either_halo(rng, anti_alias, steps):
    layer(anti_alias, 2, steps, 8, 8, 5, dilation=5).check(rng, "float16", FUSED)


@both_snakes
@pytest.mark.parametrize(
    "options",
    [{"padding": p, "dilation": 2} for p in ("VALID", "CAUSAL", (-11, 21), (30, -3))]
    + [{"stride": 2}, {"stride": 4, "dilation": 2}, {"dilation": 70}, {"activation": "silu"}],
    ids=str,
)
def test_the_convolution_s_options(rng, anti_alias, options):
    layer(anti_alias, 2, 83, 16, 24, 4, **options).check(rng, "float16")


@both_snakes
@pytest.mark.parametrize(
    "channels", [(1, 5), (20, 1), (24, 1), (8, 44), (16, 90), (8, 130)], ids=str
)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_any_channel_counts(rng, anti_alias, channels, dtype):
    layer(anti_alias, 2, 21, *channels, 3).check(rng, dtype)


@both_snakes
def test_a_wide_layer_runs_as_two_kernels(rng, anti_alias):
    layer(anti_alias, 1, 9, 8, 520, 2).check(rng, "bfloat16", APART)


@pytest.mark.gpu
@both_snakes
def test_a_residual_that_is_the_donated_signal(rng, anti_alias):
    case = layer(anti_alias, 1, 100_000, 48, 48, 7, dilation=5)
    x, *weights, _ = case.sample(rng, "bfloat16")
    donating = jax.jit(lambda x: case.ours(x, *weights, x), donate_argnums=0)
    assert_same_bits(donating(jnp.array(x)), case.ours(x, *weights, x))


# Between them: each width, weights that stay and that stream, blocks with several tiles, and two
# kernels.
NARROW = [
    ((3, 70001, 24, 24, 11), 5),
    ((2, 60003, 48, 48, 7), 3),
    ((1, 60005, 48, 40, 11), 1),
    ((3, 20007, 96, 96, 3), 1),
    ((3, 20007, 96, 96, 11), 5),
    ((700, 71, 64, 56, 7), 9),
    ((2, 20001, 40, 96, 5), 2),
    ((2, 40001, 8, 16, 31), 1),
    ((1, 30001, 88, 72, 3), 64),
    ((1, 30001, 96, 96, 5), 32),
    ((3, 5001, 192, 136, 3), 1),
]


@pytest.mark.gpu
@floats
@pytest.mark.parametrize(("sizes", "dilation"), NARROW, ids=str)
def test_every_plan_of_the_anti_aliased_kernel(rng, dtype, sizes, dilation):
    layer(True, *sizes, dilation=dilation).check(rng, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("sizes", CONVOLUTION_SIZES + SHORT_CLIP_SIZES, ids=str)
def test_every_tile_with_a_plain_snake(rng, dtype, sizes):
    layer(False, *sizes, dilation=2).check(rng, dtype)


@both_snakes
@floats
def test_the_activated_signal_is_that_of_the_separate_op(rng, anti_alias, dtype):
    """A kernel that only shifts shows every sample of it, and the zeros after its end."""
    x, alpha, beta, *_ = layer(anti_alias, 2, 203, 24, 24, 1).sample(rng, dtype)
    shift = np.stack([0 * np.eye(24), np.eye(24)]).astype(x.dtype)
    y = snake_conv1d(x, alpha, beta, shift, anti_alias=anti_alias, implementation="ffi")
    activate = reference.anti_alias_snake if anti_alias else reference.snake
    expected = np.pad(reference.value(activate, x, alpha, beta)[:, 1:], [(0, 0), (0, 1), (0, 0)])
    reads_tf32 = dtype == "float32" or (anti_alias and dtype == "bfloat16")
    assert_close(y, expected, rounding("float32") if reads_tf32 else 1e-5)
    assert not y[:, -1].any()


def alone(case, operands, lengths):
    x, alpha, beta, kernel, bias, residual = operands
    y = np.zeros(residual.shape)
    for row, n in enumerate(np.clip(lengths, 0, x.shape[1])):
        clip = x[None, row, :n], alpha, beta, kernel, bias, residual[None, row, :n]
        y[row, :n] = reference.value(case.torch, *clip)[0] if n else 0
    return y


@both_snakes
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("steps", "channels", "dilation"),
    [
        (30, (8, 8), 3),
        (30, (3, 136), 70),
        pytest.param(3001, (48, 48), 5, marks=pytest.mark.gpu),
        pytest.param(3001, (200, 200), 70, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_each_row_gives_what_it_would_alone(rng, anti_alias, dtype, steps, channels, dilation):
    lengths = np.int32([-1, 0, 1, 7, 8, 17, steps // 2, steps - 1, steps, steps + 5])
    case = layer(anti_alias, len(lengths), steps, *channels, 5, dilation=dilation)
    operands = case.sample(rng, dtype)
    expected, padding = alone(case, operands, lengths), np.arange(steps) >= lengths[:, None]
    operands[0][padding] = operands[-1][padding] = np.nan
    f = partial(case.ours, lengths=lengths)
    y = f(*operands)
    assert_close(y, expected, rounding(dtype))
    assert not np.asarray(y)[padding].any()
    if steps < 100:
        value, pull = jax.vjp(f, *operands)
        assert_close(value, expected, rounding(dtype))
        assert all(np.isfinite(wide(gradient)).all() for gradient in pull(jnp.ones_like(y)))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("steps", "channels", "count"),
    [
        (9, 8, 2),
        (5, 12, 4),
        *(
            pytest.param(9001, c, n, marks=pytest.mark.gpu)
            for c, n in [(48, 2), (200, 1), (384, 2)]
        ),
    ],
)
def test_the_epilogue_takes_a_mean(rng, dtype, steps, channels, count):
    case = layer(True, 2, steps, channels, channels, 3)
    *operands, bias, residual = case.sample(rng, dtype)
    addends = [normal(rng, residual.shape, dtype) for _ in range(count)]

    @jax.jit
    def mean(operands, residual, addends):
        return case.ours(*operands, bias, (residual, *addends), scale=0.3)

    total = sum(map(wide, addends), reference.value(case.torch, *operands, bias, residual))
    assert_close(mean(operands, residual, addends), 0.3 * total, rounding(dtype))


@both_snakes
def test_a_nan_stays_near_its_step_and_in_its_clip(rng, anti_alias):
    case = layer(anti_alias, 3, 100, 8, 8, 3)
    operands = case.sample(rng, "bfloat16")
    operands[0][1, [0, 50, 99], 3] = np.nan
    is_nan = np.isnan(wide(case.ours(*operands))).any(2)
    assert not is_nan[[0, 2]].any() and is_nan[1, [0, 50, 99]].all()
    assert not is_nan[1, 20:30].any() and not is_nan[1, 70:79].any()


@both_snakes
def test_the_same_bits_on_every_call(rng, anti_alias):
    case = layer(anti_alias, 2, 30001 if PLATFORM == "cuda" else 9, 96, 96, 7)
    operands = case.sample(rng, "bfloat16")
    assert_same_bits(case.ours(*operands), case.ours(*operands))


@both_snakes
@pytest.mark.parametrize("alpha", [9e-5, -0.026, 0.0])
def test_a_tiny_alpha_that_is_also_beta(rng, anti_alias, alpha):
    case = layer(anti_alias, 1, 40, 8, 8, 3)
    x, _, _, *rest = case.sample(rng, "float32")
    alphas = np.full(8, alpha, np.float32)
    expected = reference.value(case.torch, x, alphas, alphas, *rest)
    assert_close(case.ours(x, alphas.reshape(1, 8, 1), None, *rest), expected, rounding("float32"))


@both_snakes
@pytest.mark.parametrize(
    ("dtypes", "options"),
    [
        (("bfloat16", "float32"), {}),
        (("float32", "bfloat16"), {}),
        (("int32", "float32"), {}),
        (("float32", "float32"), {"groups": 2}),
        (("float32", "float32"), {"precision": "highest"}),
    ],
    ids=str,
)
def test_it_is_the_two_calls_where_the_kernel_is_not_used(rng, anti_alias, dtypes, options):
    x = normal(rng, (9, 8), dtypes[0], 3)
    kernel = normal(rng, (3, 8 // options.get("groups", 1), 8), dtypes[1])
    y = snake_conv1d(x, 1.5, None, kernel, anti_alias=anti_alias, **options)
    expected = conv1d((anti_alias_snake if anti_alias else snake)(x, 1.5), kernel, **options)
    assert y.dtype == expected.dtype
    assert_close(y, expected, rounding("float32"))


@both_snakes
@pytest.mark.parametrize("sizes", [(0, 5, 8, 8), (2, 0, 8, 8), (2, 5, 0, 8), (2, 5, 8, 0)], ids=str)
def test_empty_input(anti_alias, sizes):
    x, kernel = jnp.ones(sizes[:3]), jnp.ones((3, *sizes[2:]))
    y = snake_conv1d(x, 1.0, None, kernel, anti_alias=anti_alias, implementation="ffi")
    assert_same_bits(y, np.zeros((*sizes[:2], sizes[3]), np.float32))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"alpha": np.ones(3)}, ValueError, r"alpha must have shape \(4,\)"),
        ({"beta": np.ones((2, 4))}, ValueError, r"beta must have shape \(4,\)"),
        ({"kernel": np.ones((3, 5, 4))}, ValueError, "with its channels last"),
        ({"x": np.ones((2, 9, 4), np.complex64)}, TypeError, "x must be real"),
        ({"anti_alias": 1}, TypeError, "anti_alias must be True or False"),
        ({"log_scale": "yes"}, TypeError, "log_scale must be True or False"),
        ({"lengths": [1, 2, 3]}, ValueError, r"lengths must have shape \(2,\)"),
        ({"lengths": [1.0, 2.0]}, TypeError, "lengths must have an integer dtype"),
        ({"residual": np.ones((2, 9, 3))}, ValueError, "residual must have shape"),
        ({"implementation": "cuda"}, ValueError, "implementation must be one of"),
    ],
)
def test_bad_arguments(options, error, message):
    arguments = {"x": np.ones((2, 9, 4)), "alpha": 1.0, "beta": None, "kernel": np.ones((3, 4, 4))}
    with pytest.raises(error, match=message):
        snake_conv1d(**{**arguments, "implementation": "ffi", **options})
