"""Lengths, ratios, filters and the plain Snake, against torch in float64."""

from functools import partial

import jax
import numpy as np
import pytest

import torch_reference as reference
from jaxkern import anti_alias_snake, kaiser_sinc_filter, snake
from support import (
    FLOATS,
    assert_close,
    assert_same_bits,
    derivatives,
    implementations,
    kernels_in,
    layouts,
    normal,
)

torch = reference.torch


def lopsided(rng, ratio, taps):
    return kaiser_sinc_filter(ratio, taps) + rng.uniform(-0.1, 0.1, taps) / ratio


def resampling(rng, up_ratio, up_taps, down_ratio, down_taps):
    filters = {
        "up_filter": lopsided(rng, up_ratio, up_taps),
        "down_filter": lopsided(rng, down_ratio, down_taps),
    }
    return {"up_ratio": up_ratio, "down_ratio": down_ratio, **filters}


def check(rng, ours, theirs, shape, channel_axis, dtype, spoil=lambda array: array):
    """`spoil` changes what our op is given of each signal."""
    channels = shape[channel_axis]
    primals = [
        normal(rng, shape, dtype),
        *(rng.uniform(0.5, 2, channels).astype(np.float32) for _ in range(2)),
    ]
    tangents = [normal(rng, p.shape, p.dtype) for p in primals]
    ours, theirs = (partial(f, channel_axis=channel_axis) for f in (ours, theirs))
    cotangent = abs(normal(rng, jax.eval_shape(ours, *primals).shape, dtype))
    given = [spoil(primals[0]), *primals[1:]], [spoil(tangents[0]), *tangents[1:]], spoil(cotangent)
    assert_close(
        derivatives(ours, *given), reference.derivatives(theirs, primals, tangents, cotangent)
    )


def check_filters(rng, setting, b, c, t, channel_axis, dtype="float32", implementation="ffi"):
    options = resampling(rng, *setting)
    ours = partial(anti_alias_snake, implementation=implementation, **options)
    shape = (b, t, c) if channel_axis == -1 else (b, c, t)
    check(rng, ours, partial(reference.anti_alias_snake, **options), shape, channel_axis, dtype)


# (up ratio, its taps, down ratio, its taps). The first two take the streaming kernels.
SETTINGS = [
    (2, 12, 2, 12),
    (4, 24, 4, 24),
    (3, 18, 3, 18),
    (1, 2, 1, 1),
    (2, 11, 2, 13),
    (3, 7, 2, 64),
    (2, 64, 7, 5),
    (8, 63, 1, 64),
    (1, 6, 8, 33),
]


@layouts
@pytest.mark.parametrize("setting", SETTINGS, ids=str)
@pytest.mark.parametrize("t", [1, 2, 19, 777])
def test_ratios_and_filters(rng, channel_axis, setting, t):
    check_filters(rng, setting, 2, 11, t, channel_axis)


@pytest.mark.parametrize("setting", SETTINGS[:-2], ids=str)
@pytest.mark.parametrize("t", [1, 19])
def test_the_formula(rng, setting, t):
    check_filters(rng, setting, 2, 3, t, -t % 2 - 2, implementation="xla")


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("setting", [(4, 24, 4, 24), (3, 18, 3, 18), (3, 7, 2, 64)], ids=str)
def test_long_rows_in_every_dtype(rng, dtype, setting):
    check_filters(rng, setting, 1, 2, 20_001, -2, dtype)


@pytest.mark.parametrize("setting", [(4, 24, 4, 23), (4, 25, 4, 24), (4, 24, 2, 24)], ids=str)
def test_filters_that_just_miss_the_streaming_kernels(rng, setting):
    check_filters(rng, setting, 2, 3, 50, -1)


@pytest.mark.parametrize(("up", "down"), [(1, 1), (3, 3), (4, 2), (9, 9)])
def test_default_filters(rng, up, down):
    options = {"up_ratio": up, "down_ratio": down}
    x, alpha = normal(rng, (2, 40, 3)), np.float32([0.5, 1, 2])
    f = jax.jit(partial(anti_alias_snake, **options))
    assert_close(
        f(x, alpha), reference.value(partial(reference.anti_alias_snake, **options), x, alpha)
    )
    assert bool(kernels_in(f.lower(x, alpha))) == (up <= 8)


@pytest.mark.parametrize(
    ("ratio", "taps"), [(2, None), (1, None), (4, None), (3, 7), (8, 16), (2, 64), (5, 2)]
)
def test_kaiser_sinc_filter(ratio, taps):
    expected = reference.alias_free_torch.filter.kaiser_sinc_filter1d(
        0.5 / ratio, 0.6 / ratio, taps or 6 * ratio
    )
    assert_close(kaiser_sinc_filter(ratio, taps), expected.numpy().ravel(), 1e-12)


def test_a_filter_in_torch_s_shape(rng):
    x, taps = normal(rng, (9, 2)), lopsided(rng, 2, 12)
    assert_same_bits(*(anti_alias_snake(x, 1.0, up_filter=f) for f in (taps, taps[None, None])))


@layouts
@pytest.mark.parametrize(
    ("implementation", "setting", "dtype", "t", "lengths"),
    [
        ("ffi", SETTINGS[0], "float32", 60, [40, 60]),
        ("ffi", SETTINGS[0], "float32", 600, [0, 1, 33, 34, 65, 256, 257, 598, -4, 9000]),
        ("ffi", SETTINGS[0], "bfloat16", 9000, [2, 66, 8449, 8999]),
        # Rows that end at every place in a CUDA thread's segments, and around a CPU task's end.
        ("ffi", SETTINGS[1], "float32", 270, [*range(80), *range(248, 271)]),
        ("ffi", SETTINGS[1], "bfloat16", 9000, [2, 66, 135, *range(8442, 8456), 8999]),
        ("ffi", (3, 7, 2, 64), "float32", 900, [0, 1, 2, 255, 256, 257, 900]),
        ("ffi", (2, 64, 7, 5), "float16", 900, [0, 1, 130, 899]),
        ("xla", SETTINGS[0], "float32", 20, [0, 1, 13, -1, 21]),
        ("xla", (3, 7, 2, 5), "float32", 20, [0, 1, 13, 20]),
    ],
    ids=str,
)
def test_each_row_gives_what_it_would_alone(
    rng, channel_axis, implementation, setting, dtype, t, lengths
):
    check_lengths(rng, channel_axis, implementation, setting, dtype, t, lengths)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_lengths_and_lopsided_filters_on_tensor_cores(rng, dtype):
    lengths = [*range(-1, 18), *range(119, 138), 299, 300, 301]
    check_lengths(rng, -1, "ffi", SETTINGS[0], dtype, 300, lengths, channels=56)


def check_lengths(rng, channel_axis, implementation, setting, dtype, t, lengths, channels=3):
    options, time = resampling(rng, *setting), -3 - channel_axis
    clipped = np.clip(lengths, 0, t)

    def resampled(length):
        return -(-length * setting[0] // setting[2])

    def alone(x, alpha, beta, channel_axis):
        rows = []
        for row, length in zip(x.movedim(time, -1), clipped, strict=True):
            y = row[:, :length]
            y = (
                reference.anti_alias_snake(y, alpha, beta, channel_axis=-2, **options)
                if length
                else y
            )
            rows.append(torch.nn.functional.pad(y, (0, resampled(t) - y.shape[-1])))
        return torch.stack(rows).movedim(-1, time)

    def pad_with_nan(array):
        array = array.copy()
        for row, length in zip(np.moveaxis(array, time, 1), clipped, strict=True):
            row[length if len(row) == t else resampled(length) :] = np.nan
        return array

    ours = partial(
        anti_alias_snake, lengths=np.array(lengths), implementation=implementation, **options
    )
    shape = (len(lengths), t, channels) if channel_axis == -1 else (len(lengths), channels, t)
    check(rng, ours, alone, shape, channel_axis, dtype, pad_with_nan)


@pytest.mark.parametrize("setting", SETTINGS[:3] + SETTINGS[5:7], ids=str)
def test_chunks_with_the_documented_context_equal_the_whole(rng, setting):
    up_ratio, up_taps, down_ratio, down_taps = setting
    f = partial(anti_alias_snake, alpha=1.0, implementation="ffi", **resampling(rng, *setting))
    context = -(-(up_taps + down_taps) // (2 * up_ratio * down_ratio)) * down_ratio
    x, start, stop = normal(rng, (300, 2)), 15 * down_ratio, 20 * down_ratio
    chunk = f(x[start - context : stop + context])[context * up_ratio // down_ratio :][
        : 5 * up_ratio
    ]
    assert_close(chunk, f(x)[15 * up_ratio : 20 * up_ratio], 1e-6)


@implementations
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("shape", "channel_axis"),
    [
        ((5,), 0),
        ((9, 3), 1),
        ((2, 1100, 200), -1),
        ((2, 1100, 192), -1),
        ((2, 301, 7), -1),
        ((3, 5, 20_000), 1),
        ((3, 5, 4099), 1),
        ((70, 3, 8), 1),
        ((3, 4, 5, 6), 0),
        ((2, 3, 4, 8), 1),
    ],
    ids=str,
)
def test_plain_snake(rng, implementation, dtype, shape, channel_axis):
    options = {"log_scale": len(shape) == 4}
    ours = partial(snake, implementation=implementation, **options)
    check(rng, ours, partial(reference.snake, **options), shape, channel_axis, dtype)


@pytest.mark.parametrize("shape", [(0, 5, 3), (2, 0, 3), (2, 5, 0)], ids=str)
@pytest.mark.parametrize(
    "op", [snake, partial(anti_alias_snake, up_ratio=3, down_ratio=3)], ids=["plain", "general"]
)
def test_empty_input(op, shape):
    alpha = np.ones(shape[-1], np.float32)
    y, pull = jax.vjp(partial(op, implementation="ffi"), np.ones(shape, np.float32), alpha)
    assert y.shape == shape
    assert_same_bits(pull(y)[1], 0 * alpha)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"lengths": [1, 2, 3]}, ValueError, r"lengths must have shape \(2,\).*got \(3,\)"),
        ({"lengths": [1.0, 2.0]}, TypeError, "lengths must have an integer dtype"),
        ({"up_ratio": 0}, ValueError, "up_ratio must be at least 1, got 0"),
        ({"down_ratio": 1.5}, TypeError, "down_ratio must be an integer"),
        ({"up_filter": np.ones(3)}, ValueError, "up_filter needs at least 4 taps, got 3"),
        ({"down_filter": np.ones((2, 6))}, ValueError, r"down_filter must have shape \[K\]"),
        ({"down_filter": np.ones(4) * 1j}, TypeError, "down_filter must be real"),
        (
            {"down_filter": np.ones(65), "implementation": "ffi"},
            NotImplementedError,
            "over 64 taps",
        ),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        anti_alias_snake(np.ones((2, 5, 3)), 1.0, **options)


def test_a_traced_filter_is_refused():
    with pytest.raises(TypeError, match="up_filter must be a concrete array"):
        jax.jit(lambda f: anti_alias_snake(np.ones((5, 3)), 1.0, up_filter=f))(np.ones(12))


@pytest.mark.parametrize("op", [snake, anti_alias_snake])
@pytest.mark.parametrize("shape", [(1, 3, 1), (1, 1, 3), (3, 1)], ids=str)
@layouts
def test_axes_of_size_1_in_the_parameters_are_ignored(rng, op, shape, channel_axis):
    x, alpha = normal(rng, (2, 3, 3)), normal(rng, 3)

    def f(alpha):
        return op(x, alpha, alpha + 3, channel_axis=channel_axis)

    assert_same_bits(f(alpha.reshape(shape)), f(alpha))
    gradient = jax.grad(lambda alpha: f(alpha).sum())
    assert_same_bits(gradient(alpha.reshape(shape)), gradient(alpha).reshape(shape))


@pytest.mark.parametrize(("ratio", "taps"), [(1, 700), (1, 1000), (1, 1001), (2, 100_000), (3, 1)])
def test_a_filter_of_any_length_is_finite(ratio, taps):
    i0e = pytest.importorskip("scipy.special").i0e
    time = np.arange(taps) - (taps - 1) / 2
    decibels = 2.285 * (taps // 2 - 1) * np.pi * 2.4 / ratio + 7.95
    z = 0.1102 * (decibels - 8.7) * np.sqrt(1 - (time / max(time[-1], 0.5)) ** 2)
    expected = i0e(z) * np.exp(z - z.max()) * np.sinc(time / ratio)
    assert_close(kaiser_sinc_filter(ratio, taps), expected / expected.sum(), 1e-9)
