"""`streaming` on random networks, under other transforms, for days, and with bad arguments."""

import os
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax
from jax.sharding import AxisType

import jaxkern
import naive
from accelerated import conv, snake
from jaxkern.bench.vocoder import SMALL
from jaxkern.models import bigvgan
from jaxkern.transforms.streaming.clock import EPOCH
from streams import TOLERANCE, assert_pools, assert_streams, drain, stream_of
from support import assert_close, count_calls, normal, stream

C = 4  # channels
NETWORKS = int(os.environ.get("JAXKERN_TEST_EXAMPLES", 16))


def random_layer(rng, keeps_length):
    """One that `keeps_length` can be a branch."""

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    taps, dilation, period = (int(rng.integers(1, most)) for most in (6, 4, 4))
    reach, alpha = (taps - 1) * dilation, 1 + rng.random(C, "float32")
    kernel, bias = normal(rng, (taps, C, C), scale=(taps * C) ** -0.5), normal(rng, C, scale=0.3)
    left = int(rng.integers(reach + 1))
    ends = (left, reach - left) if keeps_length else tuple(rng.integers(reach + 2, size=2).tolist())
    before = pick(lambda x: x, jnp.cos, jax.nn.elu, partial(snake, alpha=alpha))
    mode = pick("constant", "edge", "reflect", "symmetric")

    def padded(x):
        # JAX cannot repeat or reflect the ends of nothing.
        x = x if keeps_length else jnp.pad(x, ((0, 0), (0, 1), (0, 0)), constant_values=0.5)
        x = jnp.pad(x, ((0, 0), ends, (0, 0)), mode)
        return conv(before(x), kernel, "VALID", dilation=dilation)

    def recurrent(x):
        cell = lambda h, x: (jnp.tanh(h @ kernel[0] + x),) * 2  # noqa: E731
        return lax.scan(cell, jnp.ones((len(x), C)), x.swapaxes(0, 1))[1].swapaxes(0, 1)

    def attention(x):
        q = (x * jnp.cos(jnp.arange(x.shape[1])[:, None] * bias))[:, :, None]
        return jaxkern.sliding_window_attention(q, q, x[:, :, None], window=reach + 1)[:, :, 0]

    def branches(x):
        return first(x) + second(x) * x

    layers = [
        lambda x: conv(before(x), kernel, [ends], dilation=dilation) + bias,
        lambda x: conv(x, kernel[:, :1], [ends], dilation=dilation, groups=C) + bias,
        lambda x: jaxkern.anti_alias_snake(x, alpha),
        lambda x: jnp.tanh(jnp.cumsum(x, 1) / 4),
        padded,
        recurrent,
        attention,
    ]
    if keeps_length:
        return pick(*layers)
    if rng.random() < 0.25:
        first, second = (random_layer(rng, True) for _ in range(2))
        return lambda x: branches(jnp.pad(x, ((0, 0), (0, 1), (0, 0))))
    return pick(
        *layers,
        lambda x: jaxkern.conv1d(x, kernel, stride=period, padding=(left, reach), bias=bias),
        lambda x: conv(before(x), kernel, [ends], upsampling=period) + bias,
        lambda x: x[:, taps - 1 : -dilation],
        lambda x: jnp.repeat(x, period, 1),
    )


@pytest.mark.halved
@pytest.mark.parametrize("seed", range(NETWORKS))
def test_a_random_network(rng, seed):
    layers = [random_layer(rng, False) for _ in range(rng.integers(2, 6))]

    def f(_, x):
        for layer in layers:
            x = layer(x)
        return x

    (assert_streams if seed % 3 else assert_pools)(rng, f)


@pytest.mark.halved
def test_bigvgan(rng):
    blocks = {"resblock_kernel_sizes": [3, 7], "resblock_dilation_sizes": [[1], [3]]}
    config = SMALL | blocks | {"num_mels": 20, "upsample_rates": [2], "upsample_kernel_sizes": [4]}
    generator = bigvgan.init(jax.random.key(0), config)
    found, mel = stream_of(lambda g, mel: g(mel), generator, (20,)), normal(rng, (2, 64, 20))
    lengths = np.int32([2, 30])
    actual = drain(found, generator, mel, 8, lengths=lengths)
    expected = jax.jit(lambda g: g(mel, lengths=lengths))(generator)
    assert_close(actual, expected[:, : actual.shape[1]], TOLERANCE)
    assert actual.shape[1] > 30 * found.rate
    assert found.delay <= generator.context * found.rate


RNG = stream("weights")
PARAMS = {"first": normal(RNG, (3, 8, 8), scale=0.2), "second": normal(RNG, (4, 8, 8), scale=0.2)}


def network(params, x):
    x = jaxkern.conv1d(x, params["first"], activation="elu")
    x += conv(x, params["first"], [(4, 0)], dilation=2)
    x += jaxkern.sliding_window_attention(*[x[:, :, None]] * 3, window=4)[:, :, 0]
    return jaxkern.conv_transpose1d(jnp.cumsum(x, 1), params["second"], stride=2, padding=(0, 2))


@pytest.fixture(scope="module")
def streamed():
    return stream_of(network, PARAMS, (8,))


def whole(streamed, params, x):
    """What the first chunks give: the delay, and as much as follows it."""
    return jnp.pad(network(params, x), ((0, 0), (streamed.delay, 0), (0, 0)))[:, : 2 * x.shape[1]]


def scanned(step, params, state, x):
    chunks = x.reshape(len(x), 4, -1, 8).swapaxes(0, 1)
    state, y = lax.scan(partial(step, params), state, chunks)
    return y.swapaxes(0, 1).reshape(len(x), -1, 8)


@pytest.mark.default_flags
@pytest.mark.parametrize("kernels", [naive.nullcontext, naive.kernels_on_this_platform])
def test_under_scan_vmap_and_grad(rng, streamed, kernels):
    def both(f):
        def loss(params, x):
            return jnp.sin(y := f(params, x)).sum(), y

        return jax.jit(
            jax.vmap(lambda x: (f(PARAMS, x), jax.grad(loss, (0, 1), has_aux=True)(PARAMS, x)))
        )

    x = normal(rng, (2, 3, 12, 8))
    with kernels():
        actual = both(lambda params, x: scanned(streamed.step, params, streamed.init(3), x))(x)
    assert_close(actual, both(partial(whole, streamed))(x), 10 * TOLERANCE)


@pytest.mark.parametrize("kernels", [naive.nullcontext, naive.kernels_on_this_platform])
def test_an_export_takes_any_rows(rng, streamed, kernels):
    (rows,) = export.symbolic_shape("rows")
    types = jax.tree.map(
        lambda array: jax.ShapeDtypeStruct((rows, *array.shape[1:]), array.dtype),
        (streamed.init(1), np.zeros((1, 3, 8), "float32")),
    )
    x = normal(rng, (5, 12, 8))
    with kernels():
        exporter = export.export(jax.jit(streamed.step), disabled_checks=jaxkern.export_checks())
        step = export.deserialize(exporter(PARAMS, *types).serialize()).call
        actual = drain(streamed, PARAMS, x, 3, step)
    assert_close(
        actual, jax.jit(partial(whole, streamed))(PARAMS, x)[:, streamed.delay :], TOLERANCE
    )


@pytest.mark.default_flags
@pytest.mark.parametrize("kind", ["auto", "explicit", "manual"])
def test_rows_on_a_mesh(rng, streamed, kind):
    axis_type = AxisType.Auto if kind == "auto" else AxisType.Explicit
    mesh = jax.make_mesh((4,), ("rows",), (axis_type,), devices=jax.devices("cpu"))
    x, rows, step = normal(rng, (8, 12, 8)), jax.P("rows"), streamed.step
    expected = jax.jit(partial(whole, streamed))(PARAMS, x)
    with jax.set_mesh(mesh), naive.kernels():
        if kind == "manual":
            step = jax.shard_map(step, in_specs=(jax.P(), rows, rows), out_specs=rows)
        arguments = PARAMS, *jax.device_put((streamed.init(8), x), rows)
        compiled = jax.jit(partial(scanned, step)).lower(*arguments).compile()
        actual = compiled(*arguments)
    assert_close(actual, expected, TOLERANCE)
    assert actual.sharding.spec[0] == "rows"
    assert not any(
        name in compiled.as_text() for name in ("all-gather", "all-reduce", "all-to-all")
    )
    assert count_calls(compiled)["conv1d"] == 3
    assert count_calls(compiled)["join_history"] == (0 if kind == "auto" else 3)


@pytest.mark.default_flags
@pytest.mark.parametrize("kernels", [naive.nullcontext, naive.kernels_on_this_platform])
def test_rows_of_a_pool_advance_by_any_counts(rng, kernels):
    def f(params, x):
        x = network(params, x * jnp.cos(jnp.arange(x.shape[1]))[:, None])
        cell = lambda h, x: (jnp.tanh(h / 2 + x),) * 2  # noqa: E731
        return lax.scan(cell, jnp.ones((len(x), 8)), x.swapaxes(0, 1))[1].swapaxes(0, 1)[:, ::3]

    with kernels():
        assert_pools(rng, f, PARAMS, (8,), frames=3)


def test_a_pool_under_vmap_and_grad(rng, streamed):
    def twice(rows, x):
        state, _ = streamed.step(PARAMS, streamed.init(2 if rows is None else 4), x, rows=rows)
        return jnp.sin(streamed.step(PARAMS, state, x, rows=rows)[1]).sum()

    x = normal(rng, (3, 2, 3, 8))
    actual, expected = (
        jax.jit(jax.vmap(jax.value_and_grad(partial(twice, rows))))(x)
        for rows in (np.int32([3, 1]), None)
    )
    assert_close(actual, expected, TOLERANCE)


def test_an_accelerated_network_with_a_residual_unit(rng):
    def unit(kernel, x):
        y = jaxkern.conv1d(x, kernel, input_activation="elu")
        return jaxkern.conv1d(y, kernel[:1], input_activation="elu", residual=x)

    assert_streams(rng, jaxkern.accelerate(unit), PARAMS["first"], (8,), sizes=[2])


@pytest.mark.default_flags
def test_a_donated_state_is_updated_in_place():
    def f(kernel, x):
        for _ in range(3):
            x = jaxkern.conv1d(x, kernel, dilation=500, padding="CAUSAL")
        return x

    found = stream_of(f, PARAMS["first"], (8,))
    state, x = found.init(4), jnp.ones((4, 1, 8))
    addresses = state["history_float32"].unsafe_buffer_pointer(), state["history_float32"].nbytes
    compiled = jax.jit(found.step, donate_argnums=1).lower(PARAMS["first"], state, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < addresses[1]
    assert (
        compiled(PARAMS["first"], state, x)[0]["history_float32"].unsafe_buffer_pointer()
        == addresses[0]
    )


def test_the_clock_stays_small_however_long_a_stream_runs(streamed):
    @jax.jit
    def run(lengths):
        def step(state, _):
            state, _ = streamed.step(PARAMS, state, jnp.zeros((2, 5, 8)), lengths=lengths)
            return state, state["clock"].max()

        return lax.scan(step, streamed.init(2), length=500)[1].max()

    assert run(np.int32([5, 2])) < 50


@pytest.mark.parametrize("epoch", [0, 3, 2047, 5000])
def test_rotary_positions_keep_their_precision_for_days(epoch):
    """At 25 steps a second, 5000 epochs are over six years. A chunk here crosses into the next."""
    speeds = np.float32([2**-4, 0.003, 1e-4])

    def f(_, x):
        positions = jnp.arange(x.shape[1])[:, None]
        angles = positions * speeds
        return x + jnp.concatenate([jnp.cos(angles), jnp.sin(angles), positions > 7], -1)

    found = stream_of(f, shape=(7,))
    state = found.init(1)
    state["clock"] = state["clock"].at[0, -2:].set(np.int32([epoch, EPOCH - 3]))
    y = drain(found, None, np.zeros((1, 8, 7), "float32"), 2, state=state)[0]
    turns = (y[:, 0:3] + 1j * y[:, 3:6]).astype(complex)
    np.testing.assert_allclose(np.angle(turns[1:] / turns[:-1]), [speeds] * 7, atol=0.01)
    assert y[:, 6].all()


def test_a_custom_derivative_is_never_replaced_by_another():
    @jax.custom_jvp
    def rounded(x):
        return jnp.round(x)

    rounded.defjvps(lambda dx, *_: dx)
    found, x = stream_of(lambda _, x: rounded(x)), jnp.full((1, 2, 4), 1.25)
    assert (found.step(None, found.init(1), x)[1] == 1).all()
    with pytest.raises(
        NotImplementedError, match=r"test_streaming.py:\d+: a stream cannot be diff"
    ):
        jax.grad(lambda x: found.step(None, found.init(1), x)[1].sum())(x)


def test_strict_promotion_and_x64(rng, x64):
    params = jax.tree.map(np.float64, PARAMS)

    def f(params, x):
        return network(params, x * jnp.cos(jnp.arange(x.shape[1], dtype=x.dtype))[None, :, None])

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert_streams(rng, f, params, (8,), "float64", sizes=[3], tolerance=1e-12)


@pytest.mark.parametrize("library", ["linen", "nnx", "equinox"])
def test_a_model_of_another_library(rng, library):
    key = jax.random.key(0)
    if library == "linen":
        nn = pytest.importorskip("flax.linen")
        up = nn.ConvTranspose(C, (4,), (2,))
        model = nn.Sequential([nn.Conv(C, (3,)), nn.LayerNorm(), nn.RNN(nn.LSTMCell(C)), up])
        f, params = model.apply, jax.jit(model.init)(key, np.ones((1, 4, C)))
    elif library == "nnx":
        nnx = pytest.importorskip("flax.nnx")
        layer = partial(nnx.Conv, C, C, rngs=nnx.Rngs(0))
        params = nnx.Sequential(
            layer(3, padding="REFLECT"), nnx.gelu, layer(4, 2, padding="CAUSAL")
        )
        f = nnx.Sequential.__call__
    else:
        nn = pytest.importorskip("equinox").nn
        layers = [nn.Conv1d(C, C, 5, padding=2, key=key), nn.Lambda(jax.nn.relu)]
        params = nn.Sequential([*layers, nn.ConvTranspose1d(C, C, 4, 2, key=key)])
        f = lambda model, x: jax.vmap(model)(x.mT).mT  # noqa: E731
    x = normal(rng, (2, 12, C))
    actual = drain(stream_of(f, params), params, x, 2)
    assert actual.shape[1] > 4
    assert_close(actual, jax.jit(partial(f, params))(x)[:, : actual.shape[1]], TOLERANCE)


X = np.zeros((2, 3, 8), "float32")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": X[..., :7]}, ValueError, r"x must have shape \[rows, n, 8\]"),
        ({"x": X.astype("int32")}, TypeError, "the frame's dtype, float32"),
        ({"x": X[:, :0]}, ValueError, "positive multiple of the period"),
        ({"x": X[:1]}, ValueError, r"like this stream's init\(1\)"),
        ({"state": {}}, ValueError, "state must be like"),
        ({"reset": [1, 0]}, ValueError, r"reset must be bool\[2\]"),
        ({"lengths": [3]}, ValueError, r"lengths must have shape \(2,\)"),
        ({"rows": [0, 1, 2]}, ValueError, r"rows must have shape \(2,\)"),
        ({"counts": [1.0, 2.0]}, TypeError, "counts must have an integer dtype"),
        ({"lengths": [1.0, 2.0]}, TypeError, "integer dtype"),
        ({"params": PARAMS | {"second": np.ones((40, 8, 8))}}, ValueError, "need another state"),
    ],
)
def test_a_bad_step(streamed, arguments, error, message):
    with pytest.raises(error, match=message):
        streamed.step(**{"params": PARAMS, "state": streamed.init(2), "x": X} | arguments)


def test_a_chunk_must_be_whole_periods_and_not_too_long():
    found = stream_of(lambda _, x: x[:, ::3])
    with pytest.raises(ValueError, match="multiple of the period, 3; got 4"):
        found.step(None, found.init(1), np.ones((1, 4, 4)))
    with pytest.raises(ValueError, match="The most is 536870912"):
        x = jax.ShapeDtypeStruct((1, 3 * 2**28, 4), "float32")
        jax.eval_shape(found.step, None, found.init(1), x)


@pytest.mark.parametrize(
    ("f", "frame", "error", "message"),
    [
        (None, X, TypeError, "takes a function"),
        (lambda _, x: x, (4,), TypeError, "frame must be"),
        (lambda _, x: (x, x), X, TypeError, "must return one array"),
        (lambda _, x: x.swapaxes(1, 2), X, ValueError, r"must turn \[B, T, ...\] into"),
        (lambda _, x: x[0, 0] * np.arange(x.shape[1]), X, Exception, "length is a symbol"),
    ],
)
def test_a_bad_network(f, frame, error, message):
    with pytest.raises(error, match=message):
        jaxkern.streaming(f, None, frame)
