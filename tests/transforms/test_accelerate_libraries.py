"""Models of Flax NNX, Flax Linen, Equinox and Haiku layers, with weight norm."""

import jax
import jax.numpy as jnp
import pytest
from jax import nn

from accelerated import TOLERANCE, assert_same_meaning, fused
from jaxkern import accelerate
from support import assert_close, lower_for, needs_cuda_build, normal

pytestmark = [
    pytest.mark.usefixtures("every_kernel"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),  # the libraries' own, from JAX
]
KEY = jax.random.key(0)


def network(up, first, second, x):
    x = up(nn.elu(x))
    return x + second(nn.elu(first(nn.elu(x))))


def in_nnx(x):
    nnx = pytest.importorskip("flax.nnx")
    rngs = nnx.Rngs(0)
    layers = [
        nnx.ConvTranspose(8, 16, 4, 2, rngs=rngs),
        nnx.WeightNorm(
            nnx.Conv(16, 16, 3, kernel_dilation=3, padding="CAUSAL", rngs=rngs), rngs=rngs
        ),
        nnx.Conv(16, 16, 3, rngs=rngs),
    ]
    graph, state = nnx.split(layers)
    return lambda state, x: network(*nnx.merge(graph, state, copy=True), x), state


def in_linen(x):
    linen = pytest.importorskip("flax.linen")

    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            up = linen.ConvTranspose(16, [4], [2], transpose_kernel=True)
            layers = up, linen.Conv(16, 3, kernel_dilation=3), linen.Conv(16, 3)
            return network(*map(linen.WeightNorm, layers), x)

    return Model().apply, Model().init(KEY, x)


def in_equinox(x):
    eqx = pytest.importorskip("equinox")
    layers = [
        eqx.nn.ConvTranspose1d(8, 16, 4, 2, padding=1, key=KEY),
        eqx.nn.WeightNorm(eqx.nn.Conv1d(16, 16, 3, dilation=3, padding=3, key=KEY)),
        eqx.nn.Conv1d(16, 16, 3, padding=1, key=KEY),
    ]
    params, rest = eqx.partition(layers, eqx.is_array)
    return lambda p, x: jax.vmap(lambda x: network(*eqx.combine(p, rest), x.T).T)(x), params


def in_haiku(x):
    hk = pytest.importorskip("haiku")

    def weight_norm(get, value, context):
        is_kernel = context.full_name.endswith("/w")
        return get(value / jnp.linalg.norm(value, axis=(0, 1)) if is_kernel else value)

    def model(x):
        with hk.custom_getter(weight_norm):
            return network(
                hk.Conv1DTranspose(16, 4, 2), hk.Conv1D(16, 3, rate=3), hk.Conv1D(16, 3), x
            )

    init, apply = hk.without_apply_rng(hk.transform(model))
    return apply, init(KEY, x)


libraries = pytest.mark.parametrize("build", [in_nnx, in_linen, in_equinox, in_haiku])


@libraries
def test_values_and_gradients(rng, build):
    f, params = build(x := normal(rng, (2, 20, 8)))
    params = jax.tree.map(lambda p: p + normal(rng, p.shape, scale=0.1), params)
    assert fused(f, params, x) == ["elu before, bias"] * 2 + ["elu before, bias, residual"]
    assert_same_meaning(f, params, x)


@needs_cuda_build
@libraries
def test_no_convolution_is_left_to_xla(rng, build):
    f, params = build(x := normal(rng, (2, 300, 8)))
    gradient = lambda f: jax.grad(lambda *xs: f(*xs).sum(), (0, 1))  # noqa: E731
    for fast in accelerate(f), gradient(accelerate(f)), accelerate(gradient(f)):
        assert "stablehlo.convolution" not in lower_for("cuda", fast, params, x).as_text()


@pytest.mark.parametrize("call", ["argument", "module", "method", "nnx.jit", "training"])
def test_nnx_modules_keep_their_state(rng, call):
    nnx, optax = pytest.importorskip("flax.nnx"), pytest.importorskip("optax")

    def train(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: (model(x) ** 3).mean())(model))

    def run(transform):
        rngs = nnx.Rngs(0)
        layers = nnx.Conv(8, 8, 3, use_bias=False, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
        model = nnx.Sequential(*layers, nnx.Dropout(0.5, rngs=rngs))
        optimizer = nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)
        step = {
            "argument": lambda: transform(lambda model, x: model(x))(model, x),
            "module": lambda: transform(model)(x),
            "method": lambda: transform(model.__call__)(x),
            "nnx.jit": lambda: nnx.jit(transform(lambda model, x: model(x)))(model, x),
            "training": lambda: nnx.jit(transform(train))(model, optimizer, x),
        }[call]
        results = step(), step(), nnx.state((model, optimizer), nnx.Not(nnx.RngKey))
        return jax.tree.map(lambda array: array.astype(float), results)

    x = 1 + normal(rng, (2, 20, 8))
    assert_close(run(accelerate), run(lambda f: f), TOLERANCE)
