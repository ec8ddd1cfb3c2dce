"""`gather`, `take_along_axis` and `last_token` against torch and NumPy."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import torch_reference as reference
from jaxkern import gather, last_token, take, take_along_axis
from support import (
    FLOATS,
    INTEGERS,
    NARROW_DTYPES,
    assert_close,
    assert_same_bits,
    derivatives,
    implementations,
    kernels_in,
    lower_for,
    needs_cuda_build,
    normal,
    random_array,
)

torch = reference.torch
kernel = partial(take_along_axis, implementation="ffi")


def check(rng, shape, indices, axis, dtype, mode="fill", implementation="ffi"):
    def ours(x):
        return take_along_axis(
            x, indices, axis, mode=mode, fill_value=0, implementation=implementation
        )

    primals = [normal(rng, shape, dtype)]
    directions = (
        [normal(rng, shape, dtype)],
        normal(rng, jax.eval_shape(ours, *primals).shape, dtype),
    )
    expected = reference.derivatives(
        partial(reference.take, indices=indices, axis=axis, mode=mode), primals, *directions
    )
    actual = derivatives(ours, primals, *directions)
    assert_close(actual[:2], expected[:2], 0)
    assert_close(actual[2], expected[2])


CASES = [
    ((7,), (20,), 0),
    ((3, 50, 64), (3, 90, 1), 1),  # rows
    ((3, 50, 7), (3, 90, 1), 1),  # misaligned rows
    ((40, 3, 2, 8), (100, 3, 1, 1), 0),  # rows that span two axes
    ((1, 50, 16), (4, 9, 1), 1),  # a shared table
    ((4, 9, 16), (1, 30, 1), 1),  # shared indices
    ((2, 9, 1), (2, 30, 5), 1),  # a table that broadcasts on the last axis
    ((2, 6, 9, 5), (2, 1, 30, 5), 2),
    ((300, 11), (300, 5), 1),  # many short slabs
    ((5, 30, 6), (5, 40, 6), 1),
    ((5, 1001), (5, 5003), 1),  # rows that are staged, in two pieces
    ((3, 10_001), (3, 3000), 1),  # several tiles
    ((6, 50_257), (6, 1), 1),
    ((300, 200), (150, 200), 0),  # elements that are sorted
    ((50,), (40_000,), 0),  # runs through two levels of sums
]


@pytest.mark.parametrize(
    ("dtype", "mode"), [("float32", "fill"), ("bfloat16", "clip"), ("float16", "fill")]
)
@pytest.mark.parametrize(("shape", "at", "axis"), CASES, ids=str)
def test_values_and_derivatives(rng, shape, at, axis, dtype, mode):
    reach = shape[axis] + 2
    check(rng, shape, rng.integers(-reach, reach, at, np.int32), axis, dtype, mode)


@pytest.mark.parametrize("mode", ["fill", "clip"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_the_formula(rng, dtype, mode):
    check(rng, (1, 9, 4), rng.integers(-11, 11, (3, 500, 1)), 1, dtype, mode, "xla")


@pytest.mark.parametrize(("shape", "at", "axis"), CASES, ids=str)
def test_colliding_indices(rng, shape, at, axis):
    check(rng, shape, rng.choice([0, 2, 2, 2, 5], at), axis, "float32")


@implementations
def test_the_last_tokens_of_tensorrt_llm_s_case(rng, implementation):
    x, positions = normal(rng, (2, 128, 768)), np.array([101, 127])
    expanded = np.broadcast_to(positions.reshape(2, 1, 1), (2, 1, 768)).copy()
    expected = torch.gather(torch.from_numpy(x), 1, torch.from_numpy(expanded))[:, 0].numpy()
    gradient = np.zeros_like(x)
    gradient[[0, 1], positions] = expected
    for f in (
        lambda x: gather(x, expanded, 1, implementation=implementation)[:, 0],
        lambda x: take_along_axis(x, expanded[..., :1], 1, implementation=implementation)[:, 0],
        lambda x: last_token(x, lengths=[102, 128], implementation=implementation),
    ):
        y, pull = jax.vjp(f, x)
        assert_same_bits((y, *pull(y)), (expected, gradient))


def test_gather_takes_a_smaller_index_as_torch_does(rng):
    x, indices = normal(rng, (4, 5, 6)), rng.integers(5, size=(1, 9, 3))
    expected = torch.gather(torch.from_numpy(x), 1, torch.from_numpy(indices)).numpy()
    assert_same_bits(gather(x, indices, 1, implementation="ffi"), expected)


@implementations
def test_out_of_range(implementation):
    f = partial(
        gather, np.float32([10, 20, 30]), np.array([-1, 3, -4]), 0, implementation=implementation
    )
    np.testing.assert_array_equal(f(), [30, np.nan, np.nan])
    np.testing.assert_array_equal(f(fill_value=-1.5), [30, -1.5, -1.5])
    np.testing.assert_array_equal(f(mode="clip"), [30, 30, 10])


@implementations
@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("wide_types", [False, True])
def test_any_index_dtype_and_its_extremes(implementation, dtype, wide_types):
    limits = np.iinfo(dtype)
    indices = np.array([1, 127, limits.max, limits.max // 2 + 2, limits.min], dtype)
    x = np.arange(1, 301, dtype=np.float32)
    inside = [-300 <= int(i) < 300 for i in indices]
    with jax.enable_x64(wide_types):
        f = partial(gather, indices=indices, axis=0, implementation=implementation)
        y, pull = jax.vjp(partial(f, fill_value=0), x)
        np.testing.assert_array_equal(
            y, [x[i] if ok else 0 for i, ok in zip(indices, inside, strict=True)]
        )
        assert pull(np.ones(5, np.float32))[0].sum() == sum(inside)
        np.testing.assert_array_equal(
            f(x, mode="clip"), [x[max(min(int(i), 299), -300)] for i in indices]
        )


@pytest.mark.parametrize(
    "dtype", ["bool", *INTEGERS, *FLOATS, "float64", "float8_e5m2", "complex64", "complex128"]
)
@pytest.mark.parametrize(("shape", "at"), [((2, 9, 6), (2, 5, 1)), ((2, 1100), (2, 300))], ids=str)
def test_any_dtype_with_jax_s_fill(rng, x64, dtype, shape, at):
    x, indices = random_array(rng, shape, dtype), rng.integers(2 * shape[1], size=at)
    actual, expected = (
        np.asarray(kernel(x, indices, 1)),
        np.asarray(jnp.take_along_axis(x, indices, 1)),
    )
    is_nan = expected != expected  # a type may have several
    assert_same_bits((actual != actual, actual[~is_nan]), (is_nan, expected[~is_nan]))


def test_dtypes_without_a_kernel_run_the_formula(x64):
    keys = jax.random.split(jax.random.key(0), 3)
    assert (gather(keys, np.array([2, 0]), 0) == keys[np.array([2, 0])]).all()
    assert gather(jnp.array([1, -2], jnp.int4), np.array([1]), 0).tolist() == [-2]
    gradient = jax.grad(lambda x: gather(x, np.array([1, 1]), 0).sum())(np.ones(2))
    assert_same_bits(gradient, np.float64([0, 2]))


@implementations
@pytest.mark.parametrize(
    ("shape", "at"), [((3,), (1024,)), ((3, 8), (4096, 1)), ((3,), (2**16,))], ids=str
)
def test_bfloat16_gradients_sum_in_float32(implementation, shape, at):
    f = partial(take_along_axis, indices=np.zeros(at, int), axis=0, implementation=implementation)
    y, pull = jax.vjp(f, jnp.ones(shape, jnp.bfloat16))
    assert (pull(y)[0][0] == at[0]).all()


@pytest.mark.parametrize(
    ("shape", "at", "axis", "high"),
    [((399, 128), (40_960, 1), 0, 1), ((64, 4096), (64, 4096), 1, 9)],
    ids=str,
)
def test_colliding_gradients_repeat_their_bits(rng, shape, at, axis, high):
    indices = rng.integers(high, size=at)
    y, pull = jax.vjp(lambda x: kernel(x, indices, axis), jnp.zeros(shape))
    cotangent, pull = normal(rng, y.shape), jax.jit(pull)
    first = pull(cotangent)
    assert_close(first[0].sum(axis), cotangent.astype(float).sum(axis))
    for _ in range(20):
        assert_same_bits(pull(cotangent), first)


@implementations
@pytest.mark.parametrize(
    ("shape", "at"),
    [
        ((2, 0, 3), (2, 4, 1)),
        ((2, 5, 3), (2, 0, 1)),
        ((2, 5), (2, 0)),
        ((0, 5), (0, 2)),
        ((2, 5, 0), (2, 3, 1)),
        ((1, 5, 1), (0, 3, 1)),
        ((2, 5, 1), (2, 3, 0)),
    ],
    ids=str,
)
def test_empty_arrays(implementation, shape, at):
    f = partial(
        take_along_axis,
        indices=np.zeros(at, int),
        axis=1,
        fill_value=7,
        implementation=implementation,
    )
    y, pull = jax.vjp(f, jnp.ones(shape))
    assert y.shape == np.broadcast_shapes((shape[0], 1, *shape[2:]), at)
    assert (y == 7).all()
    assert_same_bits(pull(y)[0], np.zeros(shape, np.float32))


def test_vmap_does_not_copy_the_table():
    f = jax.vmap(partial(kernel, axis=0), (None, 0))
    jaxpr = jax.make_jaxpr(f)(np.ones((9, 5)), np.ones((4, 3, 1), int))
    assert jaxpr.eqns[-1].invars[0].aval.shape == (1, 9, 5)


@pytest.mark.parametrize(
    ("op", "options", "error", "message"),
    [
        (
            gather,
            {"indices": np.ones((2, 1))},
            TypeError,
            "indices must have an integer dtype, got float32",
        ),
        (gather, {"indices": np.ones(2, int)}, ValueError, r"rank of x \(2, 3\), got shape \(2,\)"),
        (gather, {"indices": np.ones((3, 1), int)}, ValueError, "may exceed x"),
        (take_along_axis, {"indices": np.ones((3, 1), int)}, ValueError, "must broadcast with x"),
        (take, {"axis": 2}, ValueError, "axis=2 is out of range"),
        (take, {"mode": "drop"}, ValueError, "mode must be one of"),
        (take, {"mode": "raise"}, NotImplementedError, "as in jnp.take"),
        (take, {"out": np.ones(1)}, NotImplementedError, "as in jnp.take"),
        (take, {"x": np.ones((2, 0))}, IndexError, "which is empty"),
        (take, {"indices": [0.5]}, TypeError, "indices must have an integer dtype"),
        (gather, {"axis": 2}, ValueError, "axis=2 is out of range"),
        (gather, {"mode": "wrap"}, ValueError, "mode must be one of None, 'fill'"),
        (gather, {"fill_value": np.nan}, ValueError, "not a value of x's dtype int8"),
        (gather, {"fill_value": 300}, ValueError, "not a value of x's dtype int8"),
        (gather, {"fill_value": [1]}, TypeError, "fill_value must be a constant scalar"),
        (gather, {"x": np.ones((2, 0)), "mode": "clip"}, ValueError, "nothing to clip to"),
    ],
)
def test_bad_arguments(op, options, error, message):
    with pytest.raises(error, match=message):
        op(**{"x": np.ones((2, 3), np.int8), "indices": np.ones((2, 1), int), "axis": 1, **options})


@implementations
@pytest.mark.parametrize("dtype", [bool, np.int8])
def test_last_token_by_mask(rng, implementation, dtype):
    x = normal(rng, (4, 4, 2, 3))
    mask = np.array([[0, 0, 1, 1], [1, 1, 1, 1], [0, 0, 0, 0], [-1, 0, 2, 0]]).astype(dtype)
    expected = np.stack([x[0, 3], x[1, 3], np.zeros_like(x[2, 0]), x[3, 2]])
    assert_same_bits(last_token(x, mask=mask, implementation=implementation), expected)


@implementations
def test_last_token_of_empty_and_overlong_sequences(implementation):
    x = np.arange(1, 13, dtype=np.float32).reshape(4, 3)
    f = partial(last_token, lengths=np.array([0, 4, -1, 2]), implementation=implementation)
    assert f(x).tolist() == [0, 0, 0, 11]
    assert f(x, fill_value=-1).tolist() == [-1, -1, -1, 11]
    assert_same_bits(jax.grad(lambda x: f(x).sum())(x), np.float32(x == 11))


@implementations
@pytest.mark.parametrize(
    ("lengths", "expected"),
    [
        ([2, 0, 3], [2, 0, 5]),
        ([0, -3, 1], [0, 0, 1]),
        ([4, 2, 1], [4, 0, 0]),
        ([2**31 - 1] * 2 + [3], [0, 0, 0]),
    ],
)
def test_last_token_packed(implementation, lengths, expected):
    x = np.arange(1, 6)[:, None]
    assert (
        last_token(x, lengths=lengths, packed=True, implementation=implementation)[:, 0].tolist()
        == expected
    )


@needs_cuda_build
@pytest.mark.parametrize(
    ("platform", "at", "dtype", "kernels"),
    [
        ("cuda", (2, 5, 1), "float32", {"gather", "scatter_add"}),
        ("cuda", (2, 1, 1), "float32", set()),
        ("cuda", (2, 1, 1), "bfloat16", {"scatter_add"}),
        ("cpu", (2, 5, 1), "float32", set()),
        ("cpu", (2, 5, 4), "float32", {"scatter_add"}),
    ],
)
def test_none_takes_the_kernels_where_they_gain(platform, at, dtype, kernels):
    def f(x, indices):
        y, pull = jax.vjp(lambda x: take_along_axis(x, indices, 1), x)
        return pull(y)

    assert (
        kernels_in(lower_for(platform, f, np.ones((2, 3, 4), dtype), np.ones(at, int))) == kernels
    )


@needs_cuda_build
@pytest.mark.parametrize("packed", [False, True])
def test_last_token_is_left_to_xla_which_fuses_its_index(packed):
    def f(x, lengths, implementation=None):
        return last_token(x, lengths=lengths, packed=packed, implementation=implementation)

    arrays = np.ones((2, 3, 4)), np.ones(2, int)
    assert not kernels_in(lower_for("cuda", f, *arrays))
    assert kernels_in(lower_for("cuda", partial(f, implementation="ffi"), *arrays)) == {"gather"}


@implementations
@pytest.mark.parametrize("mode", ["fill", "clip"])
@pytest.mark.parametrize("axis", [None, 0, 1, -1])
@pytest.mark.parametrize("at", [(), (7,), (2, 1, 3), (0, 2)], ids=str)
def test_take_is_jnp_s(rng, implementation, mode, axis, at):
    x, indices = normal(rng, (4, 5, 3)), rng.integers(-7, 7, at, np.int32)
    ours, theirs = (
        partial(f, indices=indices, axis=axis, mode=mode, fill_value=-1)
        for f in (partial(take, implementation=implementation), jnp.take)
    )
    directions = [normal(rng, x.shape)], normal(rng, jax.eval_shape(theirs, x).shape)
    assert_close(*(derivatives(f, [x], *directions) for f in (ours, theirs)), 1e-6)


@pytest.mark.parametrize("implementation", [None, "ffi", "xla"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_embeddings_match_torch(rng, implementation, dtype):
    table, tokens = normal(rng, (50, 37), dtype), np.minimum(rng.zipf(1.5, (3, 1001)), 49)
    directions = [normal(rng, table.shape, dtype)], normal(rng, (3, 1001, 37), dtype)
    ours = partial(take, indices=tokens, axis=0, implementation=implementation)
    theirs = partial(torch.nn.functional.embedding, torch.from_numpy(tokens))
    assert_close(
        derivatives(ours, [table], *directions), reference.derivatives(theirs, [table], *directions)
    )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, ValueError, "one of lengths and mask, got neither"),
        ({"lengths": [1, 1], "mask": np.ones((2, 3), int)}, ValueError, "got both"),
        ({"lengths": [1]}, ValueError, r"a count for each sequence of x \(2, 3, 4\), got \(1,\)"),
        ({"lengths": [1.0, 2.0]}, TypeError, "lengths must have an integer dtype"),
        ({"mask": np.ones((2, 3))}, TypeError, "mask must be boolean or integer"),
        ({"mask": np.ones((2, 4), int)}, ValueError, r"mask must have shape \(2, 3\)"),
        ({"mask": np.ones((2, 3), int), "packed": True}, ValueError, "packed=True needs lengths"),
    ],
)
def test_last_token_s_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        last_token(np.ones((2, 3, 4)), **options)


@pytest.mark.parametrize("dtype", NARROW_DTYPES)
def test_every_narrow_dtype(dtype):
    x, indices = np.float32([1, 0.5, 1.5]).astype(dtype), np.int32([2, -3, 1])
    implementation = "ffi" if dtype.startswith("float8") else None
    assert_same_bits(gather(x, indices, 0, implementation=implementation), x[indices])


def test_the_default_axis_is_the_last(rng):
    x, indices = normal(rng, (3, 5)), rng.integers(5, size=(3, 2))
    assert_same_bits(take_along_axis(x, indices), np.take_along_axis(x, indices, -1))


@implementations
@pytest.mark.parametrize("axis", [0, 1])
def test_clipping_into_an_empty_result(implementation, axis):
    x, indices = np.ones((0, 0), np.float32), np.zeros((1, 1), np.int32)
    picks = take_along_axis(x, indices, axis, mode="clip", implementation=implementation)
    assert picks.shape == np.take_along_axis(x, indices, axis).shape


@pytest.mark.parametrize("dtype", ["uint8", "bfloat16", "float32"])
@pytest.mark.parametrize("width", [129, 130, 1365, 1710])
def test_long_rows_that_are_not_aligned(rng, dtype, width):
    x, indices = random_array(rng, (2, 9, width), dtype), rng.integers(10, size=(2, 7, 1))
    picks = take_along_axis(x, indices, 1, fill_value=3, implementation="ffi")
    padded = np.concatenate([x, np.full_like(x[:, :1], 3)], 1)
    assert_same_bits(picks, np.take_along_axis(padded, indices, 1))


@implementations
@pytest.mark.parametrize("mode", [None, "wrap"])
def test_take_has_all_of_jnp_s_arguments_in_their_order(rng, implementation, mode):
    x, indices = normal(rng, (3, 5)), np.array([-12, -5, -1, 3, 5, 11])
    arguments = indices, 1, None, mode, False, False, 7.0
    ours = partial(take, implementation=implementation)
    actual, expected = (
        derivatives(lambda x, f=f: f(x, *arguments), [x], [2 * x], np.ones((3, 6), np.float32))
        for f in (ours, jnp.take)
    )
    assert_same_bits(actual, expected)
    hints = {"unique_indices": True, "indices_are_sorted": True}
    assert_same_bits(ours(x, np.arange(2), 0, **hints), x[:2])


def test_take_wraps_64_bit_hashes():
    hashes = [2**40 + 3, -(2**62), 2**63 - 1]
    for indices in (hashes, np.array(hashes), np.uint64([2**64 - 1])):
        assert take(np.arange(7), indices, mode="wrap").tolist() == [int(n) % 7 for n in indices]


@implementations
@pytest.mark.parametrize("wraps", [False, True])
@pytest.mark.parametrize(
    "mode", [None, "drop", "clip", "one_hot", "promise_in_bounds", *lax.GatherScatterMode], ids=str
)
def test_take_along_axis_has_all_of_jnp_s_modes(rng, implementation, mode, wraps):
    x, indices = normal(rng, (2, 5)), np.array([[-6, -5, -1, 0], [4, 5, 9, 2]])
    if "promise" in str(mode).lower():
        indices = indices % 5
    ours = take_along_axis(
        x, indices, 1, mode, 7.0, wrap_negative_indices=wraps, implementation=implementation
    )
    mode = "one_hot" if mode is lax.GatherScatterMode.ONE_HOT else mode
    expected = jnp.take_along_axis(x, indices, 1, mode, 7.0, wrap_negative_indices=wraps)
    np.testing.assert_array_equal(ours, expected)


@pytest.mark.parametrize("op", [take, take_along_axis])
def test_out_sharding(op):
    explicit = (jax.sharding.AxisType.Explicit,)
    with jax.set_mesh(jax.make_mesh((4,), ("x",), explicit, devices=jax.devices("cpu"))):
        picks = op(jnp.arange(9.0), jnp.arange(4) * 2, 0, out_sharding=jax.P("x"))
    assert (picks.sharding.spec, picks.tolist()) == (jax.P("x"), [0, 2, 4, 6])
