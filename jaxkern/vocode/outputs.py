"""Names the output files, and writes them."""

import io
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import soundfile

_BLOCK = 1 << 16  # in samples. libsndfile's Vorbis encoder keeps all of one write on the stack.


def destinations(inputs: Sequence[Path], output: str) -> list[Path]:
    """`output` is a file if it is named like one, and otherwise a folder."""
    path = Path(output)
    is_folder = output.endswith(os.sep) or path.is_dir() or not path.suffix
    is_audio = not is_folder and _format(path) in soundfile.available_formats()
    if len(inputs) == 1 and not is_folder:
        if not is_audio:
            raise ValueError(f"cannot write {path.suffix} files; try .wav or .flac")
        return [path]
    if is_audio or path.is_file():
        raise ValueError(f"{output} is named as a file, but must be a folder")
    return [path / f"{source.stem}.wav" for source in inputs]


def identity(path: Path) -> tuple[int, int] | None:
    """The same for all names of a file, whatever the links and the file system's case rules."""
    return ((status := path.stat()).st_dev, status.st_ino) if os.path.exists(path) else None


def write_audio(path: Path, wave: np.ndarray, rate: int) -> None:
    """The file appears whole or not at all."""
    encoded = io.BytesIO()
    with soundfile.SoundFile(encoded, "w", rate, 1, format=_format(path)) as file:
        for start in range(0, len(wave), _BLOCK):
            file.write(wave[start : start + _BLOCK])
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".jaxkern-", dir=path.parent) as drafts:
        (draft := Path(drafts, "draft")).write_bytes(encoded.getbuffer())
        draft.replace(path)


def _format(path: Path) -> str:
    return path.suffix[1:].upper()
