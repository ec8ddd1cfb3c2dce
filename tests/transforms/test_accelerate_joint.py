"""Layers that `accelerate` puts in one launch. A CPU runs them on the naive launchers."""

import re
from collections import Counter
from contextlib import nullcontext
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn
from jax.sharding import AxisType

import naive
import torch_reference as reference
from accelerated import TOLERANCE, assert_same_meaning, conv, snake, with_gradients
from convolutions import rounding
from jaxkern import Snake, accelerate, conv1d, explain
from jaxkern.bench import vocoder
from jaxkern.ops.conv.kernels import residual_unit as unit_kernel
from joint_layers import branches, residual_unit
from subject import batch_mesh
from support import (
    FUSES,
    assert_close,
    assert_same_bits,
    lower_for,
    needs_cuda_build,
    normal,
)

pytestmark = pytest.mark.usefixtures("every_kernel")
needs_fusion = pytest.mark.skipif(not FUSES, reason="needs the Hopper kernels")
ours = partial(conv1d, implementation="ffi")
on_a_gpu = partial(pytest.param, marks=pytest.mark.gpu)


def launches(program):
    """How often it calls each kernel, with each count of members."""
    calls = re.findall(r"custom_call @jaxkern_(\w+)_v1\((?:.*members = (\d))?", program.as_text())
    return Counter((name, int(members or 1)) for name, members in calls)


def unit_arrays(rng, batch, steps, channels, middle, taps, dtype="bfloat16"):
    return (
        normal(rng, (batch, steps, channels), dtype),
        normal(rng, (taps, channels, middle), dtype, (taps * channels) ** -0.5),
        normal(rng, (1, middle, channels), dtype, middle**-0.5),
        rng.uniform(0.5, 2, middle).astype(np.float32),
    )


@needs_fusion
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((2, 19, 16, 16, 7), {"dilation": 3}),
        ((2, 19, 24, 8, 3), {"middle": "elu", "padding": "CAUSAL", "scale": 0.5}),
        ((1, 5, 72, 136, 2), {}),
        on_a_gpu((3, 30001, 64, 64, 7), {"dilation": 9}),
        on_a_gpu((3, 30001, 88, 88, 7), {"dilation": 21, "scale": 0.5}),
        on_a_gpu((1, 70001, 128, 128, 3), {}),
        on_a_gpu((2, 40001, 192, 192, 7), {"dilation": 9}),
        on_a_gpu((2, 40001, 152, 168, 2), {"dilation": 128}),
        on_a_gpu((2, 40001, 72, 40, 3), {"middle": "elu"}),
        on_a_gpu((2, 20001, 256, 128, 3), {"middle": "elu", "dilation": 64}),
    ],
    ids=str,
)
def test_a_residual_unit_is_one_kernel(rng, sizes, options, dtype):
    arrays = unit_arrays(rng, *sizes, dtype)
    f = jax.jit(accelerate(partial(residual_unit, ours, **options)))
    assert launches(f.lower(*arrays)) == {("residual_unit", 1): 1}
    expected = reference.value(partial(residual_unit, reference.conv1d, **options), *arrays)
    assert_close(y := f(*arrays), expected, 2 * rounding(dtype))
    assert_same_bits(f(*arrays), y)


@needs_fusion
@pytest.mark.parametrize("sizes", [(20, 16), on_a_gpu((700, 96)), on_a_gpu((700, 192))], ids=str)
def test_a_unit_with_lengths_gives_each_clip_alone(rng, sizes):
    steps, channels = sizes
    lengths = np.int32([0, 1, steps // 2, steps - 1, steps])
    x, *weights = unit_arrays(rng, len(lengths), steps, channels, channels, 3)
    x[np.arange(steps) >= lengths[:, None]] = np.nan
    f = jax.jit(accelerate(partial(residual_unit, ours, lengths=lengths)))
    assert launches(f.lower(x, *weights)) == {("residual_unit", 1): 1}
    expected = np.zeros(x.shape)
    for row, n in list(enumerate(lengths))[1:]:
        alone = partial(residual_unit, reference.conv1d)
        expected[row, :n] = reference.value(alone, x[None, row, :n], *weights)[0]
    assert_close(f(x, *weights), expected, 2 * rounding("bfloat16"))


def plain_unit(x, first, second, alpha, middle=snake):
    alpha = alpha.astype(x.dtype)
    return x + conv(middle(conv(snake(x, alpha), first, dilation=3), alpha), second)


def channels_first_unit(x, first, second, _):
    def layer(x, kernel):
        return lax.conv(nn.elu(x), kernel.T, [1], "SAME") + kernel[0, 0, :, None]

    return (x.mT + layer(layer(x.mT, first), second)).mT


def with_middle_read_twice(x, first, second, alpha):
    middle = conv1d(x, first)
    return conv1d(middle, second, input_activation=Snake(alpha), residual=x), middle


def with_middle_as_residual(x, first, second, alpha):
    middle = conv1d(x, first)
    return conv1d(middle, second, input_activation=Snake(alpha), residual=middle)


LARGE = 1, 40000, 96, 96, 7


@needs_cuda_build
@pytest.mark.parametrize(
    ("f", "sizes", "is_joined"),
    [
        (plain_unit, LARGE, True),
        (channels_first_unit, (1, 40000, 256, 128, 3), True),
        (partial(residual_unit, conv1d), LARGE, True),
        (plain_unit, (*LARGE, "float32"), False),
        (plain_unit, (1, 40000, 200, 200, 3), False),
        (plain_unit, (1, 40000, 100, 100, 3), False),
        (plain_unit, (1, 4000, 96, 96, 7), False),
        (plain_unit, (1000, 40, 96, 96, 7), False),
        (partial(plain_unit, middle=lambda x, _: nn.relu(x)), LARGE, False),
        (with_middle_read_twice, LARGE, False),
        (with_middle_as_residual, LARGE, False),
        (with_gradients(accelerate(plain_unit)), LARGE, False),
    ],
)
def test_which_units_are_joined(rng, f, sizes, is_joined):
    calls = launches(lower_for("cuda", accelerate(f), *unit_arrays(rng, *sizes)))
    assert calls == {("residual_unit", 1): 1} if is_joined else ("residual_unit", 1) not in calls


@needs_fusion
def test_explain_has_a_row_for_each_layer_of_a_unit(rng):
    rows = explain(partial(residual_unit, ours), *unit_arrays(rng, 1, 9, 8, 8, 3))
    assert [(row.fused, row.runs) for row in rows] == [
        ("Snake before, bias", "residual_unit"),
        ("Snake before, bias, residual", "residual_unit"),
    ]


def plain_stage(x, first, second, alpha, activation):
    """Four branches of different depths, after a unit."""
    x = plain_unit(x, first, second, alpha)
    results = []
    for depth in 1, 2, 2, 3:
        y = x
        for _ in range(depth):
            y = conv(activation(y), first * (1 + len(results)) / 4, dilation=depth)
        results.append(jnp.sin(y))
    return results


@needs_fusion
@pytest.mark.parametrize(
    "activation", [nn.elu, lambda x: jnp.maximum(x, 0.9 * x)], ids=["elu", "another derivative"]
)
def test_branches_share_launches_and_keep_their_meaning(rng, activation):
    f, arrays = partial(plain_stage, activation=activation), unit_arrays(rng, 2, 9, 8, 8, 3, "f4")
    assert launches(jax.jit(accelerate(f)).lower(*arrays)) == {
        ("snake_conv1d", 1): 2,
        ("conv1d", 3): 2,
        ("conv1d", 1): 2,
    }
    assert_same_meaning(f, *arrays)


@needs_fusion
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("sizes", "anti_alias"),
    [
        ((2, 19, 16), False),
        ((2, 19, 16), True),
        ((1, 9, 104), True),
        on_a_gpu((3, 9001, 24), True),
        on_a_gpu((1, 9001, 96), True),
        on_a_gpu((2, 201, 456), True),
        on_a_gpu((9, 21, 328), False),
        on_a_gpu((1, 9001, 200), False),
    ],
    ids=str,
)
def test_branches_against_torch(rng, sizes, anti_alias, dtype):
    channels = sizes[2]
    x, alpha = normal(rng, sizes, dtype), rng.uniform(0.5, 2, channels).astype(np.float32)
    kernels = [
        normal(rng, (k, channels, channels), dtype, (k * channels) ** -0.5) for k in (3, 11, 7)
    ]

    def f(conv, x, alpha, *kernels):
        return branches(conv, x, kernels, Snake(alpha, anti_alias=anti_alias))

    fast = jax.jit(accelerate(partial(f, ours)))
    assert {members for _, members in launches(fast.lower(x, alpha, *kernels))} == {3}
    for n, y in enumerate(fast(x, alpha, *kernels)):
        expected = reference.value(lambda *xs, n=n: f(reference.conv1d, *xs)[n], x, alpha, *kernels)
        assert_close(y, expected, 3 * rounding(dtype))


def test_effects_keep_their_order(rng):
    seen = []

    def f(x, kernel):
        for n in range(3):
            y = conv(x if n else conv(x, kernel), kernel * n)
            jax.debug.callback(lambda _, n=n: seen.append(n), y, ordered=True)

    jax.jit(accelerate(f))(*unit_arrays(rng, 1, 9, 8, 8, 3, "float32")[:2])
    jax.effects_barrier()
    assert seen == [0, 1, 2]


def both(x, first, second, alpha):
    return sum(
        branches(ours, residual_unit(ours, x, first, second, alpha), [first, first[1:]], "elu")
    )


@pytest.mark.parametrize(
    "around",
    [
        lambda f: f,
        lambda f: jax.vmap(f, (0, None, None, None)),
        lambda f: lambda *xs: jax.vmap(partial(f, *xs[:3]))(jnp.stack([xs[3], 2 * xs[3]])),
        lambda f: lambda *xs: jax.jvp(f, xs, xs),
        lambda f: with_gradients(jax.checkpoint(f)),
    ],
    ids=["eager", "vmap", "vmap of a weight", "jvp", "checkpoint"],
)
def test_transforms_around_them(rng, around):
    arrays = unit_arrays(rng, 2, 9, 8, 8, 3, "float16")
    actual = around(accelerate(both))(*arrays), jax.jit(around(accelerate(both)))(*arrays)
    assert_close(actual, (jax.jit(around(both))(*arrays),) * 2, 4 * rounding("float16"))


def test_linear_branches_can_be_transposed(rng):
    x, kernel, *_ = unit_arrays(rng, 2, 9, 8, 8, 3, "float32")

    def f(x):
        return conv(x, kernel), conv(x, kernel[::-1], dilation=2)

    actual, expected = (jax.linear_transpose(g, x)((x, -x)) for g in (accelerate(f), f))
    assert_close(actual, expected, TOLERANCE)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_they_stay_joined_on_a_mesh(rng, kind):
    def f(x, first, second, alpha):
        y = plain_unit(x, first, second, alpha)
        return jnp.sin(conv(y, first)), conv(y, first[1:])

    arrays = unit_arrays(rng, 4, 9, 8, 8, 3, "float16")
    with jax.default_matmul_precision("highest"):
        expected, mesh = f(*(array.astype("float32") for array in arrays)), batch_mesh(kind)
    with (
        mock.patch.object(unit_kernel, "pays", lambda *_: True),
        naive.kernels() if mesh.devices.flat[0].platform == "cpu" else nullcontext(),
        jax.set_mesh(mesh),
    ):
        sharded = [jax.device_put(a, jax.P(*["batch"][n:])) for n, a in enumerate(arrays)]
        fast = jax.jit(accelerate(f))
        assert launches(fast.lower(*sharded)) == {("residual_unit", 1): 1, ("conv1d", 2): 1}
        assert_close(fast(*sharded), expected, 4 * rounding("float16"))


@needs_cuda_build
def test_bigvgan_s_blocks_share_launches():
    case = vocoder.generator(vocoder.LARGE, 1, 128, jnp.bfloat16, "forward")
    calls = launches(lower_for("cuda", case.program(None), *case.structs()))
    assert calls["move_taps", 1] == 2  # for the wide layers, and for the narrow ones
    for kernel in "conv1d", "anti_alias_snake", "anti_alias_snake_conv1d":
        assert calls[kernel, 3] == 15  # a block's last layer takes the other blocks' results


@pytest.mark.halved
@pytest.mark.parametrize("channels", [5, 136])
def test_the_snakes_parameters_are_computed_together(every_kernel, rng, channels):
    """The last one's depend on a layer, so they stay apart."""

    def f(x, kernel, alphas):
        for alpha in alphas:
            x = conv(snake(x, jnp.exp(alpha)), kernel)
        return conv(snake(x, 1 + abs(x[0, 0])), kernel)

    kernel = normal(rng, (3, channels, channels), scale=0.3 * channels**-0.5)
    arguments = normal(rng, (2, 9, channels)), kernel, list(normal(rng, (4, channels), scale=0.2))
    assert_same_meaning(f, *arguments)
    text = jax.jit(accelerate(f)).lower(*arguments).as_text()
    assert f"-> tensor<{8 * channels}xf32>" in text
    assert text.count("alpha_part") == (4 if FUSES and channels == 136 else 0)
