"""Moving many kernels' taps in one launch. A CPU runs it on the naive launcher."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkern.ops.conv.taps_first import taps_first
from support import FLOATS, assert_same_bits, count_calls, normal

pytestmark = pytest.mark.usefixtures("every_kernel")

# Wide and narrow, in whole chunks of 16 bytes and not, and more than one launch takes.
SHAPES = [(200, 136, 11), (72, 8, 3), (64, 128, 8), (1, 24, 7), (67, 45, 3), (8, 1, 300), (0, 2, 1)]
SHAPES += [(8, 8, 1 + n % 5) for n in range(50)]


def moved(array, swaps):
    return array.T if swaps else array.transpose(2, 0, 1)


@pytest.mark.parametrize("dtype", FLOATS)
def test_there_and_back_is_a_call_each_way(rng, dtype):
    arrays = [normal(rng, shape, dtype) for shape in SHAPES * 2]
    swaps = [index < len(SHAPES) for index in range(len(arrays))]
    expected = list(map(moved, arrays, swaps))

    def both(arrays, cotangents):
        results, pull = jax.vjp(lambda arrays: list(taps_first(arrays, swaps)), arrays)
        return results, pull(cotangents)[0]

    compiled = jax.jit(both).lower(arrays, expected).compile()
    assert count_calls(compiled) == {"move_taps": 2}
    assert_same_bits(compiled(arrays, expected), (expected, arrays))


def test_what_is_unused_or_constant_is_not_moved(rng):
    first, second = normal(rng, (2, 3, 4)), normal(rng, (5, 6, 7))

    def f(first):
        return taps_first([second, first], [False, True])[1]

    assert "5x6x7" not in jax.jit(f).lower(first).as_text()
    assert_same_bits(jax.jvp(f, [first], [-first]), (first.T, -first.T))
    assert_same_bits(jax.vmap(f)(np.stack([first, -first])), np.stack([first.T, -first.T]))


def test_other_dtypes_take_the_formula():
    arrays = [jnp.arange(24).reshape(2, 3, 4), jnp.ones((1, 2, 3))]
    assert_same_bits(
        list(taps_first(arrays, [True, False])), list(map(moved, arrays, [True, False]))
    )
