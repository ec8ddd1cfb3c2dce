"""`jaxkern vocode`, on files as people have them."""

import errno
import json
import os
import re
import signal
import sys
from functools import cache
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
import yaml

from generators import SMALL, random_generator
from jaxkern.__main__ import main
from jaxkern.models import Vocoder, bigvgan, init, load
from support import ROOT, TF32, assert_close, normal, run_python

soundfile = pytest.importorskip("soundfile")  # which shares no code with what the command uses
av = pytest.importorskip("av")

RATE, PCM_16 = SMALL["sampling_rate"], 2**-15


@cache
def generator():
    return random_generator(np.random.default_rng(0), SMALL)


@cache
def vocoder():
    return bigvgan.Vocoder(generator())


@pytest.fixture(autouse=True)
def in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bigvgan.save(generator(), "model")


def vocode(*arguments):
    return main(["vocode", "model", *arguments])


def chirp(rate, seconds=0.03):
    t = np.arange(round(seconds * rate)) / rate
    return np.float32(np.sin(2 * np.pi * (300 + 900 * t / seconds) * t) * np.hanning(len(t)) / 2)


def mel_of(wave, config=SMALL):
    with jax.default_device(jax.devices("cpu")[0]):
        return np.asarray(bigvgan.mel_spectrogram(wave, config))


def assert_holds(path, expected):
    with Path(path).open("rb") as file:
        wave, rate = soundfile.read(file)
    assert (rate, wave.shape) == (RATE, expected.shape)
    np.testing.assert_allclose(wave, expected, atol=PCM_16 + TF32 * abs(expected).max(initial=0))


def test_a_file_goes_in_and_audio_comes_out(tmp_path):
    soundfile.write("mé lodie.wav", chirp(RATE, 2.0003), RATE, "FLOAT")
    arguments = [tmp_path / name for name in ("model", "mé lodie.wav", "new/out.flac")]
    process = run_python("-m", "jaxkern", "vocode", *arguments[:2], "-o", arguments[2])
    assert process.returncode == 0, process.stderr
    assert re.fullmatch(r"Wrote 1 of 1: 2\.0 s of audio at [\d,.]+ × real time.*\n", process.stdout)
    assert soundfile.info("new/out.flac").format == "FLAC"
    assert_holds("new/out.flac", vocoder()(mel_of(chirp(RATE, 2.0003))))


@pytest.mark.gpu
def test_audio_is_read_when_jax_has_only_a_gpu(rng, tmp_path):
    soundfile.write("a.wav", wave := normal(rng, 999, scale=0.2), RATE, "FLOAT")
    model, source, target = (tmp_path / name for name in ("model", "a.wav", "b.wav"))
    process = run_python(
        "-m", "jaxkern", "vocode", model, source, "-o", target, JAX_PLATFORMS="cuda"
    )
    assert process.returncode == 0, process.stderr
    assert_holds(target, vocoder()(mel_of(wave)))


@pytest.mark.parametrize(
    ("name", "subtype", "rate", "gains"),
    [
        ("a.wav", "PCM_16", RATE, [1]),
        ("a.WAV", "PCM_24", 44100, [0.5, 1.5]),
        ("a.wav", "FLOAT", 48000, [2, 0, 1, 1, 1, 1]),
        ("a.flac", "PCM_24", 22000, [1, 1]),
        ("a.aiff", "PCM_16", 6000, [1]),
    ],
)
def test_audio_is_mixed_down_and_resampled(name, subtype, rate, gains):
    from jaxkern.vocode.inputs import Reader

    soundfile.write(name, np.outer(chirp(rate, 0.3), gains), rate, subtype)
    expected = mel_of(chirp(RATE, 0.3))
    mel, _ = Reader(generator(), vocoder(), None, any_scale=False).read(Path(name))
    assert_close(np.exp(mel), np.exp(expected), 2e-3)


@pytest.mark.parametrize(
    ("size", "hop", "lengths"),
    [
        (64, 7, [31499, 31500, 31501]),
        (64, 64, [287999, 288000, 288001]),
        (64, 4, [256, 259, 260]),
        (1024, 4, [600]),
    ],
)
def test_audio_of_any_length_gives_the_frames_of_the_whole(rng, size, hop, lengths):
    config = {**SMALL, "n_fft": size, "hop_size": hop}
    waves = [normal(rng, samples, scale=0.2) for samples in lengths]
    mels = Vocoder(bigvgan.Generator(config, generator().params)).encode(waves)
    assert_close(mels, [mel_of(wave, config) for wave in waves])


def test_codes_from_a_file(capsys):
    folder = ROOT / "tests/data/qwen3_tts_tiny"
    expected = np.load(folder / "expected.npz")
    codes = expected["codes"][0]
    arrays = {"ours": codes, "theirs": codes.T[None], "high": codes + 32, "real": codes / 1}
    for name, array in arrays.items():
        np.save(f"{name}.npy", array)
    soundfile.write("speech.wav", chirp(RATE), RATE)
    assert main(["vocode", str(folder), *sorted(map(str, Path().glob("*.*"))), "-o", "out"]) == 1
    high, real, speech = capsys.readouterr().err.splitlines()
    assert "codes are from 0 to 31" in high and "integers" in real and "no encoder" in speech
    for name in "ours", "theirs":
        wave, rate = soundfile.read(f"out/{name}.wav")
        assert rate == load(folder).sample_rate
        np.testing.assert_allclose(wave, expected["wave"][0], atol=PCM_16 + TF32)


MIMI = {"model_type": "mimi", "num_filters": 2, "hidden_size": 8, "upsample_groups": 8}
MIMI |= {"upsampling_ratios": [5], "num_quantizers": 2, "intermediate_size": 8}
MIMI |= {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
DAC = {"model_type": "dac", "encoder_hidden_size": 2, "decoder_hidden_size": 4}
DAC |= {"downsampling_ratios": [6], "n_codebooks": 2}
ODD_DAC = DAC | {"downsampling_ratios": [2, 5]}  # whose frames of 10 samples decode 2 short


def saved_codec(config):
    sizes = {"sampling_rate": RATE, "codebook_size": 4, "codebook_dim": 4}
    model = init(jax.random.key(0), config | sizes)
    Path("codec").mkdir()
    Path("codec/config.json").write_text(json.dumps(model.config))
    safetensors.numpy.save_file(jax.device_get(model.params), "codec/model.safetensors")
    return model


@pytest.mark.parametrize(
    ("config", "length", "silence"),
    [(MIMI, 233, 0), (DAC, 233, 0), (DAC, 234, 0), (ODD_DAC, 228, 0), (ODD_DAC, 229, 10)],
    ids=["mimi", "dac", "whole frames", "odd stride", "odd stride and a frame more"],
)
def test_audio_goes_through_a_codec_and_keeps_its_length(config, length, silence):
    model = saved_codec(config)
    soundfile.write("a.wav", wave := chirp(RATE)[:length], RATE, "FLOAT")
    assert main(["vocode", "codec", "a.wav", "-o", "b.wav"]) == 0
    codes = model.encode(np.pad(wave, (0, silence))[None])
    expected = np.asarray(model(codes))[0, :length].clip(-1, 1)
    assert len(expected) == length
    assert_holds("b.wav", expected)


def test_a_codec_makes_no_frame_of_an_empty_file(capsys):
    saved_codec(ODD_DAC)
    soundfile.write("a.wav", np.empty(0), RATE)
    assert main(["vocode", "codec", "a.wav", "-o", "b.wav"]) == 1
    assert "too few for one frame" in capsys.readouterr().err


def test_several_inputs_go_to_a_folder(rng):
    mel = normal(rng, (20, 8))
    arrays = {"a b": mel, "[é].v1": np.float64(mel.T), "音": mel.T[None], "-": mel.astype(">f4")}
    arrays[os.fsdecode(b"caf\xe9")] = mel
    for name, array in {**arrays, "one": mel[:1]}.items():
        np.save(f"{name}.npy", array)
    soundfile.write("http:click.wav", chirp(RATE)[:9], RATE)
    inputs = [f"./{path}" for path in Path().glob("*.*")]
    assert vocode("-o", "out.v2", "--", *inputs) == 0
    for name in arrays:
        assert_holds(f"out.v2/{name}.wav", vocoder()(mel))
    lengths = [soundfile.info(f"out.v2/{n}.wav").frames for n in ("one", "http:click")]
    assert lengths == [4, 8]
    assert len(os.listdir("out.v2")) == len(inputs)


def test_each_bad_file_gets_one_line_and_stops_no_other(rng, capsys):
    Path("folder").mkdir()
    Path("bare").mkdir()
    for name in ("good", "folder/good"):
        np.save(name, normal(rng, (20, 8)))
    arrays = {"wide": np.ones((5, 9)), "square": np.ones((8, 8)), "nan": np.full((5, 8), np.nan)}
    arrays["none"] = np.ones((0, 8))
    for name, array in {**arrays, "pickled": np.array([{}]), "words": np.full((5, 8), "a")}.items():
        np.save(name, array)
    soundfile.write("inf.wav", np.full(99, np.inf), RATE, "FLOAT")
    Path("cut.npy").write_bytes(Path("good.npy").read_bytes()[:-9])
    for name in ("[b]text\n.wav", "text.npy"):
        Path(name).write_text("some words, and no audio")
    Path("empty.flac").touch()
    for name, samples in [("silent", 0), ("click", 3)]:
        soundfile.write(f"{name}.wav", chirp(RATE)[:samples], RATE)
    Path("list.wav").write_text("ffconcat version 1.0\nfile inf.wav\n")
    causes = {
        "missing.wav": "No such file",
        "bare": "has no audio files",
        "none.npy": "no frames",
        "silent.wav": "0 samples .* too few for one frame",
        "click.wav": "3 samples .* too few for one frame",
        "list.wav": "Invalid",
        "wide.npy": r"shape \(5, 9\), but the model needs 8 mels",
        "square.npy": "pass --mel-axis",
        "nan.npy": "frame 0 of mel is not finite",
        "pickled.npy": "Object arrays",
        "words.npy": "real numbers",
        "inf.wav": "not finite",
        "cut.npy": "read all data",
        "[b]text\n.wav": "Invalid data",
        "text.npy": "magic string",
        "empty.flac": "Invalid data",
    }
    assert vocode(*causes, "good.npy", "folder/good.npy", "-o", "out") == 1
    out, err = capsys.readouterr()
    causes["folder/good.npy"] = "would replace that of good.npy"
    for line, (name, cause) in zip(err.splitlines(), causes.items(), strict=True):
        assert line.startswith(f"jaxkern: {name}: ".replace("\n", " ")) and re.search(cause, line)
    assert out.startswith("Wrote 1 of 18")
    assert os.listdir("out") == ["good.wav"]
    assert_holds("out/good.wav", vocoder()(np.load("good.npy")))


def test_options(rng):
    np.save("square", mel := normal(rng, (8, 8)))
    Path("model/config.json").rename("other.json")
    options = ["--mel-axis", "first", "--config", "other.json", "--dtype", "float16", "--prefix="]
    assert vocode("square.npy", "-o", "out/", *options) == 0
    assert_close(soundfile.read("out/square.wav")[0], vocoder()(mel.T), 0.01)


def test_no_input_is_replaced(capsys):
    soundfile.write("a.wav", chirp(RATE), RATE)
    soundfile.write("a.flac", chirp(RATE), RATE)
    before = Path("a.wav").read_bytes()
    assert vocode("a.flac", "a.wav", "-o", os.getcwd(), "--overwrite") == 1
    assert capsys.readouterr().err.count("would replace the input a.wav") == 2
    assert Path("a.wav").read_bytes() == before


def test_a_file_that_was_not_named_is_replaced_only_with_overwrite(rng, capsys):
    Path("data").mkdir()
    np.save("data/utt1", mel := normal(rng, (20, 8)))
    Path("data/utt1.wav").write_text("the recording")
    assert vocode("data/utt1.npy", "-o", "data") == 1
    assert "would replace data/utt1.wav; pass --overwrite" in capsys.readouterr().err
    assert Path("data/utt1.wav").read_text() == "the recording"
    for output in (["data", "--overwrite"], ["data/utt1.wav"]):
        Path("data/utt1.wav").write_text("the recording")
        assert vocode("data/utt1.npy", "-o", *output) == 0
        assert_holds("data/utt1.wav", vocoder()(mel))


def test_a_folder_as_input(rng):
    for folder in ("audio", "mels"):
        Path(folder).mkdir()
        Path(folder, "notes.txt").write_text("no audio")
        np.save(f"{folder}/c", mel := normal(rng, (20, 8)))
    for name in ("a.wav", "b.FLAC", "._a.wav"):
        soundfile.write(f"audio/{name}", chirp(RATE), RATE)
    assert vocode("audio", "mels", "-o", "out") == 0
    assert sorted(os.listdir("out")) == ["a.wav", "b.wav", "c.wav"]
    assert_holds("out/c.wav", vocoder()(mel))


def test_a_folder_with_a_dot_in_its_name(rng):
    np.save("a", normal(rng, (20, 8)))
    assert vocode("a.npy", "-o", "exp_v1.2") == 0
    assert os.listdir("exp_v1.2") == ["a.wav"]


@pytest.mark.parametrize(
    ("convert", "scale"),
    [
        (np.exp, "no logarithm"),
        (lambda mel: mel * 20 / np.log(10), "decibels"),
        (lambda mel: np.maximum((mel - mel.max()) * 20 / np.log(10), -80), "decibels"),
    ],
)
def test_frames_on_another_scale(capsys, convert, scale):
    np.save("right", mel := mel_of(chirp(RATE)))
    np.save("wrong", convert(mel))
    assert vocode("right.npy", "wrong.npy", "-o", "out") == 1
    assert re.search(f"wrong.npy: .*{scale}.*natural logarithm", capsys.readouterr().err)
    assert os.listdir("out") == ["right.wav"]
    assert vocode("wrong.npy", "-o", "out", "--any-scale") == 0


def test_a_hop_that_disagrees_with_the_rates(capsys):
    Path("model/config.json").write_text(json.dumps({**SMALL, "hop_size": 5}))
    assert vocode("a.npy", "-o", "a.wav") == 1
    assert re.search("hop_size is 5, but its upsample_rates multiply to 4", capsys.readouterr().err)


def test_a_config_in_yaml(rng):
    np.save("a", mel := normal(rng, (20, 8)))
    Path("model/config.json").unlink()
    Path("vocoder.yml").write_text(f"# A comment\n{yaml.safe_dump(SMALL)}")
    assert vocode("a.npy", "-o", "a.wav", "--config", "vocoder.yml") == 0
    assert_holds("a.wav", vocoder()(mel))


def test_a_model_with_two_channels(rng):
    bigvgan.save(stereo := random_generator(rng, {**SMALL, "out_channels": 2}), "model")
    np.save("a", mel := normal(rng, (20, 8)))
    assert vocode("a.npy", "-o", "a.wav") == 0
    assert soundfile.info("a.wav").channels == 2
    assert_holds("a.wav", np.asarray(stereo(mel[None])[0]))


def test_a_model_that_overflows_writes_no_file(rng, capsys):
    params = {**generator().params, "activation_post.act.beta": np.full(4, -13, np.float32)}
    bigvgan.save(bigvgan.Generator(SMALL, params), "model")
    np.save("a", normal(rng, (20, 8)))
    assert vocode("a.npy", "-o", "a.wav", "--dtype", "float16") == 1
    assert re.search("overflows float16.*bfloat16", capsys.readouterr().err)
    assert not Path("a.wav").exists()


@pytest.mark.parametrize("step", ["decode", "encode", "write"])
def test_ctrl_c_changes_no_file(monkeypatch, step):
    def interrupted(f):
        def call(*arguments, **options):
            result = f(*arguments, **options)
            signal.raise_signal(signal.SIGINT)
            return result

        return call

    soundfile.write("a.wav", chirp(RATE), RATE)
    Path("out.wav").write_text("earlier")
    place = {"decode": (av, "AudioResampler"), "encode": (av, "Codec")}.get(step)
    place = place or (Path, "write_bytes")
    monkeypatch.setattr(*place, interrupted(getattr(*place)))
    assert vocode("a.wav", "-o", "out.wav") == 130
    assert sorted(os.listdir()) == ["a.wav", "model", "out.wav"]
    assert Path("out.wav").read_text() == "earlier"


def test_an_output_that_cannot_be_made_is_named(rng, capsys):
    np.save("a", normal(rng, (20, 8)))
    os.mkfifo("pipe.wav")
    for output, cause in [("a.npy/out.wav", "File exists"), ("pipe.wav", "not a regular file")]:
        assert vocode("a.npy", "-o", output) == 1
        assert re.fullmatch(f"jaxkern: cannot write {output}: .*{cause}\n", capsys.readouterr().err)


def test_a_full_disk_leaves_the_earlier_output(monkeypatch, capsys):
    def half(path, data):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device", str(path))

    np.save("a", np.ones((5, 8)))
    Path("out.wav").write_text("earlier")
    monkeypatch.setattr(Path, "write_bytes", half)
    assert vocode("a.npy", "-o", "out.wav") == 1
    assert capsys.readouterr().err == "jaxkern: cannot write out.wav: No space left on device\n"
    assert sorted(os.listdir()) == ["a.npy", "model", "out.wav"]
    assert Path("out.wav").read_text() == "earlier"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nowhere a.npy -o a.wav", "no file or folder nowhere"),
        ("model a.npy -o a.m4a", r"cannot write \.m4a"),
        *(
            (f"model a.npy -o a.{end}", r"only \.wav, \.flac")
            for end in ("wve", "xi", "sds", "sd2")
        ),
        ("model a.npy -o -", "cannot write to '-'"),
        ("model . -o a.wav", "must be a folder"),
        ("model a.npy -o a.wav --revision v1", "is for a Hub id"),
        ("model a.npy b.npy -o a.wav", "must be a folder"),
        ("model a.npy -o a.wav --config no.json", "there is no no.json"),
        ("model a.npy -o a.wav --prefix x", "pass prefix=''"),
    ],
)
def test_a_bad_argument_gets_one_line(capsys, arguments, message):
    assert main(["vocode", *arguments.split()]) == 1
    assert re.fullmatch(f"jaxkern: .*{message}.*\n", capsys.readouterr().err)


def test_without_the_audio_extra(monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "jaxkern.vocode.command", raising=False)
    monkeypatch.setitem(sys.modules, "av", None)
    assert vocode("a.wav", "-o", "b.wav") == 1
    assert "audio extra" in capsys.readouterr().err
