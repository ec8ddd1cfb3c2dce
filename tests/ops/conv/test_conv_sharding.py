"""Convolutions on a mesh, beyond the sharded batch that every op is tested with."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import naive
from convolutions import layer
from jaxkern import Snake, conv1d, conv_general_dilated, conv_transpose1d
from support import assert_close, count_calls, kernels_in, normal

LAYERS = [
    layer(4, 12, 8, 8, 3, dilation=2, activation="silu", residual=True),
    layer(4, 12, 8, 6, 3, stride=4, dilation=2),
    layer(4, 12, 8, 4, 6, transposed=True, stride=3, padding=1),
    layer(4, 12, 8, 8, 3, transposed=True, stride=2, groups=2),
]
SPECS = {
    "time": (jax.P(None, "x"), jax.P()),
    "channels": (jax.P(None, None, "x"), jax.P(None, "x")),
    "batch and weights": (jax.P("x"), jax.P(None, "x")),
}


def make_mesh(kind):
    return jax.make_mesh((4,), ("x",), (AxisType[kind],), devices=jax.devices("cpu"))


@pytest.fixture(autouse=True)
def on_cpus():
    with naive.kernels(), jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.mark.parametrize(
    ("kind", "implementation"),
    [("Explicit", None), ("Explicit", "ffi"), ("Explicit", "xla"), ("Auto", None)],
)
@pytest.mark.parametrize("specs", SPECS)
@pytest.mark.parametrize("layer", LAYERS, ids=str)
@pytest.mark.halved
def test_any_axis_may_be_sharded(rng, layer, specs, kind, implementation):
    """Left to split these along time, XLA gives wrong gradients."""

    def passes(implementation):
        f = layer.function(implementation)
        return jax.jit(jax.value_and_grad(lambda operands: (f(*operands) ** 2).sum()))

    operands, _ = layer.sample(rng)
    expected = passes("xla")(operands)
    with jax.set_mesh(make_mesh(kind)):
        operands[:2] = map(jax.device_put, operands, SPECS[specs])
        assert_close(passes(implementation)(operands), expected)
        program = jax.jit(layer.function(implementation)).lower(*operands)
    is_chosen = implementation is None and (kind, specs) != ("Explicit", "channels")
    assert bool(kernels_in(program)) == (is_chosen or implementation == "ffi")


def test_the_result_is_sharded_like_the_signal_where_it_splits_evenly():
    with jax.set_mesh(make_mesh("Explicit")):
        x, kernel = jnp.ones((2, 12, 3), out_sharding=jax.P(None, "x")), jnp.ones((3, 3, 3))
        assert conv1d(x, kernel).sharding.spec == jax.P(None, "x", None)
        assert conv1d(x, kernel, padding="VALID").sharding.is_fully_replicated


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_shards_add_their_gradients_in_float32(kind):
    """In bfloat16, the first shard's 257 would lose its 1."""
    g = jnp.array([[256, 1], [-256, 0], [0, 0], [0, 0]], jnp.bfloat16)[..., None]
    with jax.set_mesh(make_mesh(kind)):
        g = jax.device_put(g, jax.P("x"))
        pull = jax.vjp(lambda k: conv1d(jnp.ones_like(g), k), jnp.ones((1, 1, 1), g.dtype))[1]
        assert jax.jit(pull)(g)[0].item() == 1


def training_step(weights, x, lengths):
    """Of a small network with every kind of layer."""

    def loss(weights):
        first, up, wide, narrow, last, alpha, bias = weights
        y = conv1d(x, first, bias=bias, lengths=lengths)
        y = conv_transpose1d(y, up, stride=2, padding=1, input_activation="elu", bias=bias)
        y = conv1d(
            conv1d(y, wide, input_activation="elu"), narrow, input_activation="elu", residual=y
        )
        y = conv1d(y, last, input_activation=Snake(alpha, anti_alias=True), stride=2)
        return jnp.mean(y**2)

    return jax.value_and_grad(loss)(weights)


@pytest.mark.default_flags
@pytest.mark.parametrize(
    ("shape", "how"),
    [((4, 1), "set_mesh"), ((2, 2), "set_mesh"), ((4, 1), "in_shardings")],
    ids=str,
)
def test_data_parallel_training_on_an_auto_mesh(rng, shape, how):
    shapes = [(3, 3, 16), (4, 16, 16), (3, 16, 16), (1, 16, 16), (3, 16, 8), 16, 16]
    arrays = [normal(rng, s, scale=0.3) for s in shapes], normal(rng, (8, 48, 3)), np.arange(41, 49)
    alone = jax.jit(training_step).lower(*arrays).compile()

    mesh = jax.make_mesh(shape, ("data", "model"), (AxisType.Auto,) * 2, devices=jax.devices("cpu"))
    shardings = tuple(jax.NamedSharding(mesh, jax.P(*spec)) for spec in ([], ["data"], ["data"]))
    if how == "in_shardings":
        program = jax.jit(training_step, in_shardings=shardings).lower(*arrays).compile()
    else:
        with jax.set_mesh(mesh):
            program = jax.jit(training_step).lower(*jax.device_put(arrays, shardings)).compile()
    assert count_calls(program) == count_calls(alone)
    assert count_calls(alone)["conv1d_weight_gradient"] == 5
    assert not re.search("all-gather|all-to-all|collective-permute", program.as_text())
    assert (
        program.as_text().count("residual = true") == alone.as_text().count("residual = true") == 2
    )
    assert_close(program(*arrays), alone(*arrays))


def test_the_first_axis_that_splits_takes_the_shards(rng):
    x, kernel = normal(rng, (3, 4, 12, 8)), normal(rng, (3, 8, 8))
    with jax.set_mesh(make_mesh("Auto")):
        program = jax.jit(conv1d).lower(jax.device_put(x, jax.P(None, "x")), kernel).compile()
    assert kernels_in(program) and "all-" not in program.as_text()
    assert_close(program(x, kernel), conv1d(x, kernel))


@pytest.mark.parametrize(
    ("batch", "channels"), [(3, 8), (4, 8192)], ids=["odd batch", "huge weights"]
)
def test_where_an_auto_mesh_takes_the_formula_unless_asked(batch, channels):
    with jax.set_mesh(mesh := make_mesh("Auto")):
        struct = partial(
            jax.ShapeDtypeStruct, dtype="float32", sharding=jax.NamedSharding(mesh, jax.P())
        )
        arrays = struct((batch, 200, channels)), struct((3, channels, channels))
        assert not kernels_in(jax.jit(conv1d).lower(*arrays))
        assert kernels_in(jax.jit(partial(conv1d, implementation="ffi")).lower(*arrays))


@pytest.mark.default_flags
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize(("shape", "batch"), [((2, 2), 4), ((1, 4), 1), ((4, 1), 4)], ids=str)
def test_sharded_channels_keep_the_depthwise_kernels(rng, kind, shape, batch):
    """A layer of a tensor-parallel language model."""

    def step(x, kernel, bias, ids, implementation=None):
        options = {"padding": "CAUSAL", "groups": 128, "implementation": implementation}

        def f(x, kernel, bias):
            return conv1d(x, kernel, bias=bias, activation="silu", segment_ids=ids, **options)

        y, pull = jax.vjp(f, x, kernel, bias)
        return y, pull(y), jax.jvp(f, [x, kernel, bias], [x, kernel, bias])[1]

    arrays = [normal(rng, s) for s in [(batch, 4100, 128), (4, 1, 128), 128]]
    arrays.append(np.int32(rng.integers(9, size=(batch, 4100)) == 0))
    specs = [("data", None, "model"), (None, None, "model"), ("model",), ("data",)]
    mesh = jax.make_mesh(
        shape, ("data", "model"), (AxisType[kind],) * 2, devices=jax.devices("cpu")
    )
    expected = jax.jit(partial(step, implementation="xla"))(*arrays)
    with jax.set_mesh(mesh):
        arrays = jax.device_put(arrays, [jax.P(*spec) for spec in specs])
        program = jax.jit(step).lower(*arrays).compile()
    assert kernels_in(program) == {"depthwise_conv1d", "depthwise_conv1d_cotangent"}
    assert not re.search("all-gather|all-to-all|collective-permute", program.as_text())
    assert_close(program(*arrays), expected)


def grouped(implementation):
    return partial(conv1d, groups=2, implementation=implementation)


def ensemble(x, kernel):
    """`vmap` makes groups of its own."""
    return jax.vmap(partial(conv1d, x))(jnp.stack([kernel, 2 * kernel])).sum(0)


def depthwise_2d(x, kernel):
    x, kernel = x.reshape(4, 3, 4, 8), kernel.reshape(2, 2, 1, 8)
    return conv_general_dilated(x, kernel, (1, 2), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), 8)


# Each has the shape of its kernel, and the shardings of that and of x.
HAZARDS = {
    "groups": (grouped(None), (3, 4, 8), jax.P(), jax.P("x")),
    "groups, xla": (grouped("xla"), (3, 4, 8), jax.P(None, None, "y"), jax.P("x")),
    "many taps": (partial(conv1d, groups=8, stride=2), (70, 1, 8), jax.P(), jax.P("y")),
    "an ensemble": (ensemble, (3, 8, 8), jax.P(), jax.P("x")),
    "2-D": (depthwise_2d, (4, 1, 8), jax.P(), jax.P("x")),
    "taps": (partial(conv1d, dilation=2), (4, 8, 8), jax.P("x"), jax.P(None, None, "x")),
    "time": (partial(conv1d, stride=4, dilation=2), (4, 8, 8), jax.P(None, "x"), jax.P(None, "x")),
}


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "in_shardings"])
@pytest.mark.parametrize("name", HAZARDS)
def test_what_xla_s_partitioner_gets_wrong(rng, name, kind):
    """With `in_shardings`, the function is traced with no mesh."""
    f, shape, *specs = HAZARDS[name]
    if (name, kind) == ("2-D", "Explicit"):
        f = jax.sharding.auto_axes(f, out_sharding=jax.P("x"))

    def passes(kernel, x):
        y, pull = jax.vjp(f, x, kernel)
        return y, pull(y)

    operands, types = [normal(rng, shape), normal(rng, (4, 12, 8))], AxisType.__members__
    expected = jax.jit(passes)(*operands)
    axis_types = (types.get(kind, AxisType.Auto),) * 2
    mesh = jax.make_mesh((2, 2), ("x", "y"), axis_types, devices=jax.devices("cpu"))
    shardings = [jax.NamedSharding(mesh, spec) for spec in specs]
    if kind == "in_shardings":
        program = jax.jit(passes, in_shardings=shardings).lower(*operands).compile()
    else:
        with jax.set_mesh(mesh):
            operands = jax.device_put(operands, shardings)
            program = jax.jit(passes).lower(*operands).compile()
    assert_close(program(*operands), expected)
    if specs[0] == jax.P() and name != "groups":  # there XLA gathers x for the value already
        assert "all-gather" not in program.as_text()
