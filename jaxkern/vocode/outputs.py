"""Names the output files, and writes them."""

import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxkern.vocode.audio import FORMATS, encode

_FILE_SUFFIX = re.compile(r"\.(?!v\d)[a-z][a-z\d]{1,3}")  # and not that of exp_v1.2 or out.v2


def named_file(output: str, inputs: Sequence[Path]) -> Path | None:
    """`output` if it names a file, or None if it is a folder."""
    path, is_single = Path(output), len(inputs) == 1 and not inputs[0].is_dir()
    if output in ("", "-"):
        raise ValueError(
            f"cannot write to {output!r}; give -o a file, such as out.wav, or a folder"
        )
    if output.endswith(os.sep) or path.is_dir():
        return None
    suffix = path.suffix.lower()
    if is_single and suffix in FORMATS:
        return path
    if is_single and _FILE_SUFFIX.fullmatch(suffix):
        raise ValueError(
            f"cannot write {path.suffix} files, only {', '.join(FORMATS)}. If {output} is a "
            f"folder, end it with {os.sep}"
        )
    if suffix in FORMATS or path.exists():
        raise ValueError(f"{output} is named as a file, but must be a folder")
    return None


def identity(path: Path) -> tuple[int, int] | None:
    """The same for all names of a file, whatever the links and the file system's case rules."""
    return ((status := path.stat()).st_dev, status.st_ino) if os.path.exists(path) else None


class OutputError(Exception):
    """Its message names the output, and the input is not to blame."""


def write_audio(path: Path, wave: np.ndarray, rate: int) -> None:
    """The file appears whole or not at all."""
    try:
        if os.path.exists(path) and not path.is_file():
            raise ValueError("it is not a regular file")
        data = encode(wave, rate, FORMATS[path.suffix.lower()])
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".jaxkern-", dir=path.parent) as drafts:
            (draft := Path(drafts, "draft")).write_bytes(data)
            draft.replace(path)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise OutputError(f"cannot write {path}: {cause}") from error
