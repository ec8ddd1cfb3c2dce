"""What `anti_alias_snake` promises besides its values."""

import re
from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

from jaxkern import anti_alias_snake
from support import (
    FLOATS,
    IMPLEMENTATIONS,
    assert_close,
    assert_same_bits,
    derivatives,
    implementations,
    kernels_in,
    layouts,
    normal,
)


def all_passes(x, channel_axis, implementation="ffi"):
    f = partial(anti_alias_snake, channel_axis=channel_axis, implementation=implementation)
    parameter = np.linspace(0.5, 2, x.shape[channel_axis], dtype=np.float32)
    primals = x, parameter, parameter + 1
    return derivatives(f, primals, primals, x)


@implementations
@pytest.mark.parametrize("shape", [(0, 5, 3), (2, 0, 3), (2, 5, 0)], ids=str)
@layouts
def test_empty_input(implementation, shape, channel_axis):
    y, dy, (dx, *parameters) = all_passes(np.ones(shape, np.float32), channel_axis, implementation)
    assert y.shape == dy.shape == dx.shape == shape
    assert_same_bits(parameters, [np.zeros(shape[channel_axis], np.float32)] * 2)


@layouts
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("time", "shape"),
    [(t, (3, 70, 4)) for t in (0, 64, 69)]
    + [pytest.param(t, (3, 270, 56), marks=pytest.mark.gpu) for t in (0, 120, 135, 269)],
    ids=str,
)
def test_a_nan_reaches_five_samples_each_way_and_no_other_row(
    rng, channel_axis, dtype, time, shape
):
    x = normal(rng, shape, dtype)
    x[1, time, 2] = np.nan
    expected = np.zeros(x.shape, bool)
    expected[1, max(time - 5, 0) : time + 6, 2] = True
    y, dy, (dx, *parameters) = all_passes(np.moveaxis(x, -1, channel_axis), channel_axis)
    for result in (y, dy, dx):
        np.testing.assert_array_equal(np.isnan(result), np.moveaxis(expected, -1, channel_axis))
    np.testing.assert_array_equal(np.isnan(parameters), [np.arange(shape[2]) == 2] * 2)


def test_huge_finite_input_stays_finite():
    x = np.logspace(5, 30, 300, dtype=np.float32).reshape(1, -1, 1)
    ours, formula = (anti_alias_snake(x, 1.0, implementation=i) for i in IMPLEMENTATIONS)
    np.testing.assert_allclose(ours, formula, rtol=2e-5)


def test_chunks_with_five_samples_of_context_equal_the_whole(rng):
    x, alpha = normal(rng, (2, 64, 3)), normal(rng, 3)
    f = partial(anti_alias_snake, alpha=alpha, log_scale=True, implementation="ffi")
    chunks = [f(x[:, max(t - 5, 0) : t + 21])[:, min(t, 5) :][:, :16] for t in range(0, 64, 16)]
    assert_close(np.concatenate(chunks, 1), f(x), 1e-6)


@layouts
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_same_bits_on_every_call(rng, channel_axis, dtype):
    x = np.moveaxis(normal(rng, (2, 20_000, 24), dtype), -1, channel_axis)
    assert_same_bits(all_passes(x, channel_axis), all_passes(x, channel_axis))


@layouts
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_gradients_need_little_temporary_memory(channel_axis, dtype):
    shape = (4, 8192, 48) if channel_axis == -1 else (4, 48, 8192)
    x, parameter = jax.ShapeDtypeStruct(shape, dtype), jax.ShapeDtypeStruct((48,), "float32")

    def run(x, alpha, beta, cotangent):
        y, pull = jax.vjp(partial(anti_alias_snake, channel_axis=channel_axis), x, alpha, beta)
        return y, pull(cotangent)

    memory = jax.jit(run).lower(x, parameter, parameter, x).compile().memory_analysis()
    assert memory.temp_size_in_bytes <= 0.05 * x.size * x.dtype.itemsize


def test_scalars_and_integers_are_taken_as_jax_numpy_takes_them():
    x = np.arange(12).reshape(6, 2)
    assert_same_bits(anti_alias_snake(x, 2), anti_alias_snake(np.float32(x), np.float32([2, 2])))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": np.ones(3)}, ValueError, r"x needs a time axis.*\(3,\)"),
        ({"x": np.ones((5, 3), np.complex64)}, TypeError, "x must be real, got dtype complex64"),
        ({"x": "wave"}, TypeError, "x must be an array, got str"),
        ({"alpha": None}, TypeError, "alpha must be an array"),
        ({"alpha": np.ones(5)}, ValueError, r"alpha must have shape \(3,\).*got \(5,\)"),
        ({"beta": np.ones((2, 3))}, ValueError, r"beta must have shape \(3,\).*got \(2, 3\)"),
        ({"channel_axis": 0}, ValueError, "one of the last two axes of x, got 0"),
        ({"channel_axis": 3}, ValueError, "channel_axis=3 is out of range"),
        ({"channel_axis": 1.0}, TypeError, "channel_axis must be an integer"),
        ({"log_scale": "no"}, TypeError, "log_scale must be True or False"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        anti_alias_snake(**{"x": np.ones((2, 5, 3)), "alpha": np.ones(3), **arguments})


@layouts
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("sharded", ["channels", "time"])
def test_sharding_along_the_inner_axes(rng, channel_axis, axis_type, sharded):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (axis_type,) * 2, devices=jax.devices("cpu"))
    x = normal(rng, (2, 8, 8))
    spec = ["a", None, None]
    spec[channel_axis if sharded == "channels" else -3 - channel_axis] = "b"
    f = jax.jit(partial(all_passes, channel_axis=channel_axis))
    with jax.set_mesh(mesh):
        placed = jax.device_put(x, jax.P(*spec))
        compiled = f.lower(placed).compile()
        actual = compiled(placed)
    assert_close(actual, f(x))
    if sharded == "channels":
        assert not re.search(r"\[\d+,\d+,[48]\]\S* all-gather|all-to-all", compiled.as_text())


@pytest.mark.gpu
def test_channels_last_needs_no_copy_between_convolutions():
    convolve = partial(
        jax.lax.conv_general_dilated,
        window_strides=[1],
        padding="SAME",
        dimension_numbers=("NWC", "OWI", "NWC"),
    )

    def f(x, w, alpha):
        return convolve(anti_alias_snake(convolve(x, w), alpha), w)

    shapes = (2, 4096, 64), (64, 3, 64), (64,)
    compiled = jax.jit(f).lower(*(jax.ShapeDtypeStruct(s, "bfloat16") for s in shapes)).compile()
    assert kernels_in(compiled) == {"anti_alias_snake"}
    assert not re.search(r"4096[\d,]*\]\S* (transpose|copy)\(", compiled.as_text())


@pytest.mark.parametrize("channel_axis", [-1, -2])
def test_parameters_are_not_copied_for_each_batch_entry(channel_axis):
    def f(*arrays):
        return jax.jvp(partial(anti_alias_snake, channel_axis=channel_axis), arrays, arrays)

    text = jax.jit(f).lower(np.ones((5, 3, 3)), np.ones(3), np.ones(3)).compile().as_text()
    assert not re.search(r"f32\[5,(1,3|3,1)\]", text)
