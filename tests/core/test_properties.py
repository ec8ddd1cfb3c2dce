"""Random shapes, dtypes, axes and options against torch, and the adjoint identity."""

import math
from contextlib import nullcontext
from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st

import jaxkern
import naive
import torch_reference as reference
from convolutions import formulas_of_a_gpu, layer
from jaxkern._core.broadcasting import with_size
from op_table import stacking
from support import FLOATS, PLATFORM, assert_close, derivatives, normal, wide

torch = reference.torch
TOLERANCE = 2**-15 if PLATFORM == "cuda" else 1e-5  # for convolutions, as in `Layer.check`
# Small sizes, and those around the widths of vectors, warps and tiles.
sizes = st.integers(1, 9) | st.sampled_from([15, 16, 17, 31, 32, 33, 64, 65, 130])
dtypes = st.sampled_from(FLOATS)
activations = st.sampled_from(sorted(reference.ACTIVATIONS))
rngs = st.integers(0, 2**32).map(np.random.default_rng)


def shapes(least, most=4):
    lists = st.lists(sizes, min_size=least, max_size=most)
    return lists.filter(lambda shape: np.prod(shape) < 50_000).map(tuple)


def axes(rank):
    return st.integers(-rank, rank - 1)


def check(rng, ours, theirs, primals, *, implementation="ffi", roundings=0):
    """`roundings` counts those that a derivative passes through besides its last."""
    ours = partial(ours, implementation=implementation)
    result = jax.eval_shape(ours, *primals)
    tangents = [normal(rng, p.shape, p.dtype) for p in primals]
    cotangent = normal(rng, result.shape, result.dtype)
    value, tangent, gradients = derivatives(ours, primals, tangents, cotangent)
    eps = max(float(jax.numpy.finfo(a.dtype).eps) for a in (*primals, result))

    # <J t, g> = <t, J' g>, within the rounding of the terms.
    pairs = [(tangent, cotangent), *zip(gradients, tangents, strict=True)]
    left, *right = (wide(a) * wide(b) for a, b in pairs)
    slack = max(eps, 2e-6) * sum(abs(terms).sum() for terms in (left, *right))
    assert abs(left.sum() - sum(terms.sum() for terms in right)) <= (1 + roundings) * slack + 1e-6

    expected = reference.derivatives(theirs, primals, tangents, cotangent)
    for n, (a, e) in enumerate(
        zip(jax.tree.leaves((value, tangent, gradients)), jax.tree.leaves(expected), strict=True)
    ):
        # A result of a few elements may cancel, so errors are judged against at least 1.
        tolerance = max(1e-5, roundings * eps if n else 0)
        assert_close(a, e, tolerance * max(1, 1 / max(abs(e).max(), 1e-30)))


@given(st.data(), rngs, shapes(1), dtypes, st.booleans(), st.integers(1, 2))
def test_snake(data, rng, shape, dtype, log_scale, count):
    options = {"channel_axis": data.draw(axes(len(shape))), "log_scale": log_scale}
    parameters = rng.uniform(0.5, 1.5, (count, shape[options["channel_axis"]])).astype(np.float32)
    ours, theirs = (partial(f, **options) for f in (jaxkern.snake, reference.snake))
    check(rng, ours, theirs, [normal(rng, shape, dtype), *parameters])


@given(st.data(), rngs, shapes(2), dtypes, st.sampled_from([-1, -2]), st.booleans())
def test_anti_alias_snake(data, rng, shape, dtype, channel_axis, streams):
    options = {"channel_axis": channel_axis, "log_scale": data.draw(st.booleans())}
    ratios = st.just(data.draw(st.sampled_from([2, 4]))) if streams else st.integers(1, 8)
    for stage in ("up", "down"):
        ratio = options[f"{stage}_ratio"] = data.draw(ratios)
        taps = (
            6 * ratio if streams else data.draw(st.integers(2 * ratio if stage == "up" else 2, 24))
        )
        options[f"{stage}_filter"] = rng.dirichlet(np.ones(taps))
    parameters = rng.uniform(0.5, 1, (2, shape[channel_axis])).astype(np.float32)
    ops = jaxkern.anti_alias_snake, reference.anti_alias_snake
    check(rng, *(partial(f, **options) for f in ops), [normal(rng, shape, dtype), *parameters])


@given(st.data(), rngs, shapes(1), dtypes, activations, st.booleans())
def test_glu(data, rng, shape, dtype, activation, is_packed):
    if is_packed:
        axis = data.draw(axes(len(shape)))
        options = {"activation": activation, "axis": axis, "gate_first": data.draw(st.booleans())}
        ours, theirs = (partial(f, **options) for f in (jaxkern.glu, reference.glu))
        check(rng, ours, theirs, [normal(rng, with_size(shape, axis, 2 * shape[axis]), dtype)])
    else:
        check(
            rng,
            lambda x, gate, **kw: jaxkern.glu(x, gate=gate, activation=activation, **kw),
            partial(reference.glu, activation=activation),
            list(normal(rng, (2, *shape), dtype)),
        )


@given(rngs, numpy_st.mutually_broadcastable_shapes(num_shapes=2, max_dims=4, max_side=17), dtypes)
def test_add(rng, shapes, dtype):
    primals = [np.asarray(normal(rng, shape, dtype)) for shape in shapes.input_shapes]
    check(rng, jaxkern.add, lambda x, y: x + y, primals)


@given(st.data(), rngs, shapes(0, 3), st.lists(dtypes, min_size=1, max_size=5))
def test_stack(data, rng, shape, part_dtypes):
    axis = data.draw(axes(len(shape) + 1))
    check(
        rng,
        stacking(axis),
        lambda *parts: torch.stack(parts, axis),
        [np.asarray(normal(rng, shape, dtype)) for dtype in part_dtypes],
    )


@given(st.data(), rngs, shapes(1), sizes, dtypes, st.sampled_from(["fill", "clip"]))
def test_take_along_axis(data, rng, shape, picks, dtype, mode):
    axis = data.draw(axes(len(shape)))
    table, at = ([data.draw(st.sampled_from([n, 1])) for n in shape] for _ in range(2))
    assume(np.prod(with_size(shape, axis, picks)) < 200_000)
    length = shape[axis]
    indices = rng.integers(-length - 2, length + 2, with_size(at, axis, picks))
    options = {"indices": indices, "axis": axis, "mode": mode}
    ours = partial(jaxkern.take_along_axis, fill_value=0, **options)
    primals = [normal(rng, with_size(table, axis, length), dtype)]
    check(rng, ours, partial(reference.take, **options), primals)


@given(rngs, st.tuples(sizes, sizes, sizes), dtypes, st.booleans())
def test_last_token(rng, shape, dtype, by_mask):
    lengths = rng.integers(1, shape[1] + 1, shape[0])
    options = {"mask": np.arange(shape[1]) < lengths[:, None]} if by_mask else {"lengths": lengths}
    check(
        rng,
        partial(jaxkern.last_token, **options),
        lambda x: x[range(shape[0]), (lengths - 1).tolist()],
        [normal(rng, shape, dtype)],
    )


@given(
    rngs,
    numpy_st.mutually_broadcastable_shapes(num_shapes=2, max_dims=2, max_side=3),
    st.tuples(sizes, sizes, sizes),
    dtypes,
    st.sampled_from([None, "sigmoid", "gelu_erf", "gelu_tanh", "silu"]),
    st.booleans(),
    st.booleans(),
)
def test_products(rng, batches, size, dtype, activation, is_gated, has_bias):
    m, k, n = size
    n *= 1 + (is_gated := is_gated and activation is not None)
    op = jaxkern.linear_glu if is_gated else jaxkern.matmul

    def ours(a, b, bias=None, **options):
        return op(a, b, bias=bias, activation=activation, precision="highest", **options)

    def theirs(a, b, bias=0):
        if is_gated:
            return reference.glu(a @ b + bias, activation=activation)
        return reference.ACTIVATIONS.get(activation, lambda z: z)(a @ b + bias)

    left, right = batches.input_shapes
    shapes = [(*left, m, k), (*right, k, n), (n,)][: 2 + has_bias]
    primals = [normal(rng, shape, dtype, k**-0.25) for shape in shapes]
    with naive.kernels_on_this_platform():
        check(rng, ours, theirs, primals, roundings=2 * bool(activation))


@st.composite
def short_layers(draw):
    """Their padding may be negative, one-sided, or longer than the kernel."""
    steps, taps, stride = draw(st.tuples(st.integers(1, 12), st.integers(1, 6), st.integers(1, 4)))
    sizes = 2, steps, *draw(st.tuples(*[st.sampled_from([8, 9, 16, 72])] * 2)), taps
    left, right = padding = draw(st.tuples(*[st.integers(-3, 9) | st.just(0)] * 2))
    groups = draw(st.sampled_from([1, 1, math.gcd(*sizes[2:4])]))
    if draw(st.booleans()):
        assume((steps - 1) * stride + taps > max(left, 0) + max(right, 0))
        return layer(*sizes, transposed=True, stride=stride, padding=padding, groups=groups)
    dilation = draw(st.sampled_from([1, 1, 2, 5]))
    assume(min(steps + left, steps + right, steps + left + right - (taps - 1) * dilation) > 0)
    return layer(*sizes, stride=stride, dilation=dilation, padding=padding, groups=groups)


@pytest.mark.parametrize("route", ["default", "ffi", "xla", "xla as on a GPU"])
@given(short_layers(), rngs)
@example(
    layer(2, 10, 16, 16, 16, transposed=True, stride=8, padding=(16, 0)), np.random.default_rng(0)
)
@example(layer(2, 5, 8, 8, 2, stride=2, padding=(2, 0)), np.random.default_rng(1))
@example(layer(2, 5, 8, 8, 2, padding=(-1, 1)), np.random.default_rng(2))
def test_short_clips_beside_one_of_nans(route, drawn, rng):
    (primals, cotangent), (tangents, _) = drawn.sample(rng), drawn.sample(rng)
    expected = reference.derivatives(partial(drawn.apply, reference), primals, tangents, cotangent)
    setting = {"ffi": naive.kernels_on_this_platform, "xla as on a GPU": formulas_of_a_gpu}
    with setting.get(route, nullcontext)():
        f = drawn.function(None if route == "default" else route[:3])
        run = jax.jit(partial(derivatives, f))
        assert_close(run(primals, tangents, cotangent), expected, TOLERANCE)
        for clip in (0, 1):
            x, dx, g = (a.copy() for a in (primals[0], tangents[0], cotangent))
            x[1 - clip] = dx[1 - clip] = g[1 - clip] = np.nan
            results = run([x, *primals[1:]], [dx, *tangents[1:]], g)
            ours, theirs = ([y[clip], dy[clip], gs[0][clip]] for y, dy, gs in (results, expected))
            assert_close(ours, theirs, TOLERANCE)
