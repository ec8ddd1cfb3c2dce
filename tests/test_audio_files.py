"""Audio is decoded whole however it was written, and encoded at the right rate and level."""

import io
import os
import threading
from pathlib import Path

import numpy as np
import pytest

av = pytest.importorskip("av")
soundfile = pytest.importorskip("soundfile")  # which shares no code with PyAV

from jaxkern.vocode.audio import FORMATS, decode, encode  # noqa: E402

RATE = 24000


def tone(rate=RATE, seconds=2):
    """Its second half has no noise, so a variable rate spends far fewer bits there."""
    t = np.arange(seconds * rate) / rate
    noise = np.random.default_rng(0).standard_normal(len(t)) * (t < seconds / 2)
    return np.float32(0.5 * np.sin(2 * np.pi * 440 * t) + 0.05 * noise)


class Pipe(io.BytesIO):
    """A muxer cannot go back to write the length."""

    def seekable(self):
        return False


def written(
    container, codec, *, rate=RATE, layout="mono", kind=io.BytesIO, codec_options=None, **options
):
    with av.open(file := kind(), "w", container, options) as output:
        stream = output.add_stream(codec, rate, codec_options, layout=layout)
        frame = av.AudioFrame.from_ndarray(tone(rate)[None], "flt", "mono")
        frame.rate = rate
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def wav_of_size_0():
    data = bytearray(written("wav", "pcm_s16le"))
    for start in (4, data.index(b"data") + 4):
        data[start : start + 4] = bytes(4)
    return data


def wav_with_latin_1_tags():
    data = written("wav", "pcm_s16le")
    assert b"Lavf" in data  # the encoder's name
    return data.replace(b"Lavf", "café".encode("latin-1"))


def bare_mp3(**options):
    variable = {"flags": "+qscale", "global_quality": "236"}
    options |= {"write_xing": "0", "id3v2_version": "0"}
    return written("mp3", "libmp3lame", codec_options=variable, **options)


def vorbis():
    soundfile.write(file := io.BytesIO(), tone(), RATE, format="OGG")
    return file.getvalue()


# Each has the number of tones in it.
FILES = {
    "a variable-rate MP3 with no Xing header": (bare_mp3, 1),
    "joined MP3s": (lambda: 2 * written("mp3", "libmp3lame", id3v2_version="0"), 2),
    "joined MP3s of two rates": (lambda: bare_mp3() + bare_mp3(rate=44100), 2),
    "a chained Ogg Vorbis": (lambda: vorbis() + vorbis(), 2),
    "a chained Ogg Opus": (lambda: written("ogg", "libopus") + written("ogg", "libopus"), 2),
    "a WAV of size 0": (wav_of_size_0, 1),
    "tags that are not UTF-8": (wav_with_latin_1_tags, 1),
    "a WAV from a pipe": (lambda: written("wav", "pcm_s16le", kind=Pipe), 1),
    "a FLAC from a pipe": (lambda: written("flac", "flac", kind=Pipe), 1),
    "m4a": (lambda: written("ipod", "aac"), 1),
    "webm": (lambda: written("webm", "libopus"), 1),
}


def assert_has_tones(wave, count):
    """A lossy codec adds up to a tenth of a second to each."""
    assert 0.999 <= len(wave) / (count * len(tone())) < 1.05
    assert wave[-RATE // 2 : -RATE // 4].std() == pytest.approx(0.5**1.5, rel=0.06)


@pytest.mark.parametrize("name", FILES)
def test_all_of_a_file_is_decoded(tmp_path, name):
    make, count = FILES[name]
    (path := tmp_path / "audio").write_bytes(make())
    assert_has_tones(decode(path, RATE), count)


def test_what_cannot_be_decoded_midway_is_an_error(tmp_path):
    (path := tmp_path / "tagged twice.mp3").write_bytes(2 * written("mp3", "libmp3lame"))
    with pytest.raises(av.InvalidDataError):
        decode(path, RATE)


def test_a_fifo_of_a_format_whose_index_comes_last(tmp_path):
    os.mkfifo(path := tmp_path / "fifo")
    threading.Thread(target=path.write_bytes, args=[written("ipod", "aac")], daemon=True).start()
    assert_has_tones(decode(path, RATE), 1)


def test_the_pipe_that_a_shell_gives():
    reading, writing = os.pipe()
    with open(reading, "rb"):
        with open(writing, "wb") as file:
            file.write(bare_mp3())
        assert_has_tones(decode(Path(f"/dev/fd/{reading}"), RATE), 1)


@pytest.mark.parametrize("rate", [RATE, 22050, 96000])
@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize("suffix", FORMATS)
def test_each_format_keeps_the_pitch_the_level_and_the_length(suffix, channels, rate):
    wave = np.outer(tone(rate, 4), [1, 0.5][:channels])
    data = encode(wave if channels > 1 else wave[:, 0], rate, FORMATS[suffix])
    read, stored_rate = soundfile.read(io.BytesIO(data), always_2d=True)
    if suffix in (".wav", ".flac", ".aiff", ".aif"):
        assert stored_rate == rate
        np.testing.assert_allclose(read, wave, atol=2**-15)
    # At up to 24 kHz, PyAV 19 does not tell readers to skip an MP3 decoder's own delay.
    delay = 529 if suffix == ".mp3" and stored_rate <= 24000 and av.__version__ >= "19" else 0
    assert 4 - 2e-3 < len(read) / stored_rate < 4 + 2e-3 + delay / stored_rate
    second = read[-stored_rate:]
    assert np.argmax(abs(np.fft.rfft(second[:, 0]))) == 440
    assert second.std(0) == pytest.approx(wave[-rate:].std(0), rel=0.06)


def test_samples_past_full_scale_do_not_wrap_around():
    data = encode(np.float32([1, 1.5, -1.5]), RATE, FORMATS[".wav"])
    assert soundfile.read(io.BytesIO(data), dtype="int16")[0].tolist() == [32767, 32767, -32768]
