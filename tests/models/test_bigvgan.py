"""The generator and its mel front end, against stored output, torch and librosa."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import torch_reference as reference
from generators import OTHER, SMALL, random_generator
from jaxkern.bench import vocoder
from jaxkern.bench.vocoder import LARGE
from jaxkern.models import bigvgan
from support import (
    FUSES,
    TF32,
    TINY,
    assert_close,
    assert_same_bits,
    implementations,
    is_hopper,
    kernels_in,
    lower_for,
    needs_cuda_build,
    normal,
    wide,
)

torch = reference.torch

configs = pytest.mark.parametrize("config", [SMALL, OTHER], ids=["snakebeta-1", "snake-2"])


@pytest.fixture(autouse=True)
def true_float32():
    with jax.default_matmul_precision("highest"):
        yield


def torch_generator(config, params, mel):
    def act(x, name):
        parameters = params[f"{name}.act.alpha"], params.get(f"{name}.act.beta")
        return reference.anti_alias_snake(
            x, *parameters, log_scale=config["snake_logscale"], channel_axis=1
        )

    def conv(x, name, dilation=1):
        return torch.conv1d(
            x,
            params[f"{name}.weight"],
            params.get(f"{name}.bias"),
            padding="same",
            dilation=dilation,
        )

    def block(x, name, dilations):
        for i, d in enumerate(dilations):
            if config["resblock"] == "2":
                x = x + conv(act(x, f"{name}.activations.{i}"), f"{name}.convs.{i}", d)
            else:
                y = conv(act(x, f"{name}.activations.{2 * i}"), f"{name}.convs1.{i}", d)
                x = x + conv(act(y, f"{name}.activations.{2 * i + 1}"), f"{name}.convs2.{i}")
        return x

    x, sizes = conv(mel.mT, "conv_pre"), config["resblock_dilation_sizes"]
    for i, (r, k) in enumerate(
        zip(config["upsample_rates"], config["upsample_kernel_sizes"], strict=True)
    ):
        x = torch.conv_transpose1d(
            x, params[f"ups.{i}.0.weight"], params[f"ups.{i}.0.bias"], r, (k - r) // 2
        )
        x = sum(block(x, f"resblocks.{i * len(sizes) + j}", d) for j, d in enumerate(sizes)) / len(
            sizes
        )
    x = conv(act(x, "activation_post"), "conv_post")[:, 0]
    return x.tanh() if config.get("use_tanh_at_final", True) else x.clamp(-1, 1)


def test_the_tiny_checkpoint_gives_nvidia_s_output():
    expected, generator = np.load(TINY / "expected.npz"), bigvgan.load(TINY)
    compiled = jax.jit(lambda g, mel: g(mel)).lower(generator, expected["mel"]).compile()
    assert kernels_in(compiled) == {"anti_alias_snake"}
    assert_close(compiled(generator, expected["mel"]), expected["wave"], 1e-4)


def test_the_convolutions_kernels_give_nvidia_s_output(every_kernel):
    expected, generator = np.load(TINY / "expected.npz"), bigvgan.load(TINY)
    with jax.default_matmul_precision("default"):
        compiled = jax.jit(lambda g, mel: g(mel)).lower(generator, expected["mel"]).compile()
    assert "conv1d" in kernels_in(compiled) or not FUSES
    assert_close(compiled(generator, expected["mel"]), expected["wave"], TF32)


@pytest.mark.parametrize(
    "dilations", [[[1], [2], [1]], [[2], [], [1], [1], [1]], [[1], []], [[], []]], ids=str
)
def test_the_last_convolution_of_a_stage_takes_the_mean(rng, every_kernel, dilations):
    blocks = {"resblock_kernel_sizes": [3] * len(dilations), "resblock_dilation_sizes": dilations}
    config = {**OTHER, **blocks}
    generator, mel, lengths = random_generator(rng, config), normal(rng, (2, 5, 8)), [5, 2]
    mel[1, 2:] = np.nan
    with jax.default_matmul_precision("default"):
        waves = jax.jit(lambda g: g(mel, lengths=lengths))(generator)
    params = jax.tree.map(reference.tensor, generator.params)
    for wave, frames, length in zip(waves, mel, lengths, strict=True):
        alone = torch_generator(config, params, reference.tensor(frames[None, :length]))[0]
        assert_close(wave, np.pad(alone, (0, len(wave) - len(alone))), TF32)


def test_some_weights_in_half_precision(rng, every_kernel):
    generator, mel = random_generator(rng, SMALL), normal(rng, (1, 5, 8))
    halves = {k: v.astype("bfloat16") for k, v in generator.params.items() if "convs" in k}
    mixed = bigvgan.Generator(SMALL, generator.params | halves)
    with jax.default_matmul_precision("default"):
        assert_close(mixed(mel), jax.tree.map(np.float32, mixed)(mel), TF32)


@needs_cuda_build
@pytest.mark.skipif(not FUSES, reason="only Hopper has the convolutions' kernels")
@pytest.mark.parametrize("has_lengths", [False, True])
def test_no_pass_over_a_signal_is_left_between_the_kernels(has_lengths):
    def run(generator, mel, lengths):
        return generator(mel, lengths=lengths if has_lengths else None)

    frames = 1000
    generator = jax.eval_shape(lambda: bigvgan.init(jax.random.key(0), LARGE, dtype="bfloat16"))
    arguments = generator, np.ones((1, frames, 100), "bfloat16"), np.int32([7])
    with jax.default_matmul_precision("default"):
        text = lower_for("cuda", run, *arguments).as_text()
    rates = np.cumprod(LARGE["upsample_rates"])
    steps = "|".join(f"{frames * rate}x{1536 >> n}" for n, rate in enumerate(rates, 1))
    passes = set(re.findall(rf"= stablehlo\.(\w+).*tensor<1x(?:{steps})x\w+>$", text, re.M))
    assert "custom_call" in passes <= {"custom_call", "optimization_barrier", "reshape"}


@pytest.mark.gpu
def test_fusing_adds_no_error_in_bfloat16(rng):
    """Under `jvp`, the generator runs each activation and convolution as a kernel of its own."""
    config = {**LARGE, "upsample_initial_channel": 384}
    config |= {"upsample_rates": [4, 4, 2, 2], "upsample_kernel_sizes": [8, 8, 4, 4]}
    case = vocoder.generator(config, 2, 200, jnp.bfloat16, "forward")
    mel, *params = (normal(rng, i.shape, i.dtype, i.scale) for i in case.inputs)
    f = partial(case.function, implementation=None)
    exact = wide(jax.jit(f)(*(np.float32(array) for array in (mel, *params))))
    apart = jax.jit(lambda mel, *params: jax.jvp(lambda x: f(x, *params), [mel], [mel])[0])
    errors = [np.linalg.norm(wide(g(mel, *params)) - exact) for g in (jax.jit(f), apart)]
    assert errors[0] <= errors[1]


@configs
@implementations
def test_parameter_gradients_match_torch(rng, config, implementation):
    generator, mel = random_generator(rng, config), normal(rng, (2, 9, 8))
    params = {name: reference.tensor(p).requires_grad_() for name, p in generator.params.items()}
    expected = torch_generator(config, params, reference.tensor(mel))
    expected.square().sum().backward()

    def loss(generator):
        wave = generator(mel, implementation=implementation)
        return jnp.sum(wave**2), wave

    gradients, wave = jax.jit(jax.grad(loss, has_aux=True))(generator)
    assert_close(wave, expected.detach().numpy())
    assert_close(gradients.params, {name: p.grad.numpy() for name, p in params.items()}, 1e-4)


@configs
def test_each_clip_of_a_padded_batch_equals_that_clip_alone(rng, config):
    generator, mel, lengths = (
        random_generator(rng, config),
        normal(rng, (3, 9, 8)),
        np.array([4, 9, 0]),
    )
    mel[np.arange(9) >= lengths[:, None]] = np.nan

    @jax.jit
    def run(mel, lengths=None):
        wave, pull = jax.vjp(lambda g: g(mel, lengths=lengths), generator)
        return wave, pull(wave)

    (waves, gradients), alone = (
        run(mel, lengths),
        [run(mel[i : i + 1, : lengths[i]]) for i in range(2)],
    )
    expected = np.zeros(waves.shape)
    for row, (wave, _) in zip(expected, alone, strict=False):
        row[: wave.size] = wave[0]
    assert_close(waves, expected)
    assert_close(gradients, jax.tree.map(np.add, alone[0][1], alone[1][1]), 1e-4)


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_init_draws_each_parameter_from_a_key_of_its_own(make_key):
    params = bigvgan.init(make_key(3), SMALL).params
    for key, (name, value) in zip(
        jax.random.split(make_key(3), len(params)), params.items(), strict=True
    ):
        if name.startswith(("conv_", "ups.1")):
            bound = params[name.rpartition(".")[0] + ".weight"][0].size ** -0.5
            assert_close(value, jax.random.uniform(key, value.shape, float, -bound, bound), 2e-7)
    assert not params["activation_post.act.alpha"].any()
    assert (bigvgan.init(make_key(3), OTHER).params["activation_post.act.alpha"] == 1).all()


def test_half_precision_keeps_alpha_and_beta_in_float32():
    expected, generator = np.load(TINY / "expected.npz"), bigvgan.load(TINY, dtype=jnp.bfloat16)
    for model in (generator, bigvgan.init(jax.random.key(0), SMALL, dtype=jnp.bfloat16)):
        for name, p in model.params.items():
            assert p.dtype == ("float32" if name.endswith(("alpha", "beta")) else "bfloat16")
    wave = jax.jit(generator.__call__)(expected["mel"])
    assert wave.dtype == jnp.bfloat16
    assert_close(wave, expected["wave"], 0.1)


@pytest.mark.parametrize(
    "config",
    [
        {
            "sampling_rate": 24000,
            "n_fft": 1024,
            "win_size": 1024,
            "hop_size": 256,
            "num_mels": 100,
            "fmin": 0,
            "fmax": None,
        },
        {
            "sampling_rate": 22050,
            "n_fft": 512,
            "win_size": 401,
            "hop_size": 111,
            "num_mels": 40,
            "fmin": 1200,
            "fmax": 8000,
        },
    ],
)
def test_mel_spectrogram_matches_librosa_s_filters_over_torch_s_stft(rng, config):
    filters = pytest.importorskip("librosa.filters")
    size, width, hop = config["n_fft"], config["win_size"], config["hop_size"]
    bank = filters.mel(
        sr=config["sampling_rate"],
        n_fft=size,
        n_mels=config["num_mels"],
        fmin=config["fmin"],
        fmax=config["fmax"],
        dtype=float,
    )

    def theirs(wave):
        padded = torch.nn.functional.pad(wave, [(size - hop) // 2] * 2, mode="reflect")
        spectrum = torch.stft(
            padded, size, hop, width, torch.hann_window(width), center=False, return_complex=True
        )
        magnitude = (torch.view_as_real(spectrum).square().sum(-1) + 1e-9).sqrt()
        return (torch.from_numpy(bank) @ magnitude).clamp(min=1e-5).log().mT

    wave = normal(rng, (2, 5000), scale=0.2)
    mel, pull = jax.vjp(jax.jit(lambda wave: bigvgan.mel_spectrogram(wave, config)), wave)
    cotangent = normal(rng, mel.shape)
    expected, _, gradient = reference.derivatives(theirs, [wave], [wave], cotangent)
    assert_close(mel, expected)
    assert_close(pull(cotangent), gradient, 1e-4)


@pytest.mark.parametrize("hop", [4, 7, 64])
def test_each_wave_of_a_padded_batch_gives_its_own_frames(rng, hop):
    config, lengths = {**SMALL, "hop_size": hop}, np.array([[200, 65], [133, 0]])
    waves = normal(rng, (2, 2, 200), scale=0.2)
    waves[np.arange(200) >= lengths[..., None]] = np.nan

    @jax.jit
    def run(wave, lengths=None):
        mel, pull = jax.vjp(lambda x: bigvgan.mel_spectrogram(x, config, lengths=lengths), wave)
        return mel, pull(mel)[0]

    actual = run(waves, lengths)
    expected = [np.zeros(array.shape) for array in actual]
    for row in zip(*np.nonzero(lengths), strict=True):
        for whole, alone in zip(expected, run(waves[row][: lengths[row]]), strict=True):
            whole[row][: len(alone)] = alone
    assert_close(actual, expected, 1e-4)


def test_a_wave_shorter_than_its_padding_is_mirrored_again(rng):
    wave = normal(rng, 64, scale=0.2)
    mel = bigvgan.mel_spectrogram(wave, SMALL, lengths=9)
    mirrored = bigvgan.mel_spectrogram(np.pad(wave[:9], 32, "reflect"), SMALL)
    assert_close(mel, np.pad(mirrored[8:10], [(0, 14), (0, 0)]))


def test_mel_spectrogram_refuses_samples_that_were_not_scaled():
    with pytest.raises(TypeError, match="got int16; divide 16-bit samples by 32768"):
        bigvgan.mel_spectrogram(np.ones(256, np.int16), SMALL)


def mel_loss(rng):
    tone = np.sin(0.4 * np.arange(256, dtype=np.float32))[None] / 2
    wave = tone + normal(rng, (2, 256), scale=0.01)
    mel = bigvgan.mel_spectrogram(wave, SMALL)
    return lambda g, **options: abs(bigvgan.mel_spectrogram(g(mel, **options), SMALL) - mel).mean()


def fine_tune(loss, steps, implementation):
    optax = pytest.importorskip("optax")
    optimizer = optax.adam(5e-4)

    @jax.jit
    def step(generator, state):
        value, gradients = jax.value_and_grad(loss)(generator, implementation=implementation)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(generator, updates), state, value

    generator, losses = bigvgan.init(jax.random.key(0), SMALL), []
    state = optimizer.init(generator)
    for _ in range(steps):
        generator, state, value = step(generator, state)
        losses.append(float(value))
    return generator, np.array(losses)


def test_fine_tuning_with_optax(rng, tmp_path):
    loss = mel_loss(rng)
    generator, losses = fine_tune(loss, 50, "ffi")
    assert losses[-1] < 0.8 * losses[0]
    np.testing.assert_allclose(losses[:3], fine_tune(loss, 3, "xla")[1], 1e-4)
    bigvgan.save(generator, tmp_path)
    assert_same_bits(bigvgan.load(tmp_path), generator)


def test_fine_tuning_on_the_convolutions_kernels_follows_xla_s_curve(rng, every_kernel):
    """The loss is smooth, so that rounding alone does not part the curves."""
    mel = normal(rng, (2, 64, 8))
    target = jnp.tanh(random_generator(rng, SMALL)(mel) * 4)

    def loss(generator, implementation=None):
        return jnp.mean((generator(mel, implementation=implementation) - target) ** 2)

    with jax.default_matmul_precision("default"):
        (generator, ours), (_, xla_s) = (fine_tune(loss, 300, each) for each in (None, "xla"))
        kernels = kernels_in(jax.jit(jax.grad(loss)).lower(generator))
    assert {"conv1d", "conv1d_weight_gradient"} <= kernels or not is_hopper()
    assert ours[-1] < 0.3 * ours[0]
    np.testing.assert_allclose(ours, xla_s, 0.02)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:flax")
def test_fine_tuning_inside_flax_nnx(rng):
    nnx, optax = pytest.importorskip("flax.nnx"), pytest.importorskip("optax")
    loss = mel_loss(rng)

    class Vocoder(nnx.Module):
        def __init__(self, generator):
            self.generator = nnx.data(jax.tree.map(nnx.Param, generator))

    @nnx.jit
    def step(model, optimizer):
        value, gradients = nnx.value_and_grad(lambda model: loss(model.generator))(model)
        optimizer.update(model, gradients)
        return value

    model = Vocoder(bigvgan.init(jax.random.key(0), SMALL))
    optimizer = nnx.Optimizer(model, optax.adam(5e-4), wrt=nnx.Param)
    losses = [step(model, optimizer) for _ in range(50)]
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: g(np.ones((1, 8, 5))), r"mel must be \[B, frames, 8\], got shape \(1, 8, 5\)"),
        (lambda g: g(np.ones((1, 5, 8)), lengths=[1, 2]), r"lengths must have shape \(1,\)"),
        (lambda g: bigvgan.mel_spectrogram(np.ones(30), SMALL), "at least 31 samples"),
        (
            lambda g: bigvgan.mel_spectrogram(np.ones((2, 99)), SMALL, lengths=[1]),
            r"lengths must have shape \(2,\)",
        ),
        (lambda g: bigvgan.mel_spectrogram(np.ones(99), {}), "the config has no 'n_fft'"),
        (
            lambda g: bigvgan.init(jax.random.key(0), {**SMALL, "upsample_rates": [2]}),
            "lists of one length",
        ),
        (
            lambda g: bigvgan.init(jax.random.key(0), {**SMALL, "activation": "relu"}),
            "activation must be one of",
        ),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(bigvgan.init(jax.random.key(0), SMALL))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("conv_post.weight", np.ones((2, 3, 7), np.float32)),
        ("conv_pre.bias", np.ones(1, np.float32)),
        ("conv_post.bias", np.ones(1, np.float32)),
        ("activation_post.act.beta", None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_parameters_that_disagree_with_the_config(key, value):
    generator = bigvgan.load(TINY)
    params = {k: v for k, v in {**generator.params, key: value}.items() if v is not None}
    with pytest.raises(ValueError, match=f"disagrees with its config: {key} "):
        bigvgan.Generator(generator.config, params)(np.zeros((1, 4, 20)))


def as_text(value):
    return [as_text(item) for item in value] if isinstance(value, list) else str(value)


def test_a_number_written_as_text_is_named():
    mel = {"sampling_rate": 8000, "n_fft": 64, "win_size": 64, "fmin": 0, "fmax": None}
    config = {**bigvgan.load(TINY).config, **mel, "hop_size": 16}
    for key in [*mel, "hop_size", "num_mels"]:
        with pytest.raises(TypeError, match=key):
            bigvgan.mel_spectrogram(np.zeros(256), {**config, key: as_text(config[key])})
    for key in [
        k for k in config if k.startswith(("num_mels", "snake_", "resblock_", "upsample_"))
    ]:
        with pytest.raises(TypeError, match=key):
            bigvgan.init(jax.random.key(0), {**config, key: as_text(config[key])})


def test_a_config_that_describes_too_many_layers():
    blocks = {"resblock_kernel_sizes": [3] * 200, "resblock_dilation_sizes": [[1] * 200] * 200}
    with pytest.raises(ValueError, match="over the limit of 10000"):
        bigvgan.init(jax.random.key(0), {**bigvgan.load(TINY).config, **blocks})


def test_a_misspelt_implementation_is_refused_where_no_activation_runs_alone(rng, every_kernel):
    generator, mel = random_generator(rng, SMALL), normal(rng, (1, 9, 8))
    fusing = jax.default_matmul_precision("default")
    with fusing, pytest.raises(ValueError, match="implementation must be one of"):
        jax.eval_shape(partial(generator, implementation="XLA"), mel)


def test_float32_weights_compute_in_bfloat16_and_take_small_steps(rng):
    optax = pytest.importorskip("optax")
    generator, mel = random_generator(rng, SMALL), normal(rng, (2, 16, 8))
    rounded = bigvgan.Generator(
        SMALL,
        {n: p if ".act." in n else p.astype(jnp.bfloat16) for n, p in generator.params.items()},
    )
    optimizer = optax.adamw(1e-5)

    @jax.jit
    def step(generator):
        wave, pull = jax.vjp(lambda g: g(mel, dtype=jnp.bfloat16), generator)
        (gradients,) = pull(wave)
        updates, _ = optimizer.update(gradients, optimizer.init(generator), generator)
        return wave, gradients, optax.apply_updates(generator, updates)

    def share_moved(after, before):
        return np.mean(
            np.concatenate([np.ravel(after.params[n] != p) for n, p in before.params.items()])
        )

    (wave, gradients, moved), (expected, rounded_gradients, stuck) = step(generator), step(rounded)
    assert wave.dtype == jnp.bfloat16 and {p.dtype.name for p in gradients.params.values()} == {
        "float32"
    }
    assert_close((wave, gradients), (expected, rounded_gradients), 2**-7)
    assert share_moved(moved, generator) > 0.99 and share_moved(stuck, rounded) < 0.2


def test_ffi_raises_where_the_activations_have_no_kernel(rng, x64):
    generator, mel = random_generator(rng, SMALL), normal(rng, (1, 4, 8))
    with pytest.raises(NotImplementedError, match="anti_alias_snake kernel for float64"):
        generator(mel, dtype=jnp.float64, implementation="ffi")
    with pytest.raises(TypeError, match="dtype must be a floating-point type"):
        generator(mel, dtype=jnp.int32)
