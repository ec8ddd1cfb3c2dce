"""`stack` against NumPy, `jnp.stack` and torch."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import torch_reference as reference
from jaxkern import stack
from support import (
    FLOATS,
    INTEGERS,
    NARROW_DTYPES,
    assert_close,
    assert_reuses_donated,
    assert_same_bits,
    derivatives,
    implementations,
    kernels_in,
    lower_for,
    needs_cuda_build,
    normal,
    random_array,
)

kernel = partial(stack, implementation="ffi")
CONVERTED = ["bool", *INTEGERS, *FLOATS, "float64"]
MOVED = ["float8_e4m3fn", "float8_e5m2", "complex64", "complex128"]


def on_every_axis(arrays, f=kernel):
    return [f(arrays, axis) for axis in range(-1, arrays[0].ndim + 1)]


@pytest.mark.parametrize("dtype", CONVERTED + MOVED)
def test_every_count_rank_and_axis(rng, x64, dtype):
    shapes = [(), (5,), (16, 3), (2, 3, 16), (2, 1, 3, 5)]
    cases = [[random_array(rng, s, dtype) for _ in range(n)] for s in shapes for n in (1, 2, 3, 4)]
    actual = jax.jit(lambda cases: [on_every_axis(arrays) for arrays in cases])(cases)
    assert_same_bits(actual, [on_every_axis(arrays, np.stack) for arrays in cases])


@pytest.mark.parametrize("first", CONVERTED)
def test_mixed_pairs_promote_as_in_jax(rng, x64, first):
    pairs = [[random_array(rng, (3, 5), d) for d in (first, second)] for second in CONVERTED]
    actual, expected = (
        jax.jit(lambda pairs, f=f: [f(p, 1) for p in pairs])(pairs) for f in (kernel, jnp.stack)
    )
    assert_same_bits(actual, expected)


@pytest.mark.parametrize("dtype", [*CONVERTED, "float8_e5m2", "complex64"])
def test_dtype_converts_as_astype_does(rng, x64, dtype):
    arrays = [random_array(rng, 6, source) for source in CONVERTED]
    arrays.append(np.float32([np.inf, -np.inf, 3e38, -3e38, 255.9, -0.9]))
    expected = jax.jit(lambda arrays: jnp.stack([array.astype(dtype) for array in arrays]))(arrays)
    np.testing.assert_array_equal(
        jax.jit(partial(kernel, dtype=dtype))(arrays), expected, strict=True
    )


def test_uint8_with_int8_is_int16():
    assert_same_bits(kernel([np.uint8(200), np.int8(-1)]), np.int16([200, -1]))


def test_python_scalars_and_an_array_of_arrays():
    assert_same_bits(kernel([1, np.float16(2), 3.5]), jnp.stack([1, np.float16(2), 3.5]))
    assert_same_bits(kernel(np.eye(2, 3, dtype=np.float32), 1), np.eye(3, 2, dtype=np.float32))


@pytest.mark.parametrize("dtype", ["uint8", "bfloat16", "float32"])
@pytest.mark.parametrize(
    ("count", "shape", "axis"),
    [
        (3, (301, 64), 2),
        (8, (100, 96), 2),
        (5, (2000, 3), 1),
        (2, (999, 16), 1),
        (3, (9001,), 1),
        (3, (7, 4100), 1),
        (3, (7, 1365), 1),
        (2, (5, 130), 1),
        (300, (3, 131), 1),
        (256, (96,), 1),
        (300, (4, 40), 1),
        (300, (16,), 1),
    ],
    ids=str,
)
def test_many_tiles_and_many_arrays(rng, dtype, count, shape, axis):
    arrays = [random_array(rng, shape, dtype) for _ in range(count)]
    f = partial(kernel, axis=axis)
    assert_same_bits(jax.jit(f)(arrays), np.stack(arrays, axis))
    if dtype != "uint8":
        round_trip = jax.jit(lambda arrays: jax.vjp(f, arrays)[1](f(arrays))[0])
        assert_same_bits(round_trip(arrays), arrays)


@implementations
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float32", "float64"])
@pytest.mark.parametrize("accumulate", [False, True])
def test_out_gives_the_shape_and_dtype(rng, x64, implementation, dtype, accumulate):
    arrays = [random_array(rng, (4, 5), source) for source in ("int8", "bool", "uint16")]
    out = random_array(rng, (2, 30), dtype)
    stacked = np.stack([array.astype(dtype) for array in arrays], 1).reshape(out.shape)
    actual = stack(arrays, 1, out=out, accumulate=accumulate, implementation=implementation)
    assert_same_bits(actual, out + stacked if accumulate else stacked)


@implementations
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("accumulate", [False, True])
def test_derivatives_with_mixed_dtypes(rng, implementation, dtype, accumulate):
    types = [*(((6, 7), source) for source in FLOATS), ((126,), dtype)]
    primals, tangents = ([normal(rng, *t) for t in types] for _ in range(2))
    directions = tangents, normal(rng, 126, dtype)

    def ours(*arrays):
        return stack(
            arrays[:3], 1, out=arrays[3], accumulate=accumulate, implementation=implementation
        )

    def theirs(*arrays):
        return reference.torch.stack(arrays[:3], 1).ravel() + accumulate * arrays[3]

    assert_close(
        derivatives(ours, primals, *directions),
        reference.derivatives(theirs, primals, *directions),
        1e-7,
    )


def test_integer_arrays_and_results_have_no_derivative():
    x = jnp.array([1.5, 2.5])
    assert_same_bits(jax.grad(lambda x: kernel([x, np.int8([1, 2])]).sum())(x), np.float32([1, 1]))
    assert_same_bits(
        jax.grad(lambda x: 1.0 * kernel([x, x], dtype=int).sum())(x), np.float32([0, 0])
    )


@pytest.mark.default_flags
@pytest.mark.parametrize("accumulate", [False, True])
def test_a_donated_out_is_reused(rng, accumulate):
    def f(x, y, out):
        return kernel([x, y], 1, out=out, accumulate=accumulate)

    arguments = [normal(rng, (30, 40)), normal(rng, (30, 40), "float16"), normal(rng, (60, 40))]
    assert_reuses_donated(f, arguments, 2)
    assert not re.search(r" copy\(", jax.jit(f).lower(*arguments).compile().as_text())


def test_the_transpose_is_one_kernel():
    arrays = [np.ones((4, 8), np.float32)] * 5
    lowered = jax.jit(jax.linear_transpose(kernel, arrays)).lower(np.ones((5, 4, 8), np.float32))
    assert kernels_in(lowered) == {"unstack"}
    assert lowered.as_text().count("custom_call") == 1


@needs_cuda_build
def test_none_takes_the_kernel_on_a_gpu_alone():
    arrays = [np.ones(8)] * 2
    assert [kernels_in(lower_for(p, stack, arrays)) for p in ("cuda", "cpu")] == [{"stack"}, set()]


def test_empty_arrays():
    assert kernel([np.ones((0, 3))] * 2, 1).shape == (0, 2, 3)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"arrays": []}, ValueError, "at least one array"),
        ({"arrays": 3}, TypeError, "arrays must be a sequence of arrays, got int"),
        (
            {"arrays": [np.ones(3), np.ones(4)]},
            ValueError,
            r"arrays\[1\] has shape \(4,\), but arrays\[0\] has \(3,\)",
        ),
        ({"axis": 2}, ValueError, "axis=2 is out of range"),
        (
            {"out": np.ones(5)},
            ValueError,
            r"out must have the 6 elements of \(2, 3\), got shape \(5,\)",
        ),
        (
            {"out": np.ones(6), "dtype": jnp.int8},
            ValueError,
            "dtype=int8 disagrees with out's dtype float32",
        ),
        ({"accumulate": True}, ValueError, "accumulate=True needs out="),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        stack(**{"arrays": [np.ones(3)] * 2, **options})


@pytest.mark.parametrize("implementation", [None, "ffi", "xla"])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_one_array_takes_a_program_that_does_not_grow_with_its_rows(rng, implementation, axis):
    def f(x, out):
        g = partial(stack, x, axis, implementation=implementation)
        return g(), g(dtype="float16"), g(out=out, accumulate=True)

    def program(rows):
        return jax.jit(f).lower(np.ones((rows, 2, 3), "float32"), np.ones(6 * rows, "float32"))

    assert program(2000).as_text().count("\n") == program(5).as_text().count("\n")
    x, out = normal(rng, (5, 2, 3)), normal(rng, 30)
    expected = np.stack(list(x), axis)
    assert_same_bits(f(x, out), (expected, expected.astype("float16"), out + expected.ravel()))
    pull = jax.vjp(partial(stack, axis=axis, implementation=implementation), x)[1]
    assert_same_bits(pull(expected), (x,))


@pytest.mark.parametrize("dtype", NARROW_DTYPES)
def test_every_narrow_dtype(dtype):
    arrays = [np.float32([1, 0.5, 1.5]).astype(dtype), np.float32([1, 1, 0.5]).astype(dtype)]
    f = kernel if dtype.startswith("float8") else stack
    assert_same_bits(f(arrays, 1), np.stack(arrays, 1))
