"""`sliding_window_attention` on whole clips. tests/transforms has it streamed."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax.sharding import AxisType

from jaxkern import sliding_window_attention
from support import assert_close, derivatives, normal, wide

pytestmark = pytest.mark.usefixtures("exact_products")


@pytest.fixture
def exact_products():
    with jax.default_matmul_precision("highest"):
        yield


def reference(q, k, v, window, scale=None, xp=np):
    """With all T × T scores."""
    k, v = (xp.repeat(x, q.shape[-2] // x.shape[-2], -2) for x in (k, v))
    scores = xp.einsum("...qhd,...khd->...hqk", q, k) * (scale or q.shape[-1] ** -0.5)
    age = np.subtract.outer(*[np.arange(q.shape[-3])] * 2)
    scores = xp.where((age >= 0) & (age < window), scores, -np.inf)
    weights = xp.exp(scores - scores.max(-1, keepdims=True))
    return xp.einsum("...hqk,...khd->...qhd", weights / weights.sum(-1, keepdims=True), v)


def sample(rng, leading, heads=4, key_heads=2, dtype="float32"):
    return [normal(rng, (*leading, count, 6), dtype) for count in (heads, key_heads, key_heads)]


@pytest.mark.parametrize(
    ("leading", "window"),
    [((1,), 5), ((2, 37), 1), ((2, 3, 50), 17), ((90,), 18), ((1, 611), 250), ((2, 20), 10**9)],
)
def test_values(rng, leading, window):
    qkv = sample(rng, leading)
    actual = sliding_window_attention(*qkv, window=window, scale=3)
    assert_close(actual, reference(*map(wide, qkv), window, 3))


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 4e-3), ("float16", 5e-4)])
def test_16_bits_have_float32_sums(rng, dtype, tolerance):
    qkv = sample(rng, (2, 300), dtype=dtype)
    actual = sliding_window_attention(*qkv, window=200)
    assert actual.dtype == dtype
    assert_close(actual, reference(*map(wide, qkv), 200), tolerance)


def test_derivatives_under_vmap(rng):
    qkv, tangents = sample(rng, (3, 2, 45)), sample(rng, (3, 2, 45))
    ours, plain = sliding_window_attention, partial(reference, xp=jnp)
    actual, expected = (
        derivatives(jax.vmap(partial(f, window=7)), qkv, tangents, tangents[0])
        for f in (ours, plain)
    )
    assert_close(actual, expected)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_clips_and_heads_on_a_mesh(rng, axis_type):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2, devices=jax.devices("cpu"))
    qkv = sample(rng, (2, 45))
    with jax.set_mesh(mesh):
        sharded = jax.device_put(qkv, jax.P("data", None, "model"))
        compiled = jax.jit(partial(sliding_window_attention, window=7)).lower(*sharded).compile()
        assert_close(compiled(*sharded), reference(*map(wide, qkv), 7))
    assert "all-" not in compiled.as_text()


def test_an_export_takes_any_length(rng):
    x = jax.ShapeDtypeStruct(export.symbolic_shape("batch, time, 2, 6"), "float32")
    exported = export.export(jax.jit(partial(sliding_window_attention, window=20)))(x, x, x)
    for steps in 1, 70:
        qkv = sample(rng, (2, steps), 2)
        assert_close(exported.call(*qkv), reference(*map(wide, qkv), 20))


def test_work_and_memory_are_linear_in_time():
    def cost(steps):
        x = jax.ShapeDtypeStruct((steps, 2, 8), "float32")
        f = jax.grad(lambda x: sliding_window_attention(x, x, x, window=72).sum())
        compiled = jax.jit(f).lower(x).compile()
        return np.array(
            [compiled.cost_analysis()["flops"], compiled.memory_analysis().temp_size_in_bytes]
        )

    assert (cost(20_000) <= 15 * cost(2_000)).all()  # all the scores would take 100 times


def test_an_empty_clip():
    assert sliding_window_attention(*[np.ones((2, 0, 1, 3))] * 3, window=4).shape == (2, 0, 1, 3)


Q = np.ones((5, 4, 6), "float32")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": Q[0]}, ValueError, r"q must have shape \[..., T, heads, D\]"),
        ({"k": Q[:4], "v": Q[:4]}, ValueError, "k and v must have one shape"),
        ({"v": Q[:, :2]}, ValueError, "k and v must have one shape"),
        ({"k": Q[:, :3], "v": Q[:, :3]}, ValueError, "4 heads must be a multiple of the 3"),
        ({"q": Q * 1j}, TypeError, "q must be real"),
        ({"window": 0}, ValueError, "window must be at least 1"),
        ({"window": 2.0}, TypeError, "window must be an integer"),
        ({"scale": np.inf}, ValueError, "scale must be finite"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        sliding_window_attention(**{"q": Q, "k": Q, "v": Q, "window": 2} | changes)
