"""What `accelerate` fuses, in each spelling, and the near misses that it must not."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn
from jax.sharding import AxisType

import jaxkern
from accelerated import NWC, TOLERANCE, assert_same_meaning, coarse, conv, fused, snake
from jaxkern import accelerate, explain, kaiser_sinc_filter
from subject import batch_mesh
from support import FUSES, assert_close, count_calls, normal, passes_over_signals

pytestmark = [pytest.mark.usefixtures("every_kernel"), pytest.mark.halved]


def cases(table):
    return pytest.mark.parametrize(("f", "expected"), table.values(), ids=list(table))


@pytest.fixture
def arrays(rng):
    """A signal with exact zeros, at which slopes differ; a kernel; and a value for each channel."""
    x = normal(rng, (2, 12, 8))
    x[0, :6] = 0
    return tuple(
        map(coarse, [x, normal(rng, (3, 8, 8), scale=0.3), rng.uniform(0.5, 2, 8).astype("f")])
    )


@jax.custom_vjp
def clipped_gradient_tanh(x):
    return jnp.tanh(x)


clipped_gradient_tanh.defvjp(lambda x: (jnp.tanh(x), None), lambda _, g: (g.clip(-0.5, 0.5),))
straight_through_relu = jax.custom_jvp(nn.relu)
straight_through_relu.defjvps(lambda dx, *_: dx)


def gelu(x, cube=0.044715):
    return 0.5 * x * (1 + jnp.tanh(jnp.sqrt(2 / jnp.pi) * (x + cube * x * x * x)))


ACTIVATIONS = {
    "relu": (nn.relu, "relu"),
    "maximum": (lambda x: jnp.maximum(x, 0), "relu"),
    "where, keeping NaN": (lambda x: jnp.where(x < 0, 0, x), "relu"),
    "where, hiding NaN": (lambda x: jnp.where(x > 0, x, 0), ""),
    "squared relu": (lambda x: nn.relu(x) ** 2, "squared_relu"),
    "relu6": (nn.relu6, ""),
    "leaky": (partial(nn.leaky_relu, negative_slope=0.1), "leaky_relu"),
    "leaky by maximum": (lambda x: jnp.maximum(0.2 * x, x), "leaky_relu"),
    "leaky by where": (lambda x: jnp.where(x > 0, x, x / 5), "leaky_relu"),
    "leaky of an array": (lambda x: nn.leaky_relu(x, np.linspace(0, 1, 8, dtype="f")), ""),
    "another threshold": (lambda x: jnp.where(x >= 0.1, x, x / 5), ""),
    "elu": (nn.elu, "elu"),
    "another elu": (partial(nn.elu, alpha=0.99), ""),
    "silu": (nn.silu, "silu"),
    "silu by division": (lambda x: x / (1 + jnp.exp(-x)), "silu"),
    "gelu": (nn.gelu, "gelu_tanh"),
    "gelu written out": (gelu, "gelu_tanh"),
    "another gelu": (partial(gelu, cube=0.0447), ""),
    "exact gelu": (partial(nn.gelu, approximate=False), "gelu_erf"),
    "gelu by erf": (lambda x: x * (1 + lax.erf(x / np.float32(2**0.5))) / 2, "gelu_erf"),
    "quick gelu": (lambda x: x * nn.sigmoid(1.702 * x), "quick_gelu"),
    "through bfloat16": (lambda x: nn.relu(x.astype("bfloat16")).astype(x.dtype), ""),
    "a custom vjp": (clipped_gradient_tanh, "tanh"),
    "a custom jvp": (straight_through_relu, "relu"),
    "straight through": (lambda x: x + lax.stop_gradient(nn.relu(x) - x), ""),
}


@cases(ACTIVATIONS)
def test_activations_before_and_after(arrays, f, expected):
    x, kernel, _ = arrays

    def layers(x, kernel):
        return conv(f(x), kernel), f(conv(x, kernel))

    assert fused(layers, x, kernel) == [expected and f"{expected} before", expected]
    assert_same_meaning(layers, x, kernel)


@pytest.mark.parametrize("name", ["leaky", "gelu", "exact gelu", "quick gelu", "elu"])
def test_constants_that_16_bits_have_rounded(arrays, name):
    x, kernel = (array.astype(jnp.bfloat16) for array in arrays[:2])
    f, expected = ACTIVATIONS[name]
    assert fused(lambda x: f(conv(x, kernel)), x) == [expected]
    assert_same_meaning(lambda x: f(conv(x, kernel)), x, tolerance=0.03)


SNAKES = {
    "divided": (snake, True),
    "reciprocal": (lambda x, a: x + jnp.reciprocal(a + 1e-9) * jnp.square(jnp.sin(x * a)), True),
    "logarithms": (lambda x, a: 1 / (jnp.exp(-a) + 1e-9) * jnp.sin(x * jnp.exp(a)) ** 2 + x, True),
    "another epsilon": (partial(snake, epsilon=0.25), True),
    "a factor of zero": (lambda x, a: x + (a - a[0]) * jnp.sin(a * x) ** 2, True),
    "scalars": (lambda x, a: x + jnp.sin(2 * x) ** 2.0 / a[0], True),
    "a cosine": (lambda x, a: x + jnp.cos(a * x) ** 2 / a, False),
    "no square": (lambda x, a: x + jnp.sin(a * x) / a, False),
    "another signal": (lambda x, a: x + jnp.sin(a * x[::-1]) ** 2 / a, False),
    "alpha along time": (lambda x, a: snake(x, jnp.resize(a, (12, 1))), False),
}


@cases(SNAKES)
def test_snakes(arrays, f, expected):
    def layer(x, kernel, alpha):
        return conv(f(x, alpha), kernel)

    assert fused(layer, *arrays) == ["Snake before" * expected]
    assert_same_meaning(layer, *arrays)


def test_float32_parameters_on_a_16_bit_signal(arrays):
    def layer(x, kernel, alpha):
        return conv(snake(x, alpha).astype(x.dtype), kernel.astype(x.dtype))

    arrays = arrays[0].astype(jnp.bfloat16), *arrays[1:]
    assert fused(layer, *arrays) == ["Snake before"]
    assert_same_meaning(layer, *arrays, tolerance=0.03)


def pad(x, *ends, **options):
    return jnp.pad(x, [(0, 0), ends, (0, 0)], **options)


def channels_first(x, w, b):
    x = x.mT
    return (x + nn.elu(lax.conv(nn.relu(x), w.T, [1], "SAME") + b[:, None])).mT


def over_periods(x, w, b):
    x = x.reshape(2, 6, 2, 8)
    numbers = ("NHWC", "HWIO", "NHWC")
    y = lax.conv_general_dilated(x, w[:, None], (2, 1), [(1, 1), (0, 0)], None, None, numbers)
    return nn.relu(y + b)


def kept(x, w, b):
    return (z := conv(x, w) + b), nn.relu(z)


def stuffed(x):
    return jnp.zeros((2, 37, 8)).at[:, 1::3].set(x)


ALL = "relu before, bias, elu, residual"
LAYERS = {
    "channels first": (channels_first, [ALL]),
    "two axes": (over_periods, ["bias, relu"]),
    "padded": (lambda x, w, b: conv(pad(nn.relu(x), 4, 1), w, "VALID", 2), ["relu before"]),
    "padded with ones": (lambda x, w, b: conv(pad(nn.relu(x), 2, 0, constant_values=1), w), [""]),
    "reflected": (lambda x, w, b: conv(pad(nn.relu(x), 2, 0, mode="reflect"), w), [""]),
    "cropped": (lambda x, w, b: conv(lax.pad(x, 0.0, [(0, 0, 0), (-2, 1, 0), (0, 0, 0)]), w), [""]),
    "stuffed": (lambda x, w, b: conv(stuffed(nn.relu(x)), w, dilation=2), ["relu before"]),
    "trimmed": (lambda x, w, b: nn.relu(conv(x, w, stride=2)[:, 1:-2]), ["relu"]),
    "trimmed to a step": (lambda x, w, b: conv(x, w)[:, 5:6] + b, ["bias"]),
    "thinned": (lambda x, w, b: conv(x, w)[:, ::2] + b, [""]),
    "transposed": (
        lambda x, w, b: lax.conv_transpose(snake(x, b), w, [2], "VALID")[:, 1:] + b,
        ["Snake before, bias"],
    ),
    "upsampled with a residual": (
        lambda x, w, b: conv(x[:, :6], w[::-1], [(1, 2)], upsampling=2) + x,
        ["residual"],
    ),
    "grouped": (lambda x, w, b: conv(x, w[:, :4], groups=2) + b + x, ["bias, residual"]),
    "depthwise": (lambda x, w, b: x + nn.elu(conv(nn.relu(x), w[:, :1], groups=8) + b), [ALL]),
    "a mean": (
        lambda x, w, b: sum(x + conv(x, w, dilation=n) for n in (1, 2)) / 2,
        ["residual", "residual, residual, scale"],
    ),
    "a factor first": (lambda x, w, b: 2 * conv(x, w) + b, ["scale"]),
    "a divisor": (lambda x, w, b: 2 / (9 + conv(x, w)), ["bias"]),
    "a bias last": (lambda x, w, b: jnp.tanh(conv(x, w)) + b, ["tanh"]),
    "a bias for each clip": (lambda x, w, b: conv(x, w) + x[:, :1], [""]),
    "a bias for each step": (lambda x, w, b: conv(x[:, :8], w) + b[:, None], [""]),
    "a wider sum": (lambda x, w, b: conv(x[:1], w) + x, [""]),
    "added to itself": (lambda x, w, b: (lambda y: y + y)(conv(x, w)), [""]),
    "one channel": (lambda x, w, b: conv(x[..., :1], w[:, :1, :1]) + b[0], ["bias"]),
    "one long filter": (lambda x, w, b: jnp.convolve(x.ravel(), w[0, :3].repeat(3)) + b[0], [""]),
    "a value with another user": (kept, ["bias"]),
    "ours": (
        lambda x, w, b: x + nn.elu(jaxkern.conv1d(nn.relu(x), w) + b),
        [ALL],
    ),
    "ours after our Snake": (
        lambda x, w, b: jaxkern.conv1d(jaxkern.anti_alias_snake(x, b), w, bias=b) + x,
        ["anti-aliased Snake before, bias, residual"],
    ),
    "lax's after our Snake": (lambda x, w, b: conv(jaxkern.snake(x, b), w), ["Snake before"]),
    "ours with lengths": (
        lambda x, w, b: jaxkern.conv1d(nn.sigmoid(x), w, lengths=np.int32([3, 9])) + b,
        [""],
    ),
}


@cases(LAYERS)
def test_layers(arrays, f, expected):
    assert sorted(fused(f, *arrays)) == expected
    assert_same_meaning(f, *arrays)


def anti_aliased(x, alpha, ratio=2, up=None, edges=5, mode="edge", trim=0):
    """As alias-free-torch has it."""
    taps, channels = kaiser_sinc_filter(ratio), x.shape[-1]
    up, down = (jnp.tile(np.float32(f)[:, None, None], channels) for f in (up or taps, taps))
    start, steps = edges * ratio + (len(taps) - ratio) // 2 + trim, x.shape[1] * ratio
    full = [(len(taps) - 1,) * 2]
    x = ratio * conv(pad(x, edges, edges, mode=mode), up[::-1], full, 1, ratio, groups=channels)
    x = snake(x[:, start : start + steps], alpha)
    x = pad(x, (len(taps) - 1) // 2, len(taps) // 2, mode="edge")
    return conv(x, down, "VALID", ratio, groups=channels)


@pytest.mark.parametrize(
    ("options", "layers"),
    [
        ({}, 1),
        ({"edges": 3}, 1),
        ({"ratio": 3}, 2),
        ({"up": list(np.linspace(0, 0.2, 12))}, 2),
        ({"edges": 2}, 3),
        ({"trim": 1}, 3),
        ({"mode": "reflect"}, 3),
    ],
    ids=str,
)
def test_the_anti_aliased_snake(arrays, options, layers):
    def layer(x, kernel, alpha):
        return conv(anti_aliased(x, alpha, **options), kernel)

    assert len(explain(layer, *arrays)) == layers
    assert_same_meaning(layer, *arrays)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_constants_are_read_inside_shard_map_and_checkpoint(arrays, kind):
    def layer(x, kernel, alpha):
        steps = jnp.zeros_like(x, shape=(1, 24, 8)).at[:, ::2].set(nn.relu(x))
        return conv(anti_aliased(conv(steps, kernel), alpha), kernel)

    specs, arrays = (jax.P("batch"), jax.P(), jax.P()), (np.tile(arrays[0], (2, 1, 1)), *arrays[1:])
    f = jax.shard_map(jax.checkpoint(layer), in_specs=specs, out_specs=specs[0])
    with jax.set_mesh(batch_mesh(kind)):
        arrays = jax.device_put(arrays, specs)
        assert fused(f, *arrays) == ["relu before", "anti-aliased Snake before"]
        assert_close(jax.jit(accelerate(f))(*arrays), jax.jit(f)(*arrays), TOLERANCE)


def packed(x, w, b):
    value, gate = jnp.split(x @ w + b, 2, -1)
    return value * nn.gelu(gate)


def sliced(x, w, b):
    return nn.silu((z := x @ w)[..., :8]) * z[..., 8:]


PRODUCTS = {
    "a layer": (lambda x, w, b: nn.relu(x @ w + b) + x, ["bias, relu, residual"]),
    "weights first": (lambda x, w, b: jax.vmap(lambda x: nn.silu(w @ x + b))(x[0]), ["bias, silu"]),
    "a gate": (lambda x, w, b: (x @ w.T + b) * nn.silu(x @ w), ["silu, gate"]),
    "a gate of another input": (lambda x, w, b: nn.silu(x @ w) * (x[::-1] @ w), ["", "silu"]),
    "packed": (packed, ["bias, gelu_tanh, gate"]),
    "sliced": (sliced, ["silu, gate"]),
    "ours": (lambda x, w, b: x + nn.relu(jaxkern.matmul(x, w, bias=b)), ["bias, relu, residual"]),
    "what cuBLAS fuses": (lambda x, w, b: x @ w + b, [""]),
}


@cases(PRODUCTS)
def test_products(rng, f, expected):
    arrays = [
        coarse(normal(rng, shape, "float16", 0.5)) for shape in [(2, 70, 16), (16, 16), (16,)]
    ]
    assert sorted(fused(f, *arrays)) == expected
    assert_same_meaning(f, *arrays, tolerance=0.01)


def test_a_precision_stays(arrays):
    def layer(x, kernel, _):
        return nn.relu(
            lax.conv_general_dilated(x, kernel, [1], "SAME", None, None, NWC, precision="highest")
        )

    assert_same_meaning(layer, *arrays, tolerance=1e-5)
    assert 'precision="highest"' in explain(layer, *arrays)[0].why


@pytest.mark.skipif(not FUSES, reason="needs the Hopper kernels")
def test_no_pass_is_left_between_the_kernels(rng):
    def unit(x, kernel, alpha):
        for dilation in 1, 3:
            y = conv(snake(x, alpha), kernel, dilation=dilation) + alpha
            x = x + conv(nn.leaky_relu(y), kernel[:1]) + alpha
        return x

    arrays = normal(rng, (1, 4096, 64)), normal(rng, (3, 64, 64), scale=0.1), np.ones(64, "f")
    compiled = jax.jit(accelerate(unit)).lower(*arrays).compile()
    assert count_calls(compiled) == {"conv1d": 2, "snake_conv1d": 2}
    assert passes_over_signals(compiled, arrays[0].size) == []
    assert_close(compiled(*arrays), unit(*arrays), 0.01)


def random_network(rng):
    """Layers and look-alikes. Each step may read any earlier signal, so values are shared."""

    def pick(choices):
        return choices[rng.integers(len(choices))]

    # Rounding may flip a slope that jumps, so only the smooth ones follow a convolution here.
    smooth = [f for name, (f, _) in ACTIVATIONS.items() if "gelu" in name or "silu" in name]
    shapes = [(8,), (8, 1), (2, 1, 8), (1, 1, 1), (1, 8, 8)]

    def random_step():
        activation, spelling = pick([*smooth, nn.elu, jnp.tanh]), pick(list(SNAKES)[:6])
        shape, dilation, groups = pick(shapes), pick([1, 2]), pick([1, 1, 2, 8])
        layers = [
            lambda x, y, w, b: conv(x, w[:, : 8 // groups], dilation=dilation, groups=groups),
            lambda x, y, w, b: lax.conv(x, w.T, [1], "SAME"),
            lambda x, y, w, b: conv(pad(x, 5, 4), w, "VALID", 2),
            lambda x, y, w, b: lax.conv_transpose(x, w, [2], "VALID")[:, dilation : dilation + 8],
            lambda x, y, w, b: jaxkern.conv1d(x, w, padding="CAUSAL"),
        ]
        others = [
            lambda x, y, w, b: activation(x),
            lambda x, y, w, b: SNAKES[spelling][0](x, b / 2) / 2,
            lambda x, y, w, b: x + jnp.resize(b, shape),
            lambda x, y, w, b: x + y,
            lambda x, y, w, b: x * nn.sigmoid(y),
            lambda x, y, w, b: x / 3,
            lambda x, y, w, b: x.mT,
            lambda x, y, w, b: x[:, None].transpose(1, 0, 3, 2)[0],
        ]
        return pick(layers if rng.random() < 0.35 else others)

    steps = [(random_step(), pick([-1] * 5 + [n // 2]), rng.integers(n + 1)) for n in range(14)]
    shown = rng.integers(len(steps))

    def network(x, kernel, vector):
        signals = [x]
        for step, first, second in steps:
            signals.append(step(signals[first], signals[second], kernel, vector))
        return signals[-1], signals[shown]

    return network


@pytest.mark.parametrize("seed", range(24))
def test_random_networks(rng, arrays, seed):
    """Time and the channels have one size, so a mix-up of the two would give no error."""
    assert_same_meaning(random_network(rng), arrays[0][:, 4:], *arrays[1:])
