"""`stft`, `istft` and `spectrogram` against torch in float64, on the kernels and the formula."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax.sharding import AxisType

import jaxkern
import torch_reference as reference
from jaxkern import istft, mel_filters, spectrogram, stft
from jaxkern.ops.spectral.kernels import SIZES
from subject import batch_mesh
from support import (
    assert_close,
    assert_same_bits,
    count_calls,
    derivatives,
    implementations,
    kernels_in,
    normal,
)

pytestmark = pytest.mark.usefixtures("every_kernel")
torch = reference.torch
gpu = partial(pytest.param, marks=pytest.mark.gpu)


def as_real(z):
    return jnp.stack([z.real, z.imag], -1)


def torch_stft(x, n_fft, hop, window=None, padding=None):
    padding = n_fft // 2 if padding is None else padding
    window = torch.hann_window(n_fft) if window is None else torch.as_tensor(window).double()
    padded = torch.nn.functional.pad(x, [padding] * 2, mode="reflect")
    return torch.stft(padded, n_fft, hop, len(window), window, False, return_complex=True).mT


def torch_spectrogram(x, *sizes, power=1, epsilon=0, filters=None, log_floor=None, **options):
    y = torch.view_as_real(torch_stft(x, *sizes, **options)).square().sum(-1)
    y = (y + epsilon) ** (power / 2)
    y = y if filters is None else y @ torch.as_tensor(filters).double()
    return y if log_floor is None else y.clamp(min=log_floor).log()


def check(rng, ours, theirs, *arrays, tolerance=1e-5):
    """The value, the JVP and the gradients."""
    tangents = [normal(rng, array.shape) for array in arrays]
    cotangent = normal(rng, jax.eval_shape(ours, *arrays).shape)
    expected = reference.derivatives(theirs, arrays, tangents, cotangent)
    assert_close(derivatives(ours, arrays, tangents, cotangent), expected, tolerance)


def check_stft(rng, shape, *sizes, implementation="ffi", **options):
    check(
        rng,
        lambda x: as_real(stft(x, *sizes, implementation=implementation, **options)),
        lambda x: torch.view_as_real(torch_stft(x, *sizes, **options)),
        normal(rng, shape),
    )


def check_spectrogram(rng, shape, *sizes, implementation="ffi", **options):
    ours = lambda x: spectrogram(x, *sizes, implementation=implementation, **options)  # noqa: E731
    check(rng, ours, lambda x: torch_spectrogram(x, *sizes, **options), normal(rng, shape))


def check_istft(rng, shape, n_fft, hop, window=None, length=None, implementation="ffi"):
    def ours(z):
        z = z[..., 0] + 1j * z[..., 1]
        return istft(z, n_fft, hop, window=window, length=length, implementation=implementation)

    def theirs(z):
        w = torch.hann_window(n_fft) if window is None else torch.as_tensor(window).double()
        return torch.istft(torch.view_as_complex(z).mT, n_fft, hop, len(w), w, length=length)

    check(rng, ours, theirs, normal(rng, (*shape, n_fft // 2 + 1, 2)))


def log_mel(n_fft, mels=None):
    """The epsilon bounds the slope of a bin that happens to be near zero."""
    filters = mel_filters(24000, n_fft, mels or min(n_fft // 5, 100), norm=None)
    return {"filters": filters, "epsilon": n_fft / 100, "log_floor": 1e-5}


@pytest.mark.parametrize("n_fft", [n if n in (16, 20, 400) else gpu(n) for n in SIZES])
def test_every_size(rng, n_fft):
    """With more frames than a tile has, and a last tile that is partly empty."""
    hop, frames = n_fft // 4, 21 + 3000 // n_fft
    shape = 3, frames * hop + 3
    check_stft(rng, shape, n_fft, hop)
    check_spectrogram(rng, shape, n_fft, hop, **log_mel(n_fft))
    check_istft(rng, (3, frames), n_fft, hop)


def test_every_size_has_a_kernel():
    for n_fft in SIZES:
        z = stft(np.ones(n_fft, np.float32), n_fft, 1, padding=0, implementation="ffi")
        assert_close(z[0, :3].real, np.array([n_fft / 2, -n_fft / 4, 0]))


# The samples, n_fft, hop and padding.
FRAMINGS = [
    (9, 16, 3, None),
    (16, 16, 5, 0),
    (301, 16, 1, None),
    (1500, 20, 5, 3),
    (777, 32, 32, 0),
    (900, 64, 150, None),
    (1001, 64, 7, 1000),
    (5000, 256, 111, 72),
    (700, 64, 10**6, None),
]


@implementations
@pytest.mark.parametrize("framing", FRAMINGS, ids=str)
def test_any_hop_and_padding(rng, framing, implementation):
    samples, n_fft, hop, padding = framing
    options = {"padding": padding, "implementation": implementation}
    check_stft(rng, (2, samples), n_fft, hop, window=normal(rng, n_fft - 3), **options)
    check_spectrogram(rng, (2, samples), n_fft, hop, power=2, **options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("clips", "samples", "n_fft", "hop"),
    [
        (1, 1_000_001, 1024, 256),
        (70, 30_001, 400, 160),
        (5, 200_003, 32, 8),
        (3, 100_000, 2048, 275),
        (2, 9001, 4096, 7),
        (2, 300_000, 128, 200),
        (5000, 300, 512, 128),
    ],
)
def test_clips_of_many_runs(rng, clips, samples, n_fft, hop):
    check_stft(rng, (clips, samples), n_fft, hop)
    check_spectrogram(rng, (clips, samples), n_fft, hop, **log_mel(n_fft))
    if hop < n_fft:
        check_istft(rng, (clips, samples // hop + 1), n_fft, hop, length=samples)


@pytest.mark.parametrize("n_fft", [1, 2, 7, 48, 8192])
def test_other_sizes_run_the_formula(rng, n_fft):
    hop = max(n_fft // 3, 1)
    check_stft(rng, (2, 3 * n_fft), n_fft, hop, implementation=None)
    if n_fft > 2:
        check_istft(rng, (2, 7), n_fft, hop, implementation=None)
    with pytest.raises(NotImplementedError, match=f"n_fft={n_fft}"):
        stft(np.ones(n_fft, np.float32), n_fft, hop, implementation="ffi")


@pytest.mark.parametrize("n_fft", [1, 7, 15, 48])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_the_formula_on_a_mesh(rng, n_fft, kind):
    """There it has another FFT."""

    @jax.jit
    def f(x):
        z, pull = jax.vjp(lambda x: stft(x, n_fft, 3, implementation="xla"), x)
        return as_real(z), pull(z)

    x = normal(rng, (4, 50))
    sharded = jax.device_put(x, jax.NamedSharding(batch_mesh(kind), jax.P("batch")))
    compiled = f.lower(sharded).compile()
    assert_close(compiled(sharded), f(x))
    assert "all-gather" not in compiled.as_text()


@pytest.mark.parametrize(("platform", "has_fft"), [("cpu", False), ("cuda", True)])
def test_the_fft_that_can_hang_is_avoided(monkeypatch, platform, has_fft):
    traced = jax.jit(jax.grad(lambda x: spectrogram(x, 48, 12).sum())).trace(np.ones(99, "float32"))
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))
    assert ("stablehlo.fft" in traced.lower(lowering_platforms=(platform,)).as_text()) == has_fft


@implementations
@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize("log_floor", [None, 5.0])
@pytest.mark.parametrize("has_filters", [False, True])
def test_the_steps_after_the_transform(rng, power, log_floor, has_filters, implementation):
    """The floor cuts off a good part of the values."""
    options = {"power": power, "log_floor": log_floor, "epsilon": 0.1}
    options |= {"filters": mel_filters(8000, 64, 30, norm=None) if has_filters else None}
    check_spectrogram(rng, (2, 700), 64, 16, implementation=implementation, **options)


def banks(rng, bins):
    dense = abs(normal(rng, (bins, 7)))
    yield dense
    yield dense * (rng.random(dense.shape) < 0.1) * np.float32([1, 0, 1, 1, 1, 0, 1])
    yield abs(normal(rng, (bins, 4 * bins - 4))) * (rng.random((bins, 1)) < 0.5).astype("f")


@pytest.mark.parametrize("n_fft", [20, gpu(256)])
def test_any_bank_constant_or_learned(rng, n_fft):
    def learned(f, x, window, filters):
        return f(x, n_fft, 9, window=window, filters=filters, power=2)

    ours = partial(learned, partial(spectrogram, implementation="ffi"))
    for filters in banks(rng, n_fft // 2 + 1):
        check_spectrogram(rng, (2, 400), n_fft, 9, filters=filters, power=2)
        arrays = normal(rng, (2, 400)), normal(rng, n_fft - 1), filters
        check(rng, ours, partial(learned, torch_spectrogram), *arrays)


@implementations
def test_a_learned_window_there_and_back(rng, implementation):
    def ours(x, w, mask):
        z = stft(x, 32, 6, window=w, implementation=implementation)
        return istft(z * mask, 32, 6, window=w, implementation=implementation)

    def theirs(x, w, mask):
        return torch.istft((torch_stft(x, 32, 6, w) * mask).mT, 32, 6, len(w), w)

    window = np.float32(rng.uniform(0.5, 1, 25))
    check(rng, ours, theirs, normal(rng, (2, 200)), window, normal(rng, (2, 34, 17)))


@implementations
@pytest.mark.parametrize(
    ("frames", "hop", "length"),
    [(2, 8, None), (5, 3, None), (40, 5, 100), (40, 31, None), (90, 1, 95)],
)
def test_istft(rng, frames, hop, length, implementation):
    check_istft(rng, (2, frames), 32, hop, np.hamming(32), length, implementation)


@implementations
@pytest.mark.parametrize(
    ("n_fft", "hop", "padding"), [(64, 16, None), (400, 160, 120), (20, 5, 90)]
)
def test_istft_undoes_stft(rng, n_fft, hop, padding, implementation):
    x, options = normal(rng, (2, 3, 1600)), {"padding": padding, "implementation": implementation}
    z = stft(x, n_fft, hop, **options)
    assert_close(istft(z, n_fft, hop, **options), x)
    assert_close(istft(z, n_fft, hop, length=777, **options), x[..., :777])


@implementations
def test_samples_that_no_frame_reaches_are_zeros(implementation):
    z = stft(np.ones(32, np.float32), 16, 8, window=np.ones(16), padding=0)
    x = istft(z, 16, 8, window=np.ones(16), padding=0, length=9000, implementation=implementation)
    assert_close(x, np.arange(9000) < 32)


def every_result(x, lengths=None, *, sizes, implementation, **options):
    """Each function's value and gradient."""
    options |= {"lengths": lengths, "implementation": implementation}
    spectra = (
        lambda x: as_real(stft(x, *sizes, **options)),
        lambda x: spectrogram(x, *sizes, **log_mel(sizes[0]), **options),
    )
    return [each for y, pull in (jax.vjp(f, x) for f in spectra) for each in (y, *pull(y))]


@implementations
@pytest.mark.parametrize(("hop", "padding"), [(5, None), (40, 3)])
def test_each_clip_gives_its_own_frames(rng, hop, padding, implementation):
    f = jax.jit(
        partial(every_result, sizes=(32, hop), padding=padding, implementation=implementation)
    )
    lengths, x = np.array([[2000, 29], [1033, 0], [-5, 9000]]), normal(rng, (3, 2, 2000))
    x[np.arange(2000) >= lengths[..., None]] = np.nan
    actual = f(x, lengths)
    expected = [np.zeros(array.shape) for array in actual]
    for row in zip(*np.nonzero(lengths > 0), strict=True):
        for whole, alone in zip(expected, f(x[row][: lengths[row]]), strict=True):
            whole[row][: len(alone)] = alone
    assert_close(actual, expected)


@implementations
def test_a_length_within_the_padding_is_reflected_again(rng, implementation):
    lengths, x = np.array([1, 2, 3, 7]), normal(rng, (4, 40))
    ours = lambda x: stft(x, 32, 2, lengths=lengths, implementation=implementation)  # noqa: E731
    z, pull = jax.vjp(ours, x)
    for row, length in enumerate(lengths):
        index = np.pad(np.arange(length), 16, "reflect")
        alone, pull_alone = jax.vjp(lambda x, i=index: stft(x[i], 32, 2, padding=0), x[row])
        assert_close(
            as_real(z[row]), np.pad(as_real(alone), [(0, 21 - len(alone)), (0, 0), (0, 0)])
        )
        assert_close(pull(z)[0][row], pull_alone(alone))


@implementations
@pytest.mark.parametrize("n_fft", [32, gpu(400), gpu(1024)])
def test_a_frame_is_exact_beside_one_120_db_louder(rng, n_fft, implementation):
    gains = np.float32([1, 1e-6] * 10)[:, None]
    x = (normal(rng, (20, n_fft)) * gains).reshape(1, -1)
    options = {"padding": 0, "implementation": implementation}
    z, pull = jax.vjp(lambda x: stft(x, n_fft, n_fft, **options), x)
    expected = torch_stft(reference.tensor(x), n_fft, n_fft, padding=0).numpy()
    assert_close(
        as_real(z) / gains[..., None],
        np.stack([expected.real, expected.imag], -1) / gains[..., None],
    )
    assert_close(spectrogram(x, n_fft, n_fft, **options) / gains, abs(expected) / gains)
    louder = pull(z / gains)[0].reshape(20, n_fft)
    assert_close(pull(z)[0].reshape(20, n_fft) / gains, louder)


@implementations
@pytest.mark.parametrize("n_fft", [32, gpu(400), gpu(1024)])
def test_a_nan_stays_in_its_own_frames(rng, n_fft, implementation):
    hop, x = n_fft // 4, normal(rng, (2, 10 * n_fft))
    f = jax.jit(partial(every_result, sizes=(n_fft, hop), implementation=implementation))
    clean = f(x)
    x[0, 5 * n_fft + 1] = np.nan
    frames, samples = np.s_[0, 19:23], np.s_[0, 17 * hop : 24 * hop]
    for actual, expected, reach in zip(f(x), clean, [frames, samples] * 2, strict=True):
        actual, expected = np.array(actual), np.array(expected)
        assert np.isnan(actual[reach]).mean() > 0.9  # but for bins with no imaginary part
        actual[reach] = expected[reach]
        assert_same_bits(actual, expected)


@implementations
@pytest.mark.parametrize("options", [{}, {"power": 2}, {"log_floor": 1e-5}], ids=str)
def test_the_gradient_on_silence_is_zero(options, implementation):
    f = partial(spectrogram, n_fft=32, hop=8, implementation=implementation, **options)
    x = np.zeros(100, np.float32)
    assert_close(jax.grad(lambda x: f(x).sum())(x), x, 0)
    assert not jax.jvp(f, [x], [x + 1])[1].any()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_waves_give_float32(rng, dtype):
    x, f = normal(rng, 300, dtype), partial(spectrogram, n_fft=32, hop=8, implementation="ffi")
    assert_same_bits(f(x), f(x.astype(np.float32)))


def test_float64(rng, x64):
    x = normal(rng, (2, 300), "float64")
    assert_close(spectrogram(x, 32, 8), torch_spectrogram(torch.tensor(x), 32, 8).numpy(), 1e-13)
    assert_close(istft(stft(x, 32, 8), 32, 8, length=300), x, 1e-13)


def test_an_hour_needs_no_memory_but_its_result():
    def temporary_bytes(f, shape, dtype="float32"):
        compiled = jax.jit(f).lower(jax.ShapeDtypeStruct(shape, dtype)).compile()
        assert sum(count_calls(compiled).values()) == 1
        return compiled.memory_analysis().temp_size_in_bytes

    samples, sizes = 3600 * 48000, {"n_fft": 1024, "hop": 256, "implementation": "ffi"}
    assert temporary_bytes(partial(spectrogram, **sizes, **log_mel(1024)), [samples]) < 2**20
    assert temporary_bytes(partial(stft, **sizes), [samples]) < 2**20
    assert temporary_bytes(partial(istft, **sizes), [samples // 256, 513], "complex64") < 2**20


def test_a_loss_and_its_gradient_are_two_kernels():
    loss = jax.value_and_grad(lambda x: spectrogram(x, 64, 16, **log_mel(64)).sum())
    compiled = jax.jit(loss).lower(np.ones((2, 300), np.float32)).compile()
    assert count_calls(compiled) == {"spectrogram": 1, "spectrogram_cotangent": 1}


def test_a_clip_past_the_kernels_limit_runs_the_formula():
    wave = jax.ShapeDtypeStruct([2**30], np.float32)
    assert not kernels_in(jax.jit(lambda x: stft(x, 16, 16)).lower(wave))


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_an_export_with_symbolic_samples(rng, implementation):
    def f(x):
        options = {"implementation": implementation}
        back = istft(stft(x, 32, 8, **options), 32, 8, length=x.shape[1], **options)
        return spectrogram(back, 64, 20, padding=22, **log_mel(64), **options)

    wave = jax.ShapeDtypeStruct(export.symbolic_shape("batch, samples"), np.float32)
    exported = export.export(jax.jit(f), disabled_checks=jaxkern.export_checks())(wave)
    for shape in (1, 23), (3, 500):
        x = normal(rng, shape)
        assert_close(exported.call(x), f(x))


WAVE, SPECTRA = np.ones(100, np.float32), np.ones((9, 9), np.complex64)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: stft(WAVE.astype("int16"), 16, 4), TypeError, "int16; divide 16-bit samples by"),
        (lambda: spectrogram(SPECTRA, 16, 4), TypeError, "real floats, got complex64"),
        (lambda: stft(WAVE[:8], 16, 4), ValueError, "at least 9 .* reflect its padding of 8"),
        (lambda: stft(WAVE[:9], 16, 4, padding=2), ValueError, "at least 12 .* fill a frame"),
        (lambda: stft(1.0, 16, 4), ValueError, r"got shape \(\)"),
        (lambda: stft(WAVE, 16, 0), ValueError, "hop must be at least 1"),
        (lambda: stft(WAVE, 16.0, 4), TypeError, "n_fft must be an integer"),
        (lambda: stft(WAVE, 16, 4, padding=-1), ValueError, "padding must not be negative"),
        (lambda: stft(WAVE, 16, 4, window=WAVE), ValueError, "window must be 1 to 16 values"),
        (lambda: stft(WAVE, 16, 4, window="hann"), TypeError, "window must be an array"),
        (lambda: stft(WAVE, 16, 4, window=SPECTRA[0]), TypeError, "window must be real"),
        (lambda: stft(WAVE, 16, 4, lengths=[1]), ValueError, r"lengths must have shape \(\)"),
        (lambda: spectrogram(WAVE, 16, 4, power=3), ValueError, "power must be 1 or 2"),
        (lambda: spectrogram(WAVE, 16, 4, epsilon=-1), ValueError, "epsilon must be finite"),
        (lambda: spectrogram(WAVE, 16, 4, log_floor=0), ValueError, "log_floor must be finite"),
        (lambda: spectrogram(WAVE, 16, 4, filters=np.ones((4, 9))), ValueError, r"\[9, outputs\]"),
        (lambda: istft(SPECTRA.real, 16, 4), TypeError, "z must be complex"),
        (lambda: istft(SPECTRA, 32, 4), ValueError, r"\[..., frames, 17\]"),
        (lambda: istft(SPECTRA[:0], 16, 4), ValueError, "at least one frame"),
        (lambda: istft(SPECTRA, 16, 4, padding=30), ValueError, "too few to trim"),
        (lambda: istft(SPECTRA, 16, 17), ValueError, "cannot be inverted at a hop of 17"),
        (lambda: istft(SPECTRA, 16, 16), ValueError, "cannot be inverted at hop=16"),
        (lambda: istft(SPECTRA, 16, 4, padding=0), ValueError, "cannot be inverted .* padding=0"),
        (lambda: istft(SPECTRA, 16, 4, window=jnp.ones(3)), ValueError, "get no weight"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@implementations
def test_a_traced_window_that_cannot_be_inverted_gives_nan(implementation):
    f = jax.jit(lambda w: istft(SPECTRA, 16, 4, window=w, implementation=implementation))
    assert np.isnan(f(np.ones(3))).all() and np.isfinite(f(np.ones(5))).all()
