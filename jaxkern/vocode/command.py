"""Runs the vocoder over the files, and reports on each failure and on the speed."""

import argparse
import os
import sys
import time
from pathlib import Path
from typing import Any

import av
from rich.console import Console
from rich.progress import track

from jaxkern import models
from jaxkern.models.config import read_config
from jaxkern.vocode.inputs import Reader, files_in
from jaxkern.vocode.outputs import OutputError, identity, named_file, write_audio

_BAD_FILE = (OSError, TypeError, ValueError, MemoryError, av.FFmpegError)


def run(options: argparse.Namespace) -> int:
    try:
        named = named_file(options.output, options.inputs)
        sources = [file for path in options.inputs for file in files_in(path)]
        model = models.load(
            options.model,
            dtype=options.dtype,
            config=options.config and read_config(options.config),
            prefix=options.prefix,
            revision=options.revision,
        )
        rate: Any = model.sample_rate
    except _BAD_FILE as error:
        _report(str(error))
        return 1
    vocoder = models.Vocoder(model)
    reader = Reader(model, vocoder, options.mel_axis, any_scale=options.any_scale)
    del model  # the vocoder has its own copy of the weights

    protected = {identity(path): f"the input {path}" for path in sources}
    written, samples, seconds = 0, 0, 0.0
    console = Console(stderr=True)
    for source in track(
        sources, "Vocoding", console=console, transient=True, disable=not console.is_terminal
    ):
        target = named or Path(options.output, f"{source.stem}.wav")
        try:
            if (existing := identity(target)) and existing in protected:
                raise ValueError(f"its result would replace {protected[existing]}; use another -o")
            if os.path.lexists(target) and not (named or options.overwrite):
                raise ValueError(f"its result would replace {target}; pass --overwrite to allow it")
            frames, length = reader.read(source)
            start = time.perf_counter() - vocoder.compile_seconds
            wave = vocoder(frames)[:length]
            seconds += time.perf_counter() - vocoder.compile_seconds - start
            write_audio(target, wave, rate)
        except OutputError as error:
            _report(str(error))
        except _BAD_FILE as error:
            _report(f"{source}: {getattr(error, 'strerror', None) or error}")
        else:
            protected[identity(target)] = f"that of {source}"
            written, samples = written + 1, samples + len(wave)

    if written:
        print(
            f"Wrote {written} of {len(sources)}: {samples / rate:.1f} s of audio at "
            f"{samples / rate / seconds:,.1f} × real time, after "
            f"{vocoder.compile_seconds:.1f} s of compiling."
        )
    return 0 if written == len(sources) else 1


def _report(message: str) -> None:
    print("jaxkern:", *message.splitlines(), file=sys.stderr)
