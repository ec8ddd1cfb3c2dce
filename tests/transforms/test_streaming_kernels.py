"""A stream on the kernels: its values, and that its state costs no pass over a signal."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern
from jaxkern import Snake, conv1d, conv_transpose1d
from jaxkern.bench import accelerated
from jaxkern.bench import streaming as bench
from joint_layers import branches
from streams import assert_pools, assert_streams, drain, stream_of
from support import FUSES, TF32, assert_close, count_calls, normal, passes_over_signals

pytestmark = [pytest.mark.usefixtures("every_kernel"), pytest.mark.halved]
dtypes = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
TOLERANCES = {"float32": {}, "bfloat16": {"tolerance": 2e-2}, "float16": {"tolerance": 4e-3}}


def kernel(rng, *shape, dtype="float32"):
    return normal(rng, shape, dtype, (shape[0] * shape[1]) ** -0.5)


def compiled_step(stream, params, x):
    step = jax.jit(stream.step, donate_argnums=1)
    return step.lower(params, stream.init(len(x)), x).compile()


@dtypes
@pytest.mark.parametrize("channels", [5, 24, 72])
@pytest.mark.parametrize(("dilation", "sizes"), [(1, [1, 3]), (9, [2, 70])], ids=["near", "far"])
def test_history_of_any_length_and_alignment(rng, dtype, channels, dilation, sizes):
    def f(kernels, x):
        x = conv1d(x, kernels[0], padding="CAUSAL", bias=kernels[0][0, 0])
        y = conv1d(x, kernels[1], input_activation="elu", dilation=dilation, residual=x)
        return conv1d(y, kernels[2], padding="CAUSAL")

    kernels = [kernel(rng, taps, channels, channels, dtype=dtype) for taps in (2, 5, 3)]
    options = {"lengths": [3, 150], "sizes": sizes, **TOLERANCES[dtype]}
    if dtype == "bfloat16" or channels == 5:
        assert_streams(rng, f, kernels, (channels,), dtype, **options)
    if dtype == "float32" or channels == 72:
        assert_pools(
            rng, f, kernels, (channels,), dtype, frames=sizes[channels > 5], **TOLERANCES[dtype]
        )


@pytest.mark.parametrize(("dtype", "channels"), [("float32", 16), ("bfloat16", 24), ("float16", 9)])
def test_a_wide_layers_snake_runs_as_its_history_is_joined(rng, dtype, channels):
    def f(params, x):
        before = Snake(*params[1:], log_scale=True)
        return conv_transpose1d(x, params[0], stride=9, input_activation=before, padding=4)

    params = kernel(rng, 19, channels, 64, dtype=dtype), *normal(rng, (2, channels), scale=0.3)
    stream = assert_streams(rng, f, params, (channels,), dtype, sizes=[1, 9], **TOLERANCES[dtype])
    assert_pools(rng, f, params, (channels,), dtype, **TOLERANCES[dtype])
    calls = count_calls(compiled_step(stream, params, normal(rng, (2, 3, channels), dtype)))
    assert calls["join_history"] == 1 and "snake" not in calls


@pytest.mark.parametrize(
    ("dtype", "taps", "bias_dtype", "padding"),
    [
        ("bfloat16", 4, "bfloat16", "CAUSAL"),
        ("float16", 7, "float32", "CAUSAL"),
        ("float32", 2, None, "CAUSAL"),
        ("bfloat16", 8, None, "SAME"),
    ],
)
def test_a_depthwise_layer_decodes_in_one_kernel(rng, dtype, taps, bias_dtype, padding):
    def f(params, x):
        options = {"padding": padding, "activation": "silu", "groups": 136}
        return conv1d(x, params[0], bias=params[1], **options)

    params = kernel(rng, taps, 1, 136, dtype=dtype), bias_dtype and normal(rng, 136, bias_dtype)
    stream = assert_streams(rng, f, params, (136,), dtype, sizes=[1, 3, 9], **TOLERANCES[dtype])
    assert_pools(rng, f, params, (136,), dtype, **TOLERANCES[dtype])
    step = compiled_step(stream, params, normal(rng, (5, 1, 136), dtype))
    assert count_calls(step) == {"filter_history": 1}


@pytest.mark.parametrize(
    ("dtype", "heads", "key_heads", "depth", "window", "sizes"),
    [
        ("bfloat16", 3, 3, 64, 150, [1, 2]),
        ("float16", 6, 2, 24, 7, [1, 9]),
        ("float32", 2, 1, 128, 20, [3, 30]),
        ("float32", 2, 2, 4, 1, [2]),
        ("bfloat16", 1, 1, 8, 600, [5, 300]),
    ],
)
def test_attention_on_a_ring(rng, dtype, heads, key_heads, depth, window, sizes):
    def f(_, x):
        qkv = jnp.split(x, [heads, heads + key_heads], 2)
        return jaxkern.sliding_window_attention(*qkv, window=window)

    shape = heads + 2 * key_heads, depth
    options = {"lengths": [2, 2 * window + 7], "sizes": sizes, **TOLERANCES[dtype]}
    stream = assert_streams(rng, f, None, shape, dtype, **options)
    assert_pools(rng, f, None, shape, dtype, frames=min(sizes[-1], 9), **TOLERANCES[dtype])
    step = compiled_step(stream, None, normal(rng, (2, sizes[0], *shape), dtype))
    assert count_calls(step) == {"ring_attention": 1}


@pytest.mark.parametrize("anti_alias", [False, True])
@pytest.mark.parametrize("channels", [24, 104])
def test_branches_stay_joined(rng, anti_alias, channels):
    def f(params, x):
        x = conv1d(x, params[0], padding="CAUSAL")
        return sum(branches(conv1d, x, params[:2], Snake(params[2], anti_alias=anti_alias)))

    params = (
        *(kernel(rng, n, channels, channels) / 2 for n in (3, 5)),
        1 + rng.random(channels, "f"),
    )
    # On a whole clip, even the naive launcher of the fused kernel has its weights in TF32.
    options = {"tolerance": 2 * TF32} if anti_alias and channels <= 96 else {}
    stream = assert_streams(rng, f, params, (channels,), sizes=[7], lengths=[2, 40], **options)
    step = compiled_step(stream, params, normal(rng, (2, 7, channels)))
    assert ("window_snake" in count_calls(step)) == anti_alias


@pytest.mark.parametrize(
    ("dtype", "channels", "options"),
    [
        ("float32", 5, {"stride": 2, "padding": (1, 2)}),
        ("bfloat16", 24, {"dilation": 3}),
        ("float16", 136, {"padding": "CAUSAL"}),
    ],
)
def test_the_anti_aliased_snake_on_a_window(rng, dtype, channels, options):
    def f(params, x):
        before = Snake(*params[1:], log_scale=True, anti_alias=True)
        return conv1d(x, params[0], input_activation=before, **options)

    params = kernel(rng, 3, channels, channels, dtype=dtype), *normal(rng, (2, channels), scale=0.3)
    given = rng, f, params, (channels,), dtype
    stream = assert_streams(*given, lengths=[1, 90], sizes=[1, 37], **TOLERANCES[dtype])
    assert_pools(*given, frames=19, **TOLERANCES[dtype])
    calls = count_calls(compiled_step(stream, params, normal(rng, (2, 4, channels), dtype)))
    assert calls["join_history"] == calls["window_snake"] == 1


def test_spectra(rng):
    window = np.hamming(64).astype("float32")

    def f(_, x):
        z = jaxkern.stft(x, 64, 16, window=window)
        gain = jaxkern.spectrogram(x, 64, 16, window=window, log_floor=0.1)
        return jaxkern.istft(z * jnp.tanh(gain), 64, 16, window=window, length=x.shape[1])

    stream = assert_streams(rng, f, None, (), lengths=[33, 250], sizes=[1, 5])
    calls = count_calls(compiled_step(stream, None, normal(rng, (2, 16))))
    assert calls.keys() == {"join_history", "stft", "spectrogram", "stft_transpose"}


def decoder(rng, channels, strides):
    design = accelerated.QWEN._replace(strides=strides)
    inputs = accelerated.parameters(channels, strides, jnp.bfloat16)
    params = [normal(rng, each.shape, each.dtype, each.scale) for each in inputs]
    params[0] = params[0][:, :64] * 4

    def f(layout, params, x):
        swap = (lambda x: x) if layout == "NWC" else jnp.matrix_transpose
        return swap(accelerated.decode(swap(x), *params, layout=layout, design=design))

    return f, params


@pytest.mark.default_flags
@pytest.mark.skipif(not FUSES, reason="only a Hopper has the dense kernels")
@pytest.mark.parametrize("layout", ["NWC", "NCW"])
def test_the_step_keeps_every_fusion_and_copies_no_signal(rng, layout):
    f, params = decoder(rng, 256, (2, 2))
    stream = stream_of(partial(f, layout), params, (64,), "bfloat16")
    x = jax.ShapeDtypeStruct((256, 512, 64), "bfloat16")
    step = jax.jit(stream.step, donate_argnums=1).lower(params, stream.init(256), x)
    assert step.as_text().count("in_place = true") == 9  # all but the input's
    calls = count_calls(compiled := step.compile())
    assert calls == {"join_history": 10, "conv1d": 1, "snake_conv1d": 3, "residual_unit": 6}
    assert passes_over_signals(compiled, 256 * 512 * 64) == []
    state = sum(each.nbytes for each in stream.init(256).values())
    assert compiled.memory_analysis().alias_size_in_bytes == state
    assert " copy(" not in "".join(passes_over_signals(compiled, state // 4))


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "frames"), [(1, 4), (37, 3), (200, 8)])
def test_a_whole_decoder(rng, rows, frames):
    """These take the kernels for short clips, for long ones, and for residual units."""
    f, params = decoder(rng, 1536, accelerated.QWEN.strides)
    f, x = partial(f, "NWC"), normal(rng, (rows, 24, 64), "bfloat16")
    stream = stream_of(f, params, (64,), "bfloat16")
    actual = drain(stream, params, x, frames, jax.jit(stream.step, donate_argnums=1))
    assert_close(actual, jax.jit(jaxkern.accelerate(f))(params, x), 3e-2)


def test_the_benchmark_steps_each_network(monkeypatch):
    monkeypatch.setattr(bench, "WARM_FRAMES", 2)
    (step,) = bench.steppers([list(bench.networks(16))[1]._replace(chunks=[(1, 1)])])
    step.warm_up()
    assert step.state["clock"][0, 0] == 2
    assert "3.0 µs in 2 kernels (XLA 1.0, history 2.0)" in bench.describe(
        step, [("fusion", 1), ("jaxkern::filter_history_kernel", 2)]
    )
