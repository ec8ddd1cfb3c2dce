"""However a `Vocoder` pads, batches, cuts or streams a clip, it gives the generator's samples."""

import gc
import re
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from generators import OTHER, SMALL, random_generator
from jaxkern.bench.vocoder import LARGE
from jaxkern.models import Vocoder, bigvgan
from jaxkern.models.serving.cuda_graphs import OPTIONS, SIDE_BY_SIDE, gpu_options
from jaxkern.models.serving.pieces import MOST_FRAMES, Planner
from jaxkern.models.serving.programs import Program
from support import PLATFORM, TF32, assert_close, assert_same_bits, compilations, is_hopper, normal

CONFIGS = {
    "usual": SMALL,
    "odd overlaps": {**OTHER, "upsample_rates": [3, 2], "upsample_kernel_sizes": [8, 3]},
    "no overlap": {**OTHER, "upsample_rates": [1, 5], "upsample_kernel_sizes": [2, 5]},
    "far reach": {**OTHER, "resblock_dilation_sizes": [[], [450]]},
}
configs = pytest.mark.parametrize("name", CONFIGS)


@pytest.fixture(autouse=True)
def true_float32():
    with jax.default_matmul_precision("highest"):
        yield


@cache
def models(name="usual"):
    generator = random_generator(np.random.default_rng(0), CONFIGS[name])
    return generator, bigvgan.Vocoder(generator)


@jax.jit
def whole(generator, mel):
    return generator(mel[None])[0]


def shallow():
    config = {**OTHER, "upsample_rates": [2], "upsample_kernel_sizes": [4]}
    config |= {"resblock_kernel_sizes": [3], "resblock_dilation_sizes": [[1]]}
    return bigvgan.init(jax.random.key(0), config)


def test_the_large_generator_s_context():
    assert bigvgan.Generator(LARGE, {}).context == 38


@configs
def test_the_context_is_exact(rng, x64, name):
    """A frame at the very edge changes a sample by less than a rounding, so this takes a gradient.
    It is zero only where there is no path."""
    generator = jax.tree.map(np.float64, models(name)[0])
    generator.config["use_tanh_at_final"] = True
    context, hop = generator.context, np.prod(generator.config["upsample_rates"])
    middle, mel = context + 3, normal(rng, (2 * context + 7, 8), "float64")
    gradient = jax.jit(jax.grad(lambda mel: whole(generator, mel)[middle * hop :][:hop].sum()))
    assert abs(np.flatnonzero(np.any(gradient(mel), 1)) - middle).max() == context


def test_one_frame_less_of_context_changes_the_samples(rng, x64):
    config = {**OTHER, "upsample_rates": [8], "upsample_kernel_sizes": [16]}
    config |= {"resblock_kernel_sizes": [3], "resblock_dilation_sizes": [[2]]}
    generator = jax.tree.map(np.float64, random_generator(rng, config))
    vocoder, mel = bigvgan.Vocoder(generator), normal(rng, (41, 8), "float64")

    def error(context):
        samples = vocoder(mel[20 - context : 21 + context])[8 * context :][:8]
        return abs(samples - vocoder(mel)[8 * 20 :][:8]).max()

    assert error(generator.context) < 1e-14
    assert error(generator.context - 1) > 1e-11


@configs
@pytest.mark.parametrize("frames", [1, 97, 4500])
def test_a_clip_in_a_bucket_or_in_pieces(rng, name, frames):
    (generator, vocoder), mel = models(name), normal(rng, (frames, 8))
    wave = vocoder(mel)
    assert (type(wave), wave.dtype) == (np.ndarray, np.float32)
    assert_close(wave, whole(generator, mel))


@pytest.mark.parametrize("name", ["usual", "odd overlaps"])
def test_a_list_of_clips(rng, name):
    generator, vocoder = models(name)
    lengths = rng.permutation([0, 1, 97, 4500] * 2 + [1] * 3 + [97] * 8)
    clips = [normal(rng, (length, 8)) for length in lengths]
    waves = vocoder([jnp.asarray(clips[0]), *clips[1:]])
    assert_close(waves, [whole(generator, c) if len(c) else np.zeros(0) for c in clips])


@pytest.mark.parametrize("name", ["odd overlaps", "no overlap", "far reach"])
def test_a_stream_of_random_chunks(rng, name):
    """With "far reach", one chunk takes several steps."""
    (generator, vocoder), is_long = models(name), name == "far reach"
    mel = normal(rng, (4500 if is_long else 97, 8))
    counts = [*rng.choice([0, 1, 2, 5, 8], 20), 4100 * is_long, *[8] * 55]
    chunks = np.split(mel, np.cumsum(counts))
    assert_close(np.concatenate(list(vocoder.stream(chunks))), whole(generator, mel))


def test_a_stream_yields_each_frame_as_soon_as_it_can(rng):
    generator, vocoder = models()
    mel, buffer, taken, waves = normal(rng, (97, 8)), np.empty((1, 8), np.float32), [], []

    def chunks():  # in one buffer, as a recording's callback has them
        for frame in mel:
            buffer[:] = frame
            taken.append(len(waves))
            yield buffer

    for wave in vocoder.stream(chunks()):
        waves.append(wave)
        assert len(taken) == min(len(waves) + generator.context, 97)
    assert list(map(len, waves)) == [4] * (97 - generator.context) + [4 * generator.context]
    assert_close(np.concatenate(waves), whole(generator, mel))


def test_nothing_in_gives_nothing_out(rng):
    vocoder, empty, frame = models("odd overlaps")[1], np.zeros((0, 8)), normal(rng, (1, 8))
    assert vocoder(empty).shape == (0,)
    assert vocoder([]) == list(vocoder.stream([])) == list(vocoder.stream([empty] * 2)) == []
    assert_close(list(vocoder.stream([empty, frame, empty])), [vocoder(frame)])


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", TF32), ("bfloat16", 0.03)])
def test_on_the_convolutions_kernels(rng, every_kernel, dtype, tolerance):
    config = {**OTHER, "upsample_initial_channel": 208, "resblock_dilation_sizes": [[1], [2]]}
    generator = bigvgan.init(jax.random.key(0), config, dtype=dtype)
    clips = [normal(rng, (9, 8)) for _ in range(5)]
    with jax.default_matmul_precision("default"):
        waves = bigvgan.Vocoder(generator)(clips)
        assert_close(waves, [np.float32(whole(generator, clip)) for clip in clips], tolerance)
    assert waves[0].dtype == np.float32


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", TF32), ("bfloat16", 0.03)])
def test_the_large_generator_reads_its_weights_in_place(rng, dtype, tolerance):
    generator = bigvgan.init(jax.random.key(0), LARGE, dtype=dtype)
    clips = [normal(rng, (64, 100)) for _ in range(16)]
    with jax.default_matmul_precision("default"):
        vocoder = bigvgan.Vocoder(generator)
        alone = list(map(vocoder, clips))
        assert_close(alone[0], np.float32(whole(generator, clips[0])), tolerance)
    with ThreadPoolExecutor(8) as pool:
        assert_same_bits(list(pool.map(vocoder, clips * 4)), alone * 4)
    if is_hopper():
        largest = max(weight.nbytes for weight in generator.params.values())
        assert (
            vocoder._programs.compiled[1, 64].compiled.memory_analysis().temp_size_in_bytes
            < largest
        )


def test_this_jax_takes_the_options_for_gpus():
    options = {**OPTIONS, **SIDE_BY_SIDE, "xla_gpu_enable_dynamic_slice_fusion": True}
    assert jax.jit(abs).lower(-1.0).compile(options)(-1.0) == 1


def test_clips_up_to_90_frames_cost_few_compilations_and_none_after_a_warm_up(rng):
    generator = shallow()
    clips = [jax.device_put(normal(rng, (frames, 8))) for frames in range(1, 91)]
    with compilations() as events:
        vocoder = bigvgan.Vocoder(generator)
        vocoder.warm_up(90)
        count, seconds = len(events), vocoder.compile_seconds
        assert_close(vocoder(clips), list(map(vocoder, clips)))
        assert sum(map(len, vocoder.stream(clips[-3:]))) == 2 * (88 + 89 + 90)
    assert 0 < len(events) == count <= 16
    assert 0 < vocoder.compile_seconds == seconds


def test_a_longer_clip_takes_no_more_device_memory(monkeypatch):
    vocoder, launch, peaks = models()[1], Program.__call__, []

    def watched(*arguments):
        peaks.append(sum(array.nbytes for array in jax.live_arrays()))
        return launch(*arguments)

    vocoder(np.zeros((2048, 8)))
    monkeypatch.setattr(Program, "__call__", watched)
    gc.collect()
    vocoder(np.zeros((8000, 8)))
    assert len(peaks) == 4
    vocoder(np.zeros((60000, 8)))
    assert len(peaks) == 34 and max(peaks[4:]) <= max(peaks[:4])


@settings(max_examples=10 * settings.default.max_examples)
@given(st.integers(3, 3000), st.lists(st.integers(0, 30000), min_size=3, max_size=3).map(sorted))
def test_pieces_tile_what_is_wanted_and_have_their_context(context, marks):
    planner, (first, last, frames) = Planner(context), marks
    pieces = list(planner.split(range(first, last), frames))
    edges = [first, *(piece.kept.stop for piece in pieces)]
    assert [piece.kept for piece in pieces] == [range(a, b) for a, b in pairwise(edges)]
    assert edges[-1] == last and len(pieces) <= 1 + 2 * (last - first) / MOST_FRAMES
    for read, kept in pieces:
        assert read == range(max(kept.start - context, 0), min(kept.stop + context, frames))
    lengths = [len(piece.read) for piece in pieces]
    batches = list(planner.batches(lengths))
    assert sorted(n for batch in batches for n in batch.members) == list(range(len(pieces)))
    assert {batch.shape for batch in batches} <= set(planner.shapes(frames))


def test_calls_from_eight_threads(rng):
    generator, alone = models()
    vocoder = bigvgan.Vocoder(generator)
    clips = [normal(rng, (frames, 8)) for frames in [1, 97] * 16]

    def call(clip):
        with jax.default_matmul_precision("highest"):
            return vocoder(clip)

    with compilations() as events, ThreadPoolExecutor(8) as pool:
        waves = list(pool.map(call, clips))
    assert len(events) == 3  # with the one that prepares the weights
    assert_close(waves, list(map(alone, clips)))


def with_value(value, dtype="float32"):
    mel = np.zeros((5, 8), dtype)
    mel[3, 2] = value
    return mel


@pytest.mark.parametrize(
    ("mel", "error", "message"),
    [
        (np.ones((5, 9)), ValueError, r"must be \[frames, 8\], got shape \(5, 9\)$"),
        (np.ones((8, 5)), ValueError, "transpose it"),
        (np.ones((1, 5, 8)), ValueError, "pass a batch as a list"),
        (np.ones((5, 8), complex), TypeError, "real numbers, got dtype complex"),
        ("speech.npy", TypeError, "real numbers"),
        (None, TypeError, "real numbers"),
        (with_value(np.nan), ValueError, "frame 3 of .* is not finite"),
        (with_value(-np.inf, jnp.bfloat16), ValueError, "frame 3 of .* is not finite"),
        (with_value(1e300, "float64"), ValueError, "frame 3 of .* is not finite in float32"),
    ],
)
def test_a_bad_clip_is_named_and_does_no_harm(rng, mel, error, message):
    vocoder, good = models()[1], normal(rng, (1, 8))
    before = vocoder(good)
    for name, call in [
        ("mel", lambda: vocoder(mel)),
        (r"mel\[1\]", lambda: vocoder([good, mel])),
        ("chunk 1", lambda: list(vocoder.stream([good, mel]))),
    ]:
        with pytest.raises(error, match=message) as raised:
            call()
        raised.match(name)
    assert_same_bits(vocoder(good), before)


def test_a_frame_too_large_for_float16():
    vocoder = bigvgan.Vocoder(bigvgan.init(jax.random.key(0), SMALL, dtype=jnp.float16))
    with pytest.raises(ValueError, match="frame 3 of mel is not finite in float16"):
        vocoder(with_value(1e5))


@pytest.mark.parametrize("tanh", [False, True])
@pytest.mark.parametrize("name", ["activation_post.act.beta", "conv_post.weight"])
def test_a_model_that_overflows_float16(rng, name, tanh):
    """The second gives infinities and no NaN, which the last activation would turn into ±1."""
    generator = bigvgan.init(jax.random.key(0), SMALL, dtype=jnp.float16)
    generator.config["use_tanh_at_final"] = tanh
    generator.params["ups.1.0.bias"] += 3
    generator.params[name] = jnp.full_like(generator.params[name], -13 if "beta" in name else 6e4)
    clips = [np.zeros((0, 8)), normal(rng, (9, 8))]
    with pytest.raises(ValueError, match=r"mel\[1\] .* overflows float16.*bfloat16"):
        bigvgan.Vocoder(generator)(clips)


def test_two_channels_with_no_last_activation(rng):
    """Each channel is the mono model with that row of the last convolution."""
    config = {**SMALL, "out_channels": 2, "apply_final_activation": False}
    generator, mel = random_generator(rng, config), normal(rng, (97, 8))
    generator.params["conv_post.weight"] *= 20
    vocoder = bigvgan.Vocoder(generator)
    wave = vocoder(mel)
    assert wave.shape == (388, 2) and abs(wave).max() > 1
    assert_close([np.concatenate(list(vocoder.stream(np.split(mel, [40]))))], [wave])
    assert_close(whole(generator, mel), wave)
    for channel, weight in enumerate(generator.params["conv_post.weight"]):
        mono = bigvgan.Generator(SMALL, {**generator.params, "conv_post.weight": weight[None] / 99})
        assert_close(99 * whole(mono, mel), wave[:, channel])


def test_a_warm_up_runs_every_program_until_it_is_captured_after_the_last_compiles(monkeypatch):
    vocoder, launch, order = Vocoder(shallow()), Program.__call__, []

    def watched(self, *arguments):
        order.append((id(self), len(vocoder._programs.compiled)))
        return launch(self, *arguments)

    vocoder(np.zeros((200, 8)))
    streams = vocoder.streams(2)
    monkeypatch.setattr(Program, "__call__", watched)
    vocoder.warm_up(1)
    programs, runs = vocoder._programs.compiled, 2 if PLATFORM == "cuda" else 1
    assert {(1, 256), (8, 64), (1, 1, 8), (streams.capacity, 2, 4)} <= programs.keys()
    assert sorted(order) == sorted([(id(each), len(programs)) for each in programs.values()] * runs)


@pytest.mark.gpu
@pytest.mark.parametrize("implementation", [None, "xla"])
def test_a_program_is_one_cuda_graph(monkeypatch, tmp_path, implementation):
    """With "xla" the convolutions run on cuDNN, as they do on any GPU before Hopper."""
    options = {**gpu_options(True), "xla_dump_to": str(tmp_path)}
    monkeypatch.setattr("jaxkern.models.serving.programs.gpu_options", lambda _: options)
    with jax.default_matmul_precision("default"):
        generator = bigvgan.init(jax.random.key(0), {**OTHER, "upsample_initial_channel": 208})
        bigvgan.Vocoder(generator, implementation=implementation)(np.zeros((9, 8)))
    (dump,) = tmp_path.glob("*thunk_sequence_after_thunk_passes.txt")
    kinds = re.findall(r"^\d+: (k\w+)", dump.read_text(), re.MULTILINE)
    assert [kind for kind in kinds if not re.search("Copy|Async", kind)] == ["kCommandBuffer"]


def test_bad_arguments():
    with pytest.raises(ValueError, match="implementation must be one of"):
        bigvgan.Vocoder(models()[0], implementation="XLA")
    with pytest.raises(TypeError, match="load or init returns, got str"):
        bigvgan.Vocoder("folder")
    with pytest.raises(ValueError, match="disagrees with its config"):
        bigvgan.Vocoder(bigvgan.Generator(SMALL, {}))
    with pytest.raises(ValueError, match="max_frames must be at least 1"):
        models()[1].warm_up(0)


def test_it_keeps_its_own_weights_on_the_generator_s_device(rng):
    (generator, usual), mel = models(), normal(rng, (1, 8))
    device = jax.devices("cpu")[2]
    moved = jax.device_put(jax.tree.map(np.copy, generator), device)
    vocoder = bigvgan.Vocoder(moved)
    moved.config["use_tanh_at_final"] = True
    jax.tree.map(lambda array: array.delete(), moved)
    assert_close(vocoder(mel), usual(mel))
    assert {page.device for page in vocoder._programs.compiled[1, 64].pages.values()} == {device}


def test_a_generator_that_is_being_trained_on_a_mesh(rng):
    (generator, usual), mel = models(), normal(rng, (1, 8))
    mesh = jax.make_mesh(
        (4,), ("data",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")
    )
    with jax.set_mesh(mesh):
        wave = bigvgan.Vocoder(jax.device_put(generator, jax.P()))(mel)
    assert_close(wave, usual(mel))
