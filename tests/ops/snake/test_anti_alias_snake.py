"""`anti_alias_snake` against alias-free-torch in float64."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import torch_reference as reference
from jaxkern import anti_alias_snake
from support import (
    FLOATS,
    IMPLEMENTATIONS,
    assert_close,
    derivatives,
    implementations,
    layouts,
    normal,
    wide,
)


def signal(rng, b, c, t, channel_axis, dtype="float32", scale=1.0):
    return normal(rng, (b, t, c) if channel_axis == -1 else (b, c, t), dtype, scale)


def positive(rng, channels, dtype="float32"):
    return rng.uniform(0.5, 2, channels).astype(jnp.dtype(dtype))


def both_derivatives(rng, primals, choices, **options):
    """Ours for each implementation, then torch's."""
    tangents = [normal(rng, p.shape, p.dtype) for p in primals]
    # A cotangent of one sign keeps the parameter gradients from cancelling to nearly nothing.
    directions = tangents, abs(normal(rng, primals[0].shape, primals[0].dtype))
    functions = [partial(anti_alias_snake, implementation=i, **options) for i in choices]
    return (
        *(derivatives(f, primals, *directions) for f in functions),
        reference.derivatives(partial(reference.anti_alias_snake, **options), primals, *directions),
    )


def check(rng, primals, implementation="ffi", **options):
    actual, expected = both_derivatives(rng, primals, [implementation], **options)
    assert actual[0].dtype == actual[1].dtype == primals[0].dtype
    assert [g.dtype for g in actual[2]] == [p.dtype for p in primals]
    assert_close(actual, expected)


def check_size(rng, b, c, t, channel_axis, dtype, implementation="ffi"):
    primals = signal(rng, b, c, t, channel_axis, dtype), positive(rng, c), positive(rng, c)
    check(rng, primals, implementation, channel_axis=channel_axis)


@implementations
@layouts
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("log_scale", [False, True])
@pytest.mark.parametrize("parameters", [1, 2], ids=["snake", "snake_beta"])
def test_options(rng, implementation, channel_axis, dtype, log_scale, parameters):
    primals = [signal(rng, 2, 5, 100, channel_axis, dtype)]
    primals += [positive(rng, 5) - log_scale for _ in range(parameters)]
    check(rng, primals, implementation, channel_axis=channel_axis, log_scale=log_scale)


@implementations
@layouts
@pytest.mark.parametrize("t", [1, 2, 3, 4, 5, 6, 7, 9, 11, 33])
def test_short_rows(rng, implementation, channel_axis, t):
    check_size(rng, 3, 4, t, channel_axis, "float32", implementation)


def around(*sizes):
    return [size + step for size in sizes for step in (-1, 0, 1, 2, 4)]


@layouts
@pytest.mark.parametrize(
    ("dtype", "t"),
    # A CUDA thread's segment, a block's at 64 channels and at one, and a CPU task's.
    [("float32", t) for t in around(33, 66, 132, 128 * 33, 256)]
    + [("bfloat16", t) for t in around(66, 129, 132, 128 * 66, 128 * 129)],
)
def test_rows_that_end_near_a_tile_edge(rng, channel_axis, dtype, t):
    check_size(rng, 2, 64 if t < 1000 else 2, t, channel_axis, dtype)


@pytest.mark.parametrize("t", around(51, 102))
def test_wide_rows_that_end_near_a_tile_edge(rng, t):
    check_size(rng, 2, 192, t, -1, "float32")


@layouts
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("c", [1, 3, 8, 24, 97, 128, 129, 132, 200])
def test_channel_counts(rng, channel_axis, dtype, c):
    check_size(rng, 3, c, 601, channel_axis, dtype)


@layouts
@pytest.mark.parametrize("shape", [(70_000, 2, 3), (1, 70_000, 9), (1, 1, 1_000_003)], ids=str)
def test_no_axis_is_limited(rng, channel_axis, shape):
    check_size(rng, *shape, channel_axis, "float32")


@layouts
def test_five_seconds_of_a_vocoder_stage(rng, channel_axis):
    x, alpha = signal(rng, 1, 96, 122_880, channel_axis), positive(rng, 96)
    y = anti_alias_snake(x, alpha, channel_axis=channel_axis, implementation="ffi")
    some = [0, 47, 95]
    f = partial(reference.anti_alias_snake, channel_axis=channel_axis)
    expected = reference.value(f, x.take(some, channel_axis), alpha[some])
    assert_close(np.take(np.asarray(y), some, channel_axis), expected)


@pytest.mark.parametrize("shape", [(9, 4), (2, 3, 2, 9, 4)], ids=str)
@pytest.mark.parametrize("from_end", [1, 2])
def test_any_rank(rng, shape, from_end):
    primals = normal(rng, shape), positive(rng, shape[-from_end])
    check(rng, primals, channel_axis=len(shape) - from_end)


@implementations
@pytest.mark.parametrize("dtypes", [("bfloat16", "float32"), ("float32", "bfloat16")], ids=str)
def test_parameters_of_another_dtype(rng, implementation, dtypes):
    x = signal(rng, 2, 4, 50, -1, dtypes[0])
    check(rng, [x, positive(rng, 4, dtypes[1]), positive(rng, 4, dtypes[1])], implementation)


@implementations
@pytest.mark.parametrize("dtype", FLOATS)
def test_alpha_of_zero_and_below(rng, implementation, dtype):
    x, alpha = signal(rng, 2, 2, 50, -1, dtype), np.array([0, -0.5], jnp.dtype(dtype))
    check(rng, [x, alpha], implementation)
    y = anti_alias_snake(x, alpha, implementation=implementation)
    filters_alone = reference.alias_free_torch.Activation1d(lambda u: u)
    assert_close(y[:, None, :, 0], reference.value(filters_alone, x[:, None, :, 0]))


@layouts
@pytest.mark.parametrize("parameters", [1, 2], ids=["snake", "snake_beta"])
@pytest.mark.parametrize(
    ("alpha", "peak"),
    [(1e-4, 4), (1e-3, 4), (1e-2, 4), (0.1, 4), (1, 1e-3), (25, 4), (250, 4), (1, 1000)],
)
def test_small_and_large_angles(rng, channel_axis, parameters, alpha, peak):
    x = signal(rng, 2, 32, 400, channel_axis)
    primals = [x * np.float32(peak / abs(x).max())]
    primals += [(alpha * rng.uniform(0.9, 1, 32)).astype(np.float32) for _ in range(parameters)]
    results = both_derivatives(rng, primals, IMPLEMENTATIONS, channel_axis=channel_axis)
    for ours, formula, exact in zip(*map(jax.tree.leaves, results), strict=True):
        allowed = max(4 * abs(wide(formula) - exact).max(), 1e-5 * abs(exact).max())
        assert abs(wide(ours) - exact).max() <= allowed


def test_bigvgan_s_own_check(rng):
    x, alpha = rng.random((10, 10, 200), np.float32), np.ones(10, np.float32)
    fused = anti_alias_snake(x, alpha, channel_axis=1, implementation="ffi")
    unfused = reference.value(partial(reference.anti_alias_snake, channel_axis=1), x, alpha)
    assert abs(wide(fused) - unfused).mean() <= 1e-3
    assert_close(fused, unfused)


def test_float64_runs_the_formula_in_float64(rng):
    x, alpha = signal(rng, 2, 3, 20, -1, "float64"), positive(rng, 3, "float64")
    with jax.enable_x64():
        y = anti_alias_snake(x, alpha)
        assert_close(y, reference.value(reference.anti_alias_snake, x, alpha), 1e-13)
        with pytest.raises(NotImplementedError, match="for float64"):
            anti_alias_snake(x, alpha, implementation="ffi")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    ("c", "t"),
    [*((48, t) for t in (112, 113, 119, 127, 128, 129, 135, 136, 137)), (72, 1001), (200, 515)],
)
def test_wide_16_bit_rows_on_tensor_cores(rng, dtype, c, t):
    check_size(rng, 3, c, t, -1, dtype)
