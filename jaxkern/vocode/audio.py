"""Decodes and encodes audio, with PyAV."""

import io
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np


class Format(NamedTuple):
    """FFmpeg's names."""

    container: str
    codec: str


FORMATS = {
    ".wav": Format("wav", "pcm_s16le"),
    ".flac": Format("flac", "flac"),
    **dict.fromkeys([".aiff", ".aif"], Format("aiff", "pcm_s16be")),
    ".mp3": Format("mp3", "libmp3lame"),
    **dict.fromkeys([".ogg", ".opus"], Format("ogg", "libopus")),
}
_BLOCK = 1 << 16  # samples that are encoded at once
# Before version 19, PyAV refuses a file whose tags are not UTF-8 unless it is told otherwise.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__ < "19" else {}


def decode(path: Path, rate: int) -> np.ndarray:
    """`[samples]` at that rate, as the mean of the channels."""
    pieces = [np.empty(0, np.float32)]
    source = io.BytesIO(path.read_bytes())  # in which FFmpeg can seek, as it cannot in a pipe
    options = {"protocol_whitelist": ""}  # or a playlist could send it to other files and hosts
    with av.open(source, "r", options=options, **_ANY_TAGS) as container:
        if not container.streams.audio:
            raise ValueError("it has no audio")
        # Files that were joined may change their rate or their channels midway.
        decoded = container.decode(audio=0)
        for _, frames in groupby(decoded, lambda f: (f.rate, f.layout.name, f.format.name)):
            resampler = av.AudioResampler("flt", rate=rate)
            for frame in chain(frames, [None]):
                for piece in resampler.resample(frame):
                    pieces.append(piece.to_ndarray().reshape(piece.samples, -1).mean(1))
    return np.concatenate(pieces)


def encode(wave: np.ndarray, rate: int, format: Format) -> memoryview:
    """`wave` is `[samples]` or `[samples, channels]`. A codec that lacks its rate gets the next."""
    wave, encoded = wave.reshape(len(wave), -1), io.BytesIO()
    layout, rates = f"{wave.shape[1]}c", av.Codec(format.codec, "w").audio_rates or [rate]
    stored_rate = min((each for each in rates if each >= rate), default=max(rates))
    options = {"rf64": "auto"} if format.container == "wav" else {}  # past 4 GiB
    with av.open(encoded, "w", format.container, options) as container:
        stream: Any = container.add_stream(format.codec, stored_rate, layout=layout)
        for start in range(0, len(wave), _BLOCK):
            block = np.float32(wave[start : start + _BLOCK]).reshape(1, -1)
            frame = av.AudioFrame.from_ndarray(block, "flt", layout)
            frame.rate, frame.pts = rate, start
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return encoded.getbuffer()
