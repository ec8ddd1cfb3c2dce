"""Each family, from the files that its publisher writes, against the publisher's own network."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import torch_reference as reference
from jaxkern import models
from jaxkern.models import bigvgan
from support import ROOT, TF32, assert_close, assert_same_bits, normal

torch = reference.torch
QWEN = ROOT / "tests/data/qwen3_tts_tiny"

ATTENTION = {"num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": 5}
ATTENTION |= {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
MIMI = ATTENTION | {"num_filters": 4, "upsampling_ratios": [3, 2], "num_residual_layers": 2}
MIMI |= {"codebook_size": 16, "codebook_dim": 8, "vector_quantization_hidden_dimension": 8}
MIMI |= {"num_quantizers": 4, "upsample_groups": 16}
DAC = {"encoder_hidden_size": 4, "downsampling_ratios": [2, 3], "decoder_hidden_size": 16}
DAC |= {"n_codebooks": 3, "codebook_size": 16, "codebook_dim": 4}
CODE2WAV = ATTENTION | {"num_quantizers": 3, "codebook_size": 16, "decoder_dim": 16}
CODE2WAV |= {"upsample_rates": [3, 2], "upsampling_ratios": [2]}
GENERATOR = {"upsample_initial_channel": 16, "upsample_rates": [3, 2]}
GENERATOR |= {"upsample_kernel_sizes": [7, 4], "resblock_kernel_sizes": [3, 5]}
GENERATOR |= {"resblock_dilation_sizes": [[1, 3, 2]] * 2}


@pytest.fixture(autouse=True)
def true_float32():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def randomized(rng, model):
    """Every weight matters, and the wave neither vanishes nor clips."""
    for name, value in model.state_dict().items():
        is_matrix = value.ndim > 1 and "alpha" not in name
        is_gain = name.endswith(("usage", "norm.weight", "snake1.alpha", "snake2.alpha"))
        scale = 0.7 * value[0].numel() ** -0.5 if is_matrix else 0.2
        drawn = normal(rng, value.shape, scale=scale) + (is_gain or name == "scale")
        value.copy_(torch.from_numpy(drawn))
    return model.eval().requires_grad_(False)


def reloaded(theirs, folder):
    theirs.save_pretrained(folder)
    return models.load(folder)


def mimi(transformers, rng):
    theirs = randomized(rng, transformers.MimiModel(transformers.MimiConfig(**MIMI)))
    return theirs, lambda codes: theirs.decode(codes).audio_values[:, 0]


def dac(transformers, rng):
    theirs = randomized(rng, transformers.DacModel(transformers.DacConfig(**DAC)))
    return theirs, lambda codes: theirs.decode(audio_codes=codes).audio_values


@pytest.mark.parametrize("make", [mimi, dac])
def test_a_codec_encodes_and_decodes_as_transformers_does(rng, transformers, tmp_path, make):
    theirs, decode = make(transformers, rng)
    model, wave = reloaded(theirs, tmp_path), normal(rng, (2, 199))
    filled = wave
    if make is dac:  # which leaves it to its feature extractor to fill up the last frame
        extract = transformers.DacFeatureExtractor(hop_length=theirs.config.hop_length)
        filled = np.stack(extract(list(wave), sampling_rate=16000).input_values).reshape(2, -1)
    codes = theirs.encode(reference.tensor(filled)[:, None]).audio_codes
    assert len(codes.unique()) > 4 and decode(codes).shape[1] >= wave.shape[1]
    np.testing.assert_array_equal(model.encode(wave), codes.mT)
    assert model.encode(wave[:, :0]).shape == (2, 0, codes.shape[1])
    assert model.sample_rate == theirs.config.sampling_rate

    vocoder = models.Vocoder(model)
    np.testing.assert_array_equal(vocoder.encode(wave[0]), codes[0].T)
    assert_close(model(codes.mT.numpy()), decode(codes).numpy())
    clips = [codes[0].T, codes[1, :2, :9].T]  # the second leaves out its later codebooks
    assert_close(vocoder(clips), [decode(clip.T[None])[0].numpy() for clip in clips])


def test_qwen3_tts_gives_the_stored_output(tmp_path):
    expected, state = np.load(QWEN / "expected.npz"), load_state(QWEN)
    shutil.copy(QWEN / "config.json", tmp_path)
    with_encoder = state | {"encoder.downsample.conv.weight": np.ones((2, 2, 4), "float32")}
    safetensors.numpy.save_file(with_encoder, tmp_path / "model.safetensors")
    model = models.load(tmp_path)
    assert model.sample_rate == 24000
    assert_close(model(expected["codes"]), expected["wave"])
    with pytest.raises(ValueError, match="Qwen3TTS has no encoder"):
        models.Vocoder(model).encode(np.zeros(99))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2 * TF32), ("bfloat16", 0.05)])
def test_qwen3_tts_on_the_kernels(every_kernel, dtype, tolerance):
    expected, model = np.load(QWEN / "expected.npz"), models.load(QWEN, dtype=dtype)
    assert model.params["decoder.decoder.3.alpha"].dtype == "float32"
    with jax.default_matmul_precision("default"):
        waves = models.Vocoder(model)(list(expected["codes"]))
    assert_close(np.stack(waves), expected["wave"], tolerance)


def load_state(folder):
    return safetensors.numpy.load_file(folder / "model.safetensors")


def as_part(theirs, folder, prefix, config):
    """As one shard of a larger model, whose other shard is not there."""
    state = {prefix + key: value.numpy() for key, value in theirs.state_dict().items()}
    safetensors.numpy.save_file(state, folder / "model-2.safetensors")
    files = {"thinker.w": "model-1.safetensors"} | dict.fromkeys(state, "model-2.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(config.to_json_string())
    return models.load(folder)


def test_code2wav(rng, transformers, tmp_path):
    config = transformers.Qwen3OmniMoeConfig(code2wav_config=dict(CODE2WAV))
    theirs = randomized(rng, transformers.Qwen3OmniMoeCode2Wav(config.code2wav_config))
    model, codes = as_part(theirs, tmp_path, "code2wav.", config), rng.integers(16, size=(2, 9, 3))
    expected = theirs(torch.from_numpy(codes).mT)[:, 0].numpy()
    assert_close(model(codes), expected)
    stream = models.Vocoder(model).stream(np.split(codes[0], [1, 4]))
    assert_close(np.concatenate(list(stream)), expected[0])
    assert_same_bits(reloaded(theirs, tmp_path / "alone").params, model.params)


def test_qwen2_5_omni_s_bigvgan(rng, transformers, tmp_path):
    own = {"bigvgan_config": GENERATOR | {"mel_dim": 8}}
    config = transformers.Qwen2_5OmniConfig(token2wav_config=own)
    theirs = transformers.Qwen2_5OmniToken2WavBigVGANModel(config.token2wav_config.bigvgan_config)
    theirs, mel = randomized(rng, theirs.double()), normal(rng, (2, 9, 8), scale=6) - 4
    model = as_part(theirs, tmp_path, "token2wav.code2wav_bigvgan_model.", config)
    assert model.sample_rate == 24000
    assert_close(jax.jit(model.__call__)(mel), theirs(reference.tensor(mel).mT).numpy(), 1e-4)
    assert_same_bits(reloaded(theirs, tmp_path / "alone").params, model.params)


def speecht5(transformers, rng, normalizes):
    config = transformers.SpeechT5HifiGanConfig(
        **GENERATOR,
        model_in_dim=8,
        normalize_before=normalizes,
        leaky_relu_slope=0.1 + normalizes / 8,
    )
    return randomized(rng, transformers.SpeechT5HifiGan(config))


def test_speecht5_s_hifigan(rng, transformers, tmp_path):
    theirs, mel = speecht5(transformers, rng, True), normal(rng, (30, 8))
    vocoder = models.Vocoder(reloaded(theirs, tmp_path))
    expected = theirs(reference.tensor(mel)).numpy()
    assert_close(vocoder(mel), expected)
    assert_close(np.concatenate(list(vocoder.stream(np.split(mel, 5)))), expected)
    with pytest.raises(ValueError, match="takes only frames"):
        vocoder.encode(np.zeros(999))


def test_the_original_hifigan(rng, transformers, tmp_path):
    """Its file has no suffix, and its weights have their norm apart."""
    theirs, mel = speecht5(transformers, rng, False), normal(rng, (2, 9, 8))
    for layer in theirs.modules():
        if isinstance(layer, torch.nn.Conv1d | torch.nn.ConvTranspose1d):
            torch.nn.utils.parametrizations.weight_norm(layer)
    state = {
        key.replace("upsampler", "ups")
        .replace("parametrizations.weight.original0", "weight_g")
        .replace("parametrizations.weight.original1", "weight_v"): value
        for key, value in theirs.state_dict().items()
        if key not in ("mean", "scale")
    }
    torch.save({"generator": state}, tmp_path / "generator_v1")
    config = GENERATOR | {"resblock": "1", "num_mels": 8, "sampling_rate": 22050}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = models.load(tmp_path)
    assert_close(jax.jit(model.__call__)(mel), theirs(reference.tensor(mel)).detach().numpy())
    bigvgan.save(model, tmp_path / "saved")
    assert_same_bits(models.load(tmp_path / "saved"), model)


def test_a_codec_s_gradients_match_torch_s(rng, transformers, tmp_path):
    theirs, decode = dac(transformers, rng)
    model, codes = reloaded(theirs, tmp_path), rng.integers(16, size=(2, 5, 3))
    theirs.requires_grad_(True)
    decode(torch.from_numpy(codes).mT).square().sum().backward()
    gradient = jax.jit(jax.grad(lambda model: jnp.sum(model(codes) ** 2)))(model)
    expected = {n: p.grad.numpy() for n, p in theirs.named_parameters() if p.grad is not None}
    assert_close({name: gradient.params[name] for name in expected}, expected, 1e-4)


@pytest.mark.parametrize(
    ("config", "millions"),
    [({"model_type": "qwen3_tts_tokenizer_12hz"}, 114), ({"model_type": "dac"}, 77)],
    ids=["qwen3_tts", "dac"],
)
def test_a_model_type_alone_gives_the_published_size(config, millions):
    model = jax.eval_shape(lambda: models.init(jax.random.key(0), config, dtype="bfloat16"))
    assert round(sum(each.size for each in model.params.values()) / 1e6) == millions
    for name, each in model.params.items():
        is_wide = name.startswith("encoder") or "quantizer." in name or name.endswith(("a", "le"))
        assert each.dtype == "bfloat16" or is_wide


def test_a_code_out_of_range_is_never_taken_for_another():
    expected, model = np.load(QWEN / "expected.npz"), models.load(QWEN)
    codes = expected["codes"].copy()
    codes[0, 0, 1] = 32
    wave = model(codes)
    assert np.isnan(wave[0, :48]).all()
    assert_close(wave[1], expected["wave"][1])
    with pytest.raises(ValueError, match=r"codes must be \[B, frames, 4\], got shape \(2, 4, 30\)"):
        model(codes.swapaxes(1, 2))
    with pytest.raises(TypeError, match="integer dtype"):
        model(codes.astype("float32"))


@pytest.mark.parametrize(
    ("config", "error", "message"),
    [
        ({"model_type": "bert"}, ValueError, "model_type is 'bert', describes none of"),
        ({"model_type": "mimi", "pad_mode": "reflect"}, ValueError, "only 'constant' is supported"),
        ({"model_type": "mimi", "rope_scaling": {"rope_type": "yarn"}}, ValueError, "rope_type"),
        ({"model_type": "mimi", "num_hidden_layers": 10**6}, ValueError, "over the limit of 128"),
        ({"model_type": "mimi", "hidden_size": "512"}, TypeError, "hidden_size must be an integer"),
        ({"model_type": "dac", "downsampling_ratios": [999] * 3}, ValueError, "over the limit"),
        ({"model_type": "qwen3_omni_moe", "code2wav_config": 3}, TypeError, "must be a mapping"),
    ],
)
def test_a_bad_config(config, error, message):
    with pytest.raises(error, match=message):
        models.init(jax.random.key(0), config)


def test_weights_that_disagree_with_their_config():
    config = json.loads((QWEN / "config.json").read_text())
    config["decoder_config"]["num_hidden_layers"] = 1
    with pytest.raises(ValueError, match=r"layers\.1\..*which its config has no place for"):
        models.load(QWEN, config=config)
