"""Runs the vocoder over the files, and reports on each failure and on the speed."""

import argparse
import sys
import time
from pathlib import Path

import soundfile
from rich.console import Console
from rich.progress import track

from jaxkern.models import bigvgan
from jaxkern.models.bigvgan.checkpoint import read_config
from jaxkern.models.bigvgan.config import counts
from jaxkern.vocode.inputs import read_mel
from jaxkern.vocode.outputs import destinations, identity, write_audio

_BAD_FILE = (OSError, TypeError, ValueError, MemoryError, soundfile.SoundFileError)


def run(options: argparse.Namespace) -> int:
    try:
        targets = destinations(options.inputs, options.output)
        config = options.config and read_config(options.config)
        generator = bigvgan.load(
            options.model, dtype=options.dtype, config=config, prefix=options.prefix
        )
        (rate,) = counts(generator.config, "sampling_rate")
    except _BAD_FILE as error:
        _report(error)
        return 1
    config, vocoder = generator.config, bigvgan.Vocoder(generator)
    del generator  # the vocoder has its own copy of the weights

    protected = {identity(path): f"the input {path}" for path in options.inputs}
    written, samples, seconds = 0, 0, 0.0
    console, jobs = Console(stderr=True), list(zip(options.inputs, targets, strict=True))
    for source, target in track(
        jobs, "Vocoding", console=console, transient=True, disable=not console.is_terminal
    ):
        try:
            if (existing := identity(target)) and existing in protected:
                raise ValueError(f"its result would replace {protected[existing]}; use another -o")
            mel = read_mel(source, config, options.mel_axis)
            start = time.perf_counter()
            wave = vocoder(mel)
            seconds += time.perf_counter() - start
            write_audio(target, wave, rate)
        except _BAD_FILE as error:
            _report(error, source)
        else:
            protected[identity(target)] = f"that of {source}"
            written, samples = written + 1, samples + len(wave)

    if written:
        seconds -= vocoder.compile_seconds
        print(
            f"Wrote {written} of {len(jobs)}: {samples / rate:.1f} s of audio at "
            f"{samples / rate / seconds:,.1f} × real time, after "
            f"{vocoder.compile_seconds:.1f} s of compiling."
        )
    return 0 if written == len(jobs) else 1


def _report(error: Exception, source: Path | None = None) -> None:
    # libsndfile's full message shows the open file's repr.
    cause = error.error_string if isinstance(error, soundfile.LibsndfileError) else error
    message = f"{source}: {cause}" if source else str(cause)
    print("jaxkern:", *message.splitlines(), file=sys.stderr)
