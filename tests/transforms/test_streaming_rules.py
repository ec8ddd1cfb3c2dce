"""Each of `streaming`'s rules against the network on whole clips, and what it refuses."""

import inspect
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxkern
from accelerated import conv, snake
from jaxkern import Snake, conv1d, conv_transpose1d
from streams import assert_streams, stream_of
from support import normal, stream

pytestmark = pytest.mark.halved

RNG = stream("weights")
W1, W3, W4, W7 = (normal(RNG, (taps, 4, 4), scale=(4 * taps) ** -0.5) for taps in (1, 3, 4, 7))
DEPTHWISE, WIDE = normal(RNG, (4, 1, 4)), normal(RNG, (2, 4, 520), scale=0.3)
BIAS, ALPHA, TABLE = normal(RNG, 4), 1 + RNG.random(4, "float32"), normal(RNG, (8, 4))
HAMMING = np.hamming(16).astype("float32")  # a Hann window's first zero would hide a dependence


def pad(x, before, after, mode="constant", **options):
    return jnp.pad(x, ((0, 0), (before, after), (0, 0)), mode, **options)


def channels_first(x):
    h = lax.conv(jax.nn.leaky_relu(x.mT), W3.T, [1], "SAME") + BIAS[:, None]
    return (h + lax.conv(snake(h, ALPHA[:, None]), W7.T, [1], "SAME")).mT


def in_two_dimensions(x):
    numbers = ("NHWC", "HWIO", "NHWC")
    kernel = W4.reshape(4, 2, 1, 8)
    y = lax.conv_general_dilated(
        x[..., None], kernel, [2, 1], [(1, 2), (1, 0)], None, None, numbers
    )
    return y.reshape(1, -1, 32)


def plain_anti_aliased_snake(x):
    taps = np.tile(jaxkern.kaiser_sinc_filter().astype("float32")[:, None, None], 4)
    fast = 2 * conv(pad(x, 5, 5, "edge"), taps, [(11, 11)], upsampling=2, groups=4)[:, 15:-15]
    return conv(pad(snake(fast, ALPHA), 5, 6, "edge"), taps, "VALID", stride=2, groups=4)


def lstm(x):
    def cell(carry, x):
        i, f, g, o = jnp.split(
            jnp.concatenate([x, carry[0]], -1) @ W4.reshape(8, 8).repeat(2, 1), 4, -1
        )
        c = jax.nn.sigmoid(f) * carry[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        return (h := jax.nn.sigmoid(o) * jnp.tanh(c), c), h

    first = jnp.zeros_like(x[:, 0]), jnp.broadcast_to(BIAS, (len(x), 4))
    return lax.scan(cell, first, x.swapaxes(0, 1))[1].swapaxes(0, 1)


def rotary(x):
    angles = jnp.arange(x.shape[1])[:, None] * np.float32([1, 0.1])
    angles = jnp.concatenate([angles, angles], -1)
    return x * jnp.cos(angles) + jnp.concatenate([-x[..., 2:], x[..., :2]], -1) * jnp.sin(angles)


def attention(x, window=5):
    q, k, v = rotary(x), rotary(x @ W1[0])[..., :2], conv(x, W3)[..., 2:]
    y = jaxkern.sliding_window_attention(
        q.reshape(1, -1, 2, 2), k[:, :, None], v[:, :, None], window=window
    )
    return y.reshape(x.shape)


def scanned_layers(x):
    def layer(x, kernel):
        return x + jax.checkpoint(conv)(jnp.tanh(x), kernel), x

    y, skips = lax.scan(layer, x, np.stack([W3, W7[:3]]))
    return y + skips.sum(0)


def u_net(x):
    return x + conv(conv(x, W4, [(1, 1)], stride=2), W4, [(2, 2)], upsampling=2)


def spectral_gate(x):
    z = jaxkern.stft(x[..., 0], 16, 4, window=HAMMING)
    return jaxkern.istft(z * jax.nn.sigmoid(abs(z)), 16, 4, window=HAMMING)


def after_anti_aliased_snake(x):
    return conv1d(x, W4, input_activation=Snake(ALPHA, anti_alias=True), stride=2)


def reflected_causally(x):
    return conv(pad(lstm(conv(pad(x, 6, 0, "reflect"), W7, "VALID")), 2, 0, "reflect"), W3, "VALID")


def padded_to_a_multiple(x):
    return conv(pad(x, 2, -x.shape[1] % 2, "edge"), W4, "VALID", stride=2)


def whole_threes_folded(x):
    return x[:, : x.shape[1] // 3 * 3].reshape(1, -1, 6)


def max_pool(x):
    return lax.reduce_window(x, -np.inf, lax.max, (1, 3, 1), (1, 2, 1), [(0, 0), (1, 1), (0, 0)])


def norms_and_products(x):
    return jax.nn.softmax(jaxkern.matmul(jax.nn.standardize(conv(x, W3)), W1[0]))


def our_other_ops(x):
    return jaxkern.stack([jaxkern.swiglu(x), jaxkern.snake(x, ALPHA)[..., :2]], 2)


def channels_moved(x):
    return jnp.sort(jnp.roll(x, 1, -1).at[..., 0].set(1)).cumsum(-1)


def from_positions_alone(x):
    return x + conv(jnp.ones_like(x) * jnp.arange(x.shape[1])[:, None], W3)


def spectrogram(x):
    return jaxkern.spectrogram(x[..., 0], 20, 5, padding=0, epsilon=0.1)


def resampled_snake(x):
    return jaxkern.anti_alias_snake(x.mT, ALPHA, channel_axis=-2, up_ratio=3).mT


# Each with its rate, delay and period.
HALF = Fraction(1, 2)
NETWORKS = {
    "nothing": (lambda x: x, 1, 0, 1),
    "causal": (lambda x: conv1d(x, W3, padding="CAUSAL", dilation=3, bias=BIAS), 1, 0, 1),
    "same": (lambda x: conv(conv(x, W7) + BIAS, W3, dilation=2), 1, 5, 1),
    "valid": (lambda x: conv(conv(x, W7, "VALID") + BIAS, W3, [(2, 4)]), 1, 6, 1),
    "full, twice": (lambda x: conv(conv(x, W3, [(4, 1)]) + BIAS, W7, "VALID"), 1, 4, 1),
    "strided": (lambda x: conv1d(x, W7, stride=3, padding=(2, 3)), Fraction(1, 3), 1, 3),
    "strided, same": (lambda x: conv(x, W4, stride=2), HALF, 1, 2),
    "strided past its taps": (lambda x: conv(x, W1, "VALID", stride=2), HALF, 0, 2),
    "transposed": (lambda x: conv_transpose1d(x, W7, stride=3, padding=2, bias=BIAS), 3, 2, 1),
    "transposed, trimmed": (lambda x: conv_transpose1d(x, W4, stride=2)[:, :-2], 2, 0, 1),
    "resampled": (lambda x: conv(x, W7, [(3, 3)], stride=2, upsampling=3), 3 * HALF, 1, 2),
    "grouped": (lambda x: conv1d(x, W3[:, :2], groups=2, input_activation=Snake(ALPHA)), 1, 1, 1),
    "depthwise": (lambda x: jax.nn.silu(conv(x, DEPTHWISE, [(3, 0)], groups=4) + BIAS), 1, 0, 1),
    "depthwise, same": (lambda x: conv1d(x, DEPTHWISE, groups=4, residual=x), 1, 2, 1),
    "sigmoid before": (lambda x: conv1d(x, W3, input_activation="sigmoid"), 1, 1, 1),
    "wide, after a Snake": (lambda x: conv(snake(x, ALPHA), WIDE, [(2, 1)], dilation=3), 1, 1, 1),
    "residuals": (lambda x: conv1d(x, W3, residual=(x, conv(x, W7)), scale=0.5), 1, 3, 1),
    "as the formula": (lambda x: conv1d(x, W3, implementation="xla", dilation=2), 1, 2, 1),
    "highest": (lambda x: conv1d(x, W3, precision="highest"), 1, 1, 1),
    "channels first": (channels_first, 1, 4, 1),
    "2-D": (in_two_dimensions, HALF, 1, 2),
    "along the channels": (lambda x: conv1d(x[..., None], W3[:, :1]).sum(-1), 1, 0, 1),
    "anti-aliased": (lambda x: jaxkern.anti_alias_snake(conv(x, W3), ALPHA), 1, 6, 1),
    "anti-aliased, 3 to 2": (resampled_snake, 3 * HALF, 6, 2),
    "anti-aliased, before": (after_anti_aliased_snake, HALF, 3, 2),
    "anti-aliased, plain": (plain_anti_aliased_snake, 1, 5, 1),
    "constant": (lambda x: conv(jnp.exp(pad(x, 6, 2, constant_values=0.5)), W7, "VALID"), 1, 0, 1),
    "padded once": (lambda x: conv(jnp.cos(conv(pad(x, 8, 0), W7, "VALID")), W3, "VALID"), 1, 0, 1),
    "interior": (lambda x: lax.pad(x, 2.0, [(0, 0, 0), (-1, 2, 2), (1, 0, 0)]), 3, 1, 1),
    "edge": (lambda x: conv(pad(x, 6, 3, "edge"), W7, "VALID"), 1, 0, 1),
    "edge, delayed": (lambda x: pad(conv(x, W7), 2, 2, "edge"), 1, 3, 1),
    "reflect": (lambda x: conv(pad(x, 3, 3, "reflect"), W7, "VALID"), 1, 3, 1),
    "reflect, causal": (reflected_causally, 1, 6, 1),
    "symmetric": (lambda x: pad(x, 2, 5, "symmetric"), 1, 1, 1),
    "to a multiple": (padded_to_a_multiple, HALF, 0, 2),
    "token shift": (lambda x: x * jnp.concatenate([TABLE[None, :1], x[:, :-1]], 1), 1, 0, 1),
    "reflected by hand": (lambda x: jnp.concatenate([x[:, 1:0:-1], x, x[:, -1:]], 1), 1, 1, 1),
    "suffix": (lambda x: jnp.concatenate([x, TABLE[None, :3]], 1), 1, 0, 1),
    "trims": (lambda x: x[:, 2:-1] - x[:, :-3], 1, 3, 1),
    "trimmed and padded": (lambda x: pad(x[:, :-3], 0, 3), 1, 3, 1),
    "every other": (lambda x: x[:, 1::2, ::2], HALF, 0, 2),
    "repeat": (lambda x: conv(jnp.repeat(x, 3, 1), W3), 3, 1, 1),
    "unfold": (lambda x: conv(x, W3).reshape(1, -1, 2), 2, 2, 1),
    "fold": (lambda x: conv(pad(x, 0, -x.shape[1] % 2), W3).reshape(1, -1, 8), HALF, 1, 2),
    "fold the whole": (whole_threes_folded, Fraction(2, 3), 0, 3),
    "pooling": (max_pool, HALF, 0, 2),
    "norms and products": (norms_and_products, 1, 1, 1),
    "our other ops": (our_other_ops, 1, 0, 1),
    "quantiser": (lambda x: jnp.asarray(TABLE)[(x @ TABLE.T).argmax(-1)], 1, 0, 1),
    "channels moved": (channels_moved, 1, 0, 1),
    "rotary": (lambda x: rotary(conv(rotary(x), W3)), 1, 1, 1),
    "positions alone": (from_positions_alone, 1, 1, 1),
    "lstm": (lambda x: conv(lstm(conv(x, W3)), W3), 1, 2, 1),
    "lstm after padding": (lambda x: lstm(pad(x, 2, 0))[:, 2:], 1, 0, 1),
    "cumulative": (lambda x: jnp.cumsum(conv(x, W3), 1) + lax.cummax(x, 1), 1, 1, 1),
    "attention": (attention, 1, 1, 1),
    "attention after padding": (lambda x: attention(pad(x, 3, 0), 2)[:, 3:], 1, 1, 1),
    "scanned layers": (scanned_layers, 1, 2, 1),
    "stft": (lambda x: jaxkern.stft(x[..., 0], 16, 4, window=HAMMING), Fraction(1, 4), 2, 4),
    "spectrogram": (spectrogram, Fraction(1, 5), 3, 5),
    "istft": (spectral_gate, 1, 12, 4),
}
SHORTEST = {"stft": 9, "spectrogram": 20, "istft": 9}  # as the op requires


@pytest.mark.parametrize("name", NETWORKS)
def test_a_stream_equals_its_network(rng, name):
    f, *timing = NETWORKS[name]
    short = SHORTEST.get(name, 2)
    found = assert_streams(rng, lambda _, x: f(x), lengths=[short, 23], sizes=[rng.choice([1, 3])])
    assert [found.rate, found.delay, found.period] == timing


def test_a_network_of_integers(rng):
    def f(table, codes):
        return conv(table[codes].sum(2) + jaxkern.take(table, codes[..., 0], axis=0), W3)

    assert_streams(rng, f, jnp.asarray(TABLE), (2,), "int32")


def test_a_network_that_takes_only_multiples(rng):
    found = assert_streams(rng, lambda _, x: u_net(x), lengths=[2, 14])
    assert (found.rate, found.delay, found.period) == (1, 3, 2)
    # A last period that is not full is filled with zeros.
    x = normal(rng, (1, 12, 4))
    _, y = found.step(None, found.init(1), x, lengths=[5])
    np.testing.assert_allclose(y[:, 3:9], u_net(pad(x[:, :5], 0, 1)), atol=1e-2)


def test_an_empty_stream_gives_nothing(rng):
    assert_streams(rng, lambda _, x: NETWORKS["transposed"][0](x), lengths=[0, 9], sizes=[2])


REFUSED = {
    "reduce_sum, because its result has no time axis": lambda x: x - x.mean(1, keepdims=True),
    "use sliding_window_attention": lambda x: jax.nn.softmax(x @ x.mT) @ x,
    "rev, because it works along time": lambda x: jnp.flip(x, 1),
    "sort, because it works along time": lambda x: jnp.sort(x, 1),
    "fft, because it works along time": lambda x: jnp.fft.fft(x.mT).real.mT,
    "it uses the clip's length": lambda x: x / x.shape[1],
    "it takes particular steps": lambda x: x - x[:, :1],
    "slice, because it takes particular steps": lambda x: jnp.concatenate([x[:, -2:], x], 1),
    "it writes to particular steps": lambda x: x.at[:, 0].set(0),
    "depends on the clip's length": lambda x: x[:, : x.shape[1] // 2],
    "give the padding as numbers": lambda x: lax.conv(x.mT, W3.T, [2], "SAME").mT,
    "one whole signal after another": lambda x: jnp.concatenate([x, x], 1),
    "Transpose that axis first": lambda x: x.mT.reshape(1, -1, 4),
    "it runs backwards": lambda x: lax.cumsum(x, 1, reverse=True),
    "its last carry": lambda x: x + lax.scan(lambda c, x: (c + x, None), BIAS, x[0])[0],
    "gather, because it works along time": lambda x: x[:, x[0].argmax(-1).astype("uint32")],
    "it has lengths of its own": lambda x: conv1d(x, W3, lengths=np.int32([3])),
    "there is no rule for it": lambda x: lax.while_loop(lambda x: False, jnp.sin, x),
    "out of nothing": lambda x: x + jax.random.normal(jax.random.key(0), x.shape),
    "debug_print": lambda x: (jax.debug.print("{}", x), x)[1],
}


@pytest.mark.parametrize("why", REFUSED)
def test_what_mixes_steps_is_refused_with_its_line(why):
    f = REFUSED[why]
    line = inspect.getsourcelines(f)[1]
    with pytest.raises(ValueError, match=f"test_streaming_rules.py:{line}: cannot stream.*{why}"):
        stream_of(lambda _, x: f(x))


@pytest.mark.parametrize("scale", [1 / 3, 0.7, 0.5])
def test_a_16_bit_layers_scale_is_not_rounded(scale):
    def f(_, x):
        return conv1d(x, jnp.ones((1, 1, 1), x.dtype), scale=scale)

    x, found = (
        jnp.arange(256, dtype="bfloat16")[None, :, None],
        stream_of(f, None, (1,), "bfloat16"),
    )
    assert (found.step(None, found.init(1), x)[1] == f(None, x)).all()
