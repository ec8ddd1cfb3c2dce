"""The convolutions and features of real speech models, against onnxruntime and transformers.

Weights, inputs and results are kept in pytest's cache, so only the first run needs the Hub.
"""

import json
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import torch_reference as reference
from jaxkern import conv1d, mel_filters, snake_conv1d, spectrogram
from jaxkern.models import bigvgan
from support import (
    FUSES,
    PLATFORM,
    TF32,
    assert_close,
    count_calls,
    kernels_in,
    normal,
    passes_over_signals,
)

pytestmark = [pytest.mark.weights, pytest.mark.xdist_group("weights")]
torch = reference.torch

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PIPER = {
    "num_mels": 192,
    "upsample_initial_channel": 256,
    "upsample_rates": [8, 8, 4],
    "upsample_kernel_sizes": [16, 16, 8],
    "resblock": "2",
    "resblock_kernel_sizes": [3, 5, 7],
    "resblock_dilation_sizes": [[1, 2], [2, 6], [3, 12]],
    "use_bias_at_final": False,
}
PHONEMES = "^h_ə_l_o_ʊ_$"
KOKORO_HELLO = np.int64([[0, 50, 83, 54, 156, 57, 135, 0]])
CHIRP = np.sin(np.linspace(0, 70, 4000) ** 2, dtype=np.float32) / 2


def record_piper():
    """The decoder's input is the latent frames of one spoken word."""
    hub, onnx, runtime = map(pytest.importorskip, ("huggingface_hub", "onnx", "onnxruntime"))
    download = partial(hub.hf_hub_download, "rhasspy/piper-voices")
    model = onnx.load(download(VOICE))
    ids = json.loads(Path(download(f"{VOICE}.json")).read_bytes())["phoneme_id_map"]
    first = next(node for node in model.graph.node if node.name == "/dec/conv_pre/Conv")
    model.graph.output.add(name=first.input[0])
    feeds = {
        "input": np.int64([[ids[phoneme][0] for phoneme in PHONEMES]]),
        "input_lengths": np.int64([len(PHONEMES)]),
        "scales": np.float32([0, 1, 0]),  # no noise
    }
    wave, latent = runtime.InferenceSession(model.SerializeToString()).run(None, feeds)
    weights = {
        tensor.name.removeprefix("dec."): onnx.numpy_helper.to_array(tensor)
        for tensor in model.graph.initializer
        if tensor.name.startswith("dec.")
    }
    return {"x": latent, "y": wave.reshape(1, 1, -1), **weights}


def piper(x, weights, precision=None, implementation=None):
    with jax.default_matmul_precision(precision):
        generator = bigvgan.Generator(PIPER, weights)
        return generator(x, implementation=implementation)[..., None]


def record_torch(module, x):
    weights = {name: value.float().numpy() for name, value in module.state_dict().items()}
    with torch.no_grad():
        return {"x": x, "y": module.double()(reference.tensor(x)).numpy(), **weights}


def record_whisper():
    transformers, name = pytest.importorskip("transformers"), "openai/whisper-tiny"
    encoder = transformers.AutoModel.from_pretrained(name).encoder
    front = torch.nn.Sequential(encoder.conv1, torch.nn.GELU(), encoder.conv2, torch.nn.GELU())
    audio, window = transformers.audio_utils, np.hanning(401)[:-1]
    filters = transformers.AutoFeatureExtractor.from_pretrained(name).mel_filters
    logs = audio.spectrogram(CHIRP, window, 400, 160, power=2, mel_filters=filters, log_mel="log10")
    return record_torch(front, np.float32(logs.clip(logs.max() - 8)[None] / 4 + 1))


def whisper(x, weights, **options):
    for name, stride in (("0", 1), ("2", 2)):
        kernel, bias = weights[f"{name}.weight"].T, weights[f"{name}.bias"]
        x = conv1d(x, kernel, bias=bias, activation="gelu_erf", stride=stride, padding=1, **options)
    return x


def record_wav2vec2():
    model = pytest.importorskip("transformers").AutoModel.from_pretrained(
        "facebook/wav2vec2-base-960h"
    )
    return record_torch(
        torch.nn.Sequential(*model.feature_extractor.conv_layers), CHIRP[None, None]
    )


def wav2vec2(x, weights, **options):
    conv = partial(conv1d, padding="VALID", **options)
    x = jax.nn.standardize(conv(x, weights["0.conv.weight"].T, stride=5), axis=1)
    x = x * weights["0.layer_norm.weight"] + weights["0.layer_norm.bias"]
    x = jax.nn.gelu(x, approximate=False)
    for layer in range(1, 7):
        x = conv(x, weights[f"{layer}.conv.weight"].T, stride=2, activation="gelu_erf")
    return x


def record_kokoro():
    """A residual block of the last stage, on the middle of a word in a random voice."""
    hub, onnx, runtime = map(pytest.importorskip, ("huggingface_hub", "onnx", "onnxruntime"))
    model = onnx.load(hub.hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"))
    nodes = {node.name.partition("/generator/resblocks.3/")[2]: node for node in model.graph.node}
    x, style = nodes["adain1.0/Sub"].input[0], nodes["adain1.0/fc/Gemm"].input[0]
    wanted = {"y": nodes["Add_8"].output[0]}
    for layer in (f"{side}.{index}" for side in (1, 2) for index in range(3)):
        wanted[f"style{layer}"] = nodes[f"adain{layer}/fc/Gemm"].output[0]
        wanted[f"weight{layer}"], wanted[f"bias{layer}"] = nodes[f"convs{layer}/Conv"].input[1:]
        wanted[f"alpha{layer}"] = f"decoder.decoder.generator.resblocks.3.alpha{layer}"
    for name in (x, style, *wanted.values()):
        model.graph.output.append(onnx.helper.make_tensor_value_info(name, 1, None))

    def run(model, names, feeds):
        return runtime.InferenceSession(model.SerializeToString()).run(names, feeds)

    voice = normal(np.random.default_rng(0), (1, 256), scale=0.1)
    feeds = {"input_ids": KOKORO_HELLO, "style": voice, "speed": np.float32([1])}
    signal, styles = run(model, [x, style], feeds)
    feeds = {x: signal[..., signal.shape[2] // 2 :][..., :61].copy(), style: styles}
    block = onnx.utils.Extractor(model).extract_model([x, style], list(wanted.values()))
    return {"x": feeds[x], **dict(zip(wanted, run(block, None, feeds), strict=True))}


def kokoro(x, weights, **options):
    def conv(x, layer, **more):
        gain, shift = jnp.split(weights[f"style{layer}"], 2, 1)
        x = (1 + gain) * jax.nn.standardize(x, 1, algorithm="stable") + shift
        alpha, kernel, bias = (weights[f"{name}{layer}"] for name in ("alpha", "weight", "bias"))
        return snake_conv1d(x, alpha, None, kernel.T, bias=bias, **more, **options)

    for index, dilation in enumerate((1, 3, 5)):
        x = conv(conv(x, f"1.{index}", dilation=dilation), f"2.{index}", residual=x)
    return x


MODELS = {
    piper: record_piper,
    whisper: record_whisper,
    wav2vec2: record_wav2vec2,
    kokoro: record_kokoro,
}


@pytest.fixture
def recording(pytestconfig, model):
    """The input `x` and the result `y`, with channels first, and the weights."""
    file = pytestconfig.cache.mkdir("speech") / f"{model.__name__}.npz"
    if not file.exists():
        try:
            np.savez(draft := file.with_suffix(".draft.npz"), **MODELS[model]())
        except OSError as error:
            pytest.skip(f"cannot download {model.__name__}: {error}")
        draft.replace(file)
    with np.load(file) as stored:
        return dict(stored)


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.__name__)
@pytest.mark.parametrize("implementation", ["ffi", "xla"])
def test_the_result(every_kernel, recording, model, implementation):
    x, y = recording.pop("x").mT, recording.pop("y").mT
    is_kernel = implementation == "ffi"
    f = partial(model, implementation=implementation, precision=None if is_kernel else "highest")
    compiled = jax.jit(f).lower(x, recording).compile()
    kernel = "snake_conv1d" if model is kokoro else "conv1d"
    assert kernels_in(compiled) - {"move_taps"} == ({kernel} if is_kernel else set())
    assert_close(compiled(x, recording), y, TF32 if is_kernel and PLATFORM == "cuda" else 2e-5)


@pytest.mark.skipif(not FUSES, reason="needs the Hopper kernels")
@pytest.mark.default_flags
@pytest.mark.parametrize("model", [piper], ids=["piper"])
def test_xla_makes_no_pass_between_the_kernels(every_kernel, recording, model):
    """With so many frames, every signal is larger than any weight."""
    x = jax.ShapeDtypeStruct((1, 8192, recording.pop("x").shape[1]), jnp.float32)
    del recording["y"]
    compiled = jax.jit(partial(model, implementation="ffi")).lower(x, recording).compile()
    assert count_calls(compiled) == {"conv1d": 23, "move_taps": 1}
    # A CPU copies the wave, after the last kernel.
    assert not [line for line in passes_over_signals(compiled, x.size) if "ROOT" not in line]


@pytest.mark.parametrize("model", [piper], ids=["piper"])
@pytest.mark.parametrize("implementation", ["ffi", "xla"])
@pytest.mark.parametrize("mels", [80, 128])
def test_whisper_s_features_of_a_spoken_word(every_kernel, recording, mels, implementation):
    extractor = pytest.importorskip("transformers").WhisperFeatureExtractor(mels, chunk_length=2)
    speech = recording["y"].ravel()
    torch.set_default_dtype(torch.float32)  # in which it makes its window
    try:
        expected = extractor(speech, sampling_rate=16000).input_features[0].T
    finally:
        torch.set_default_dtype(torch.float64)

    wave, filters = np.pad(speech, (0, 32000 - len(speech))), mel_filters(16000, 400, mels)
    options = {"power": 2, "log_floor": 1e-10, "implementation": implementation}
    logs = spectrogram(wave, 400, 160, filters=filters, **options)[:-1] / np.log(10)
    assert_close(jnp.maximum(logs, logs.max() - 8) / 4 + 1, expected, 1e-4)
