"""Packed sequences, against torch on each one alone. A CPU runs the GPU's calls."""

from functools import partial

import jax
import numpy as np
import pytest

from fused_layers import cases, fused
from jaxkern import Snake, conv1d
from support import FLOATS, assert_close, assert_same_bits, normal

pytestmark = pytest.mark.usefixtures("every_kernel")


def sample_ids(rng, batch, steps):
    """From segments of one step, in the first row, to long ones. Ids alternate, so they recur."""
    mean_lengths = np.geomspace(1, steps / 3, batch)[:, None]
    return np.cumsum(rng.random((batch, steps)) < 1 / mean_lengths, 1) % 2


@pytest.mark.parametrize("implementation", [None, "ffi", "xla"])
@cases(
    fused(3, 150, 72, 72, 4, groups=72, before=None, padding="CAUSAL", activation="silu"),
    fused(3, 201, 5, 5, 4, groups=5, before="snake", dilation=3, residuals=1),
    fused(3, 99, 8, 16, 19, groups=8, before="sigmoid", padding=(-2, 20)),
)
@pytest.mark.halved
def test_depthwise(rng, case, implementation):
    case.check(rng, "float32", implementation, segment_ids=sample_ids(rng, *case.sizes[:2]))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS)
@cases(
    fused(4, 1501, 1032, 1032, 4, groups=1032, before=None, padding="CAUSAL", activation="silu"),
    fused(4, 3001, 72, 72, 7, groups=72, before="elu", dilation=40, padding=(250, -10)),
    fused(4, 1501, 136, 136, 64, groups=136, before=None, activation="tanh"),
)
def test_long_signals(rng, case, dtype):
    case.check(rng, dtype, segment_ids=sample_ids(rng, *case.sizes[:2]))


@cases(
    fused(3, 40, 8, 6, 5, dilation=2, activation="silu", residuals=1),
    fused(3, 40, 8, 6, 4, groups=2, before="snake", padding="CAUSAL"),
    fused(3, 40, 1, 6, 3),
)
def test_other_layers(rng, case):
    case.check(rng, "float16", None, segment_ids=sample_ids(rng, *case.sizes[:2]))


@pytest.mark.parametrize("taps", [4, 7])
@pytest.mark.parametrize(("groups", "implementation"), [(8, "ffi"), (8, "xla"), (1, None)])
def test_nan_reaches_no_other_segment(rng, groups, implementation, taps):
    ids = np.repeat([[7, 4, 7, 4, 0, 7]], [1, 19, 1, 30, 8, 1], 1)
    x, g = normal(rng, (2, 1, 60, 8))
    options = {"activation": "silu", "groups": groups, "implementation": implementation}
    f = partial(conv1d, kernel=normal(rng, (taps, 8 // groups, 8)), segment_ids=ids, **options)

    @jax.jit
    def passes(x, g):
        y, pull = jax.vjp(f, x)
        return y, *pull(g), jax.jvp(f, [x], [g])[1]

    spoilt = (np.where(ids[..., None] == 7, np.float32("nan"), each) for each in (x, g))
    for actual, clean in zip(passes(*spoilt), passes(x, g), strict=True):
        assert np.isnan(actual[ids == 7]).all()
        assert_same_bits(actual[ids != 7], clean[ids != 7])


@pytest.mark.parametrize("implementation", ["ffi", "xla"])
def test_with_lengths(rng, implementation):
    x, kernel, ids = normal(rng, (2, 30, 8)), normal(rng, (5, 1, 8)), sample_ids(rng, 2, 30)
    x[1, 21:] = np.nan
    f = partial(conv1d, kernel=kernel, groups=8, implementation=implementation)
    y = f(x, segment_ids=ids, lengths=np.int32([30, 21]))
    assert_close(y[1, :21], f(x[1, :21], segment_ids=ids[1, :21]))
    assert not y[1, 21:].any()


@pytest.mark.parametrize("has_x64", [False, True])
def test_ids_that_differ_only_past_32_bits(has_x64):
    x, kernel, ids = np.ones((3, 2), np.float32), np.ones((2, 1, 2), np.float32), [1, 2**32 + 1, 1]
    with jax.enable_x64(has_x64):
        y = conv1d(x, kernel, groups=2, padding="CAUSAL", segment_ids=np.int64(ids))
    np.testing.assert_array_equal(y, x)


X, KERNEL, IDS = (
    np.ones((2, 5, 4), np.float32),
    np.ones((3, 4, 4), np.float32),
    np.ones((2, 5), int),
)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"stride": 2}, ValueError, "keeps the length"),
        ({"padding": "VALID"}, ValueError, "keeps the length"),
        ({"segment_ids": IDS[0]}, ValueError, r"segment_ids must have shape \(2, 5\)"),
        ({"segment_ids": IDS / 2}, TypeError, "segment_ids must"),
        ({"input_activation": Snake(1.0, anti_alias=True)}, ValueError, "anti-aliased Snake"),
        ({"implementation": "ffi"}, NotImplementedError, "unless it is depthwise"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        conv1d(X, KERNEL, **{"segment_ids": IDS, **options})
