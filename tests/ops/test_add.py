"""`add` against torch and `jnp.add`."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import torch_reference as reference
from jaxkern import add
from support import (
    FLOATS,
    INTEGERS,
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

kernel = partial(add, implementation="ffi")

SHAPES = [
    ((100, 50), (100, 50)),
    ((), ()),
    ((1003,), ()),
    ((6, 16), (16,)),
    ((6, 1), (6, 16)),
    ((5, 1), (1, 7)),
    ((3, 1, 4, 1, 8), (2, 1, 5, 8)),
]


@implementations
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_values_and_derivatives(rng, implementation, dtype, shapes):
    primals, tangents = ([normal(rng, shape, dtype) for shape in shapes] for _ in range(2))
    directions = tangents, normal(rng, np.broadcast_shapes(*shapes), dtype)
    actual = derivatives(partial(add, implementation=implementation), primals, *directions)
    assert_close(actual, reference.derivatives(reference.torch.add, primals, *directions), 1e-6)


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("shapes", [((1003,), (1003,)), ((3, 32), (3, 1))], ids=str)
def test_integers_wrap_around(rng, x64, dtype, shapes):
    x, y = (random_array(rng, shape, dtype) for shape in shapes)
    assert_same_bits(kernel(x, y), x + y)


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (np.uint8(200), np.int8(100)),
        (np.int32(3), np.float16(0.5)),
        (jnp.bfloat16(1), 0.5),
        (np.int8(3), 2),
        (np.int8(3), 2.5),
        (1.5, 2.5),
        (1, 2.5),
        (True, np.int16(2)),
        (True, True),
        (np.complex64(1j), 2),
    ],
    ids=str,
)
def test_promotion_is_jax_s(x, y):
    assert jax.typeof(add(x, y)) == jax.typeof(jnp.add(x, y))
    assert_same_bits(add(x, y), jnp.add(x, y))


@implementations
def test_the_gradient_of_a_broadcast_operand_sums_in_float32(implementation):
    ones = jnp.ones(4096, jnp.bfloat16)
    _, pull = jax.vjp(lambda y: add(ones, y, implementation=implementation), ones[:1])
    assert pull(ones)[0] == 4096


@pytest.mark.default_flags
@pytest.mark.parametrize("donated", [0, 1])
def test_a_donated_operand_is_reused(rng, donated):
    assert_reuses_donated(kernel, [normal(rng, (100, 50)) for _ in range(2)], donated)


@pytest.mark.default_flags
def test_a_donated_operand_that_is_read_again_survives(rng):
    x, y = normal(rng, (100, 50)), normal(rng, (100, 50))
    result = jax.jit(lambda x, y: kernel(kernel(x, y), x), donate_argnums=0)(jnp.array(x), y)
    assert_same_bits(result, x + y + x)


@pytest.mark.default_flags
def test_a_kept_operand_is_not_copied(rng):
    x = normal(rng, (100, 50))
    assert not re.search(r" copy\(", jax.jit(kernel).lower(x, x).compile().as_text())


def test_vmap_does_not_copy_a_shared_operand():
    jaxpr = jax.make_jaxpr(jax.vmap(kernel, (0, None)))(np.ones((9, 5)), np.ones(5))
    assert [v.aval.shape for v in jaxpr.eqns[-1].invars] == [(9, 5), (1, 5)]


def test_broadcasting_that_alternates_too_often_runs_the_formula(rng):
    x, y = normal(rng, (2, 1) * 5), normal(rng, (1, 2) * 5)
    with pytest.raises(NotImplementedError, match="alternates"):
        kernel(x, y)
    assert_same_bits(add(x, y), x + y)
    assert_same_bits(kernel(x[0, 0], y[0, 0]), x[0, 0] + y[0, 0])


@needs_cuda_build
@pytest.mark.parametrize(
    ("platform", "shapes", "pays"),
    [
        ("cuda", [(9, 1365)] * 2, True),
        ("cuda", [(9, 1368), (1368,)], True),
        ("cuda", [(9, 1365), (1365,)], False),
        ("cuda", [(2, 1) * 4 + (2, 8), (1, 2) * 4 + (1, 8)], False),
        ("cpu", [(9, 1368)] * 2, False),
    ],
    ids=str,
)
def test_none_takes_the_kernel_where_it_is_not_slower(platform, shapes, pays):
    arrays = [np.ones(shape, jnp.bfloat16) for shape in shapes]
    assert bool(kernels_in(lower_for(platform, add, *arrays))) == pays


def test_empty_input():
    assert kernel(np.ones((0, 3)), np.ones(3)).shape == (0, 3)


def test_shapes_that_do_not_broadcast():
    with pytest.raises(ValueError, match=r"x \(2, 3\) and y \(2,\) do not broadcast"):
        add(np.ones((2, 3)), np.ones(2))
