"""Grouped layers against torch in float64. A CPU runs the GPU's calls."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from convolutions import layer, rounding
from fused_layers import cases, fused, up
from jaxkern import conv1d, conv_transpose1d
from support import FLOATS, FUSES, assert_close, count_calls, normal, passes_over_signals

pytestmark = pytest.mark.usefixtures("every_kernel")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@cases(
    layer(2, 21, 128, 128, 5, groups=2, dilation=2, residual=True),
    layer(2, 23, 128, 256, 5, groups=4, stride=2),
    layer(2, 9, 96, 96, 40, groups=2),
    layer(2, 19, 6, 9, 3, groups=3, stride=2),
    layer(2, 19, 134, 201, 2, groups=67),
    layer(1, 9, 256, 128, 2, groups=2, transposed=True, stride=3, padding=(0, 1)),
    layer(2, 9, 12, 4, 4, groups=4, transposed=True, stride=2, padding=1),
)
@pytest.mark.halved
def test_values_and_derivatives(rng, case, dtype):
    case.check(rng, dtype)


@pytest.mark.parametrize("implementation", ["ffi", "xla"])
@cases(
    fused(2, 21, 128, 128, 3, groups=4, activation="silu", residuals=2, scale=0.5),
    fused(2, 21, 6, 9, 3, groups=3),
    fused(2, 21, 96, 96, 30, groups=2, before="snake", residuals=1),
    up(2, 7, 128, 256, 4, groups=2, before="elu", stride=2, padding=1),
)
def test_the_whole_fused_layer(rng, case, implementation):
    case.check(rng, "float16", implementation)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS)
@cases(
    fused(3, 8193, 128, 128, 41, groups=4, stride=2),
    fused(40, 509, 512, 1024, 11, groups=16, stride=4, before=None, activation="silu"),
    fused(3, 750, 768, 768, 128, groups=16, before=None, residuals=1),
    fused(2, 9001, 400, 768, 3, groups=2, before="elu", dilation=70),
    fused(300, 17, 256, 256, 5, groups=2, residuals=1),
    fused(2, 9001, 256, 1024, 21, groups=64, stride=4),
    up(3, 3001, 256, 384, 7, groups=2, stride=3, padding=1),
    up(3, 1001, 256, 128, 2, groups=2, stride=5, padding=0),
)
def test_long_signals(rng, case, dtype):
    case.check(rng, dtype)


@pytest.mark.parametrize("steps", [30, pytest.param(3001, marks=pytest.mark.gpu)])
@cases(
    fused(0, 0, 128, 128, 3, groups=2, stride=2, padding=(1, 1)),
    fused(0, 0, 32, 128, 3, groups=2, stride=3, padding=(1, 1), before=None),
)
def test_each_row_gives_what_it_would_alone(rng, case, steps):
    case.check_lengths(rng, "float16", steps)


@pytest.mark.parametrize("groups", [2, 8])
def test_strict_promotion(rng, groups):
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        case = fused(2, 9, 8, 8, 3, groups=groups, before="snake", activation="silu", scale=2)
        case.check(rng, "float16", **({"segment_ids": np.eye(2, 9, 4, int)} if groups == 8 else {}))


def test_second_derivatives(rng):
    arrays = normal(rng, (2, 9, 128), "float16"), normal(rng, (3, 64, 128), "float16", 0.05)

    def curvature(arrays, **options):
        def loss(arrays):
            return (conv1d(*arrays, groups=2, stride=2, **options).astype("float32") ** 2).sum()

        return jax.grad(lambda a: sum(jax.tree.map(jnp.vdot, jax.grad(loss)(a), arrays)))(arrays)

    expected = jax.jit(partial(curvature, precision="highest"))(tuple(map(np.float32, arrays)))
    actual = jax.jit(partial(curvature, implementation="ffi"))(arrays)
    assert_close(actual, expected, 4 * rounding("float16"))


@pytest.mark.skipif(not FUSES, reason="needs the Hopper kernels")
@pytest.mark.default_flags
def test_groups_that_fill_blocks_copy_no_signal(rng):
    case = layer(4, 400, 128, 256, 5, groups=4, stride=2)
    arrays, g = case.sample(rng, "float32")
    compiled = (
        jax.jit(lambda g, *a: jax.vjp(case.function(None), *a)[1](g)).lower(g, *arrays).compile()
    )
    assert count_calls(compiled) == {"conv1d": 1, "conv1d_weight_gradient": 1}
    assert not passes_over_signals(compiled, g.size)


def test_groups_must_divide_a_transposed_kernel_s_inputs():
    with pytest.raises(ValueError, match="groups=3 must divide the inputs"):
        conv_transpose1d(np.ones((5, 4)), np.ones((3, 4, 2)), stride=2, groups=3)
