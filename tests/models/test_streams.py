"""`Streams`: whoever joins, idles, leaves or sends bad chunks, each stream gives its whole clip."""

import gc
import re
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxkern
from jaxkern import models
from jaxkern.bench import pushes
from jaxkern.bench.models import BIGVGAN, MIMI, QWEN3_TTS
from jaxkern.models.serving import programs
from jaxkern.models.serving.steps import StepPlanner
from support import (
    FUSES,
    ROOT,
    TF32,
    assert_close,
    assert_same_bits,
    cache_counts_of_two_processes,
    compilations,
    count_calls,
    normal,
    printing_cache_counts,
)

CODES, BOOKS = 11, 2


def network(params, codes):
    """It looks ahead, has a ring, and derives a weight from another."""
    x = params["table"][codes].sum(2)
    x += jaxkern.sliding_window_attention(*[x[:, :, None]] * 3, window=6)[:, :, 0]
    x = jaxkern.conv_transpose1d(x, params["up"].transpose(2, 0, 1), stride=4, padding=2)
    snake = jaxkern.Snake(jnp.exp(params["alpha"]), anti_alias=True)
    return jaxkern.conv1d(x, params["last"], input_activation=snake)[..., 0]


@cache
def own_model():
    rng, shapes = (
        np.random.default_rng(0),
        {"table": (CODES, 8), "up": (8, 8, 8), "last": (5, 8, 1)},
    )
    params = {
        name: normal(rng, shape, scale=0.3) for name, shape in (shapes | {"alpha": 8}).items()
    }
    frame = jax.ShapeDtypeStruct((BOOKS,), jnp.int32)
    return models.from_function(network, params, frame, codebook_size=CODES)


@cache
def served():
    return models.Vocoder(own_model())


def whole(codes):
    return np.asarray(jax.jit(lambda model, x: model(x[None])[0])(own_model(), codes))


def draw(rng, frames):
    return rng.integers(CODES, size=(frames, BOOKS))


def soak(rng, pool, clips, count, tolerance, bad):
    """Pushes `clips` of (frames, samples) at random. Returns the bytes in use along the way."""
    live, sizes, finished = {}, [], 0

    def close(stream):
        (frames, expected), sent, pieces = live.pop(stream)
        actual = np.concatenate([*pieces, pool.close(stream)])
        if sent == len(frames):  # any other has hung up
            assert_close(actual, expected, tolerance)
        return sent == len(frames)

    for push in range(count):
        while len(live) < pool.capacity and rng.random() < 0.3:
            live[pool.open()] = clips[rng.integers(len(clips))], 0, []
        counts, share = rng.choice([0, 1, 1, 2, 3, 4], len(live)), rng.random()
        chunks = {
            stream: clip[0][sent : sent + n]
            for (stream, (clip, sent, _)), n in zip(live.items(), counts, strict=True)
            if rng.random() < share
        }
        if chunks and rng.random() < 0.05:
            culprit = list(chunks)[rng.integers(len(chunks))]
            with pytest.raises(ValueError, match=f"of stream {culprit}'s chunk"):
                pool.push(chunks | {culprit: bad})
        for stream, samples in pool.push(chunks).items():
            clip, sent, pieces = live[stream]
            live[stream] = clip, sent + len(chunks[stream]), [*pieces, samples]
            if live[stream][1] == len(clip[0]) or rng.random() < 0.005:
                finished += close(stream)
        if push % (count // 5) == 0:
            gc.collect()
            sizes.append(sum(array.nbytes for array in jax.live_arrays()))
    assert finished > count // 30
    return sizes


@pytest.mark.parametrize("count", [600, pytest.param(100_000, marks=pytest.mark.gpu)])
def test_streams_come_and_go_and_nothing_compiles_or_grows(rng, every_kernel, count):
    clips = [
        (codes, whole(codes))
        for length in (1, 23)
        for codes in draw(rng, 9 * length).reshape(9, -1, BOOKS)
    ]
    pool = models.Vocoder(own_model()).streams(6)
    pool.warm_up(2)
    with compilations() as events:
        sizes = soak(rng, pool, clips, count, 2 * TF32, np.int32([[0, CODES]]))
    assert not events and len(set(sizes)) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("config", [QWEN3_TTS, MIMI, BIGVGAN], ids=["qwen3_tts", "mimi", "bigvgan"])
def test_a_model_of_full_size(rng, config):
    model = models.init(jax.random.key(0), config, dtype="bfloat16")
    shape, size = (3, 24, *model.frame.shape), model.codebook_size
    frames = rng.integers(size, size=shape) if size else normal(rng, shape)
    waves = np.float32(jax.jit(lambda model: model(frames))(model))
    pool = models.Vocoder(model).streams(4)
    pool.warm_up(1)
    bad = np.full_like(frames[0, :1], size or np.nan)
    soak(rng, pool, list(zip(frames, waves, strict=True)), 300, 0.05, bad)


def test_a_push_is_one_launch_whose_size_follows_its_streams(rng, monkeypatch):
    pool, launch, shapes = served().streams(1000), programs.Program.__call__, []

    def watched(self, state, request):
        shapes.append(self.shape)
        return launch(self, state, request)

    monkeypatch.setattr(programs.Program, "__call__", watched)
    a, *_, b, c = (pool.open() for _ in range(900))
    samples = pool.push({a: draw(rng, 7), b: draw(rng, 0), c: draw(rng, 3)})
    assert shapes == [(4, 32)] and pool.push({}) == {}
    delay = served()._get_streamed().stepper.stream.delay
    assert {stream: len(each) for stream, each in samples.items()} == {
        a: 28 - delay,
        b: 0,
        c: 12 - delay,
    }
    assert all(each.flags.owndata and each.flags.writeable for each in samples.values())


@settings(max_examples=10 * settings.default.max_examples)
@given(
    st.lists(st.integers(0, 40) | st.integers(0, 5000), max_size=70),
    st.sampled_from([1, 256, 1920, 10**7]),
    st.integers(1, 600),
)
def test_steps_give_each_stream_its_count_in_the_shapes_that_were_warmed_up(counts, hop, longest):
    planner, given = StepPlanner.of(len(counts) + 1, hop, True), [0] * len(counts)
    shapes = planner.shapes(longest)
    for (rows, frames), members, own in planner.plan(np.int64(counts), longest):
        assert (rows, frames) in shapes and len(set(members)) == len(members) <= rows
        assert rows * frames <= planner.most
        for index, count in zip(members, own, strict=True):
            assert 0 < count <= frames
            given[index] += count
    assert given == counts


def test_usual_loads_take_one_step_and_an_outlier_its_own():
    def shapes(counts):
        return [step.shape for step in StepPlanner.of(512, 1920, True).plan(np.int64(counts), 1024)]

    assert shapes([2] * 512) == [(512, 2)] and shapes([1] * 50) == [(64, 1)]
    assert shapes([1, 2] * 41) == [(96, 2)]
    assert shapes([1] * 300 + [100]) == [(1, 128), (384, 1)]


@pytest.mark.parametrize(
    ("chunk", "error", "message"),
    [
        (
            [[0, 1], [CODES, 2]],
            ValueError,
            "frame 1 of .* has the code 11, but codes are from 0 to 10",
        ),
        (np.int64([[-1, 0]]), ValueError, "has the code -1"),
        (np.int64([[2**32, 0]]), ValueError, "has the code 4294967296"),
        (np.ones((3, 2)), TypeError, "integers, got dtype float64"),
        (np.ones((2, 3), int), ValueError, r"must be \[frames, 2\].*transpose it"),
        (np.ones(2, int), ValueError, r"must be \[frames, 2\], got shape \(2,\)"),
        ([[1, 2], [3]], TypeError, "cannot be read as an array"),
        (None, TypeError, "integers"),
    ],
)
def test_a_bad_chunk_names_its_stream_and_none_has_moved(rng, chunk, error, message):
    pool, codes = served().streams(1000), draw(rng, 8)
    a, b = pool.open(), pool.open()
    with pytest.raises(error, match=message) as raised:
        pool.push({a: codes, b: chunk})
    assert raised.value.stream == b and f"stream {b}'s chunk" in str(raised.value)
    samples = pool.push({a: codes, b: codes})
    for each in a, b:
        assert_close(np.concatenate([samples[each], pool.close(each)]), whole(codes), 2 * TF32)


def test_streams_that_are_not_open_and_a_full_pool(rng):
    pool, other, codes = served().streams(2), served().streams(1), draw(rng, 8)
    a, closed, foreign = pool.open(), pool.open(), other.open()
    with pytest.raises(RuntimeError, match="full: all 2 streams are open"):
        pool.open()
    assert pool.close(closed).shape == (0,) and len(pool) == 1
    assert pool.open() != closed
    for stranger in closed, foreign, "a":
        for call in pool.close, lambda stream: pool.push({a: codes, stream: codes}):
            with pytest.raises(ValueError, match=f"stream {stranger!r} is not open"):
                call(stranger)
    assert len(pool.close(a)) == 0
    with pytest.raises(TypeError, match="must map streams to frames"):
        pool.push([codes])
    with pytest.raises(ValueError, match="capacity must be at least 1"):
        served().streams(0)


def test_arrays_of_any_library_and_pushes_that_overlap(rng):
    torch, pool, codes = pytest.importorskip("torch"), served().streams(1000), draw(rng, 8)
    strided = torch.tensor(codes.T, device="cuda" if torch.cuda.is_available() else "cpu").T
    chunks = [strided[:3], jnp.asarray(codes[3:5]), [], codes[5:].tolist()]
    a = pool.open()
    pending = [pool.submit({a: chunk}) for chunk in chunks]
    rest = pool.close(a)
    pieces = [wait()[a] for wait in reversed(pending)][::-1]
    assert_close(np.concatenate([*pieces, rest]), whole(codes), 2 * TF32)

    halving = models.from_function(lambda _, x: x[..., 0] / 2, None, np.zeros(1, "float32"))
    assert models.Vocoder(halving)(torch.ones(3, 1, dtype=torch.bfloat16)).tolist() == [0.5] * 3


def test_an_own_model_refuses_an_unknown_implementation(rng):
    with pytest.raises(ValueError, match="implementation"):
        own_model()(draw(rng, 3)[None], implementation="cuda")


def test_threads_share_a_pool(rng):
    pool, clips = served().streams(1000), draw(rng, 32 * 8).reshape(32, 8, BOOKS)

    def run(codes):
        a = pool.open()
        return np.concatenate([*(pool.push({a: x})[a] for x in np.split(codes, 8)), pool.close(a)])

    with ThreadPoolExecutor(8) as threads:
        assert_close(list(threads.map(run, clips)), list(map(whole, clips)), 2 * TF32)


def test_an_overflow_names_its_stream_and_the_others_keep_their_samples():
    model = models.from_function(lambda _, x: jnp.exp(x), None, np.float16(0))
    pool = models.Vocoder(model).streams(2)
    a, b = pool.open(), pool.open()
    with pytest.raises(ValueError, match=f"stream {b} .* overflows float16") as raised:
        pool.push({a: [0.0], b: [0.0, 99.0]})
    assert raised.value.stream == b
    assert_same_bits(raised.value.samples, {a: np.float32([1])})


def test_frames_that_do_not_fill_a_period_wait_for_the_next_push():
    model = models.from_function(lambda _, x: x[:, ::3] + 1, None, np.float32(0))
    pool, buffer = models.Vocoder(model).streams(1), np.float32([0, 0])
    a, pieces = pool.open(), []
    for start in range(0, 8, 2):
        buffer[:] = start, start + 1
        pieces.append(pool.push({a: buffer})[a].tolist())
    assert [*pieces, pool.close(a).tolist()] == [[], [1], [4], [], [7]]


@pytest.mark.skipif(not FUSES, reason="only a Hopper has the dense kernels")
def test_what_depends_only_on_the_weights_runs_once(rng, every_kernel):
    vocoder = models.Vocoder(own_model())
    vocoder([draw(rng, 3)] * 2)
    pages = list(vocoder._programs._weights.pages)
    vocoder(draw(rng, 30))
    assert len(vocoder._programs._weights.pages) == len(pages) == 1
    for program in vocoder._programs.compiled.values():
        assert count_calls(program.compiled)["conv1d"] == 2
        assert not re.search(r"f32\[8\]\S* exponential\(", program.compiled.as_text())


@pytest.mark.gpu
def test_a_step_is_one_cuda_graph(monkeypatch, tmp_path):
    options = {**programs.gpu_options(), "xla_dump_to": str(tmp_path)}
    monkeypatch.setattr(programs, "gpu_options", lambda _: options)
    pool = models.Vocoder(models.load(ROOT / "tests/data/qwen3_tts_tiny")).streams(9)
    pool.push({pool.open(): np.ones((2, 4), int) for _ in range(3)})
    (dump,) = tmp_path.glob("*thunk_sequence_after_thunk_passes.txt")
    kinds = re.findall(r"^\d+: (k\w+)", dump.read_text(), re.MULTILINE)
    assert [kind for kind in kinds if not re.search("Copy|Async", kind)] == ["kCommandBuffer"]


def warm_a_pool_up():
    with printing_cache_counts():
        served().streams(2).warm_up(1)


@pytest.mark.halved
def test_a_second_process_starts_from_the_compilation_cache(tmp_path):
    _, (hits, misses) = cache_counts_of_two_processes(warm_a_pool_up, tmp_path)
    assert hits >= 3 and misses == 0


def test_the_benchmark_pushes_its_load(monkeypatch):
    monkeypatch.setattr(pushes, "WARM_FRAMES", 2)
    pusher = pushes.Pusher(own_model(), served().streams(2), pushes.Load(2, [1, 2]))
    text = pushes.describe(pusher.label, pushes.time_walls(pusher, 10), [("a", 250)])
    assert text.startswith("2 × 1 or 2: 0.250 in 1 kernels")
