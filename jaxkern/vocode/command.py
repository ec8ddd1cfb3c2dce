"""Runs the vocoder over the files, and reports on each failure and on the speed."""

import argparse
import os
import sys
import time
from pathlib import Path

import av
from rich.console import Console
from rich.progress import track

from jaxkern.models import bigvgan
from jaxkern.models.bigvgan.checkpoint import read_config
from jaxkern.models.bigvgan.config import Architecture, Config, counts
from jaxkern.vocode.inputs import files_in, read_mel
from jaxkern.vocode.outputs import OutputError, identity, named_file, write_audio

_BAD_FILE = (OSError, TypeError, ValueError, MemoryError, av.FFmpegError)


def run(options: argparse.Namespace) -> int:
    try:
        named = named_file(options.output, options.inputs)
        sources = [file for path in options.inputs for file in files_in(path)]
        generator = bigvgan.load(
            options.model,
            dtype=options.dtype,
            config=options.config and read_config(options.config),
            prefix=options.prefix,
            revision=options.revision,
        )
        rate = _sampling_rate(generator.config)
    except _BAD_FILE as error:
        _report(str(error))
        return 1
    config, vocoder = generator.config, bigvgan.Vocoder(generator)
    del generator  # the vocoder has its own copy of the weights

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
            mel = read_mel(source, config, options.mel_axis, any_scale=options.any_scale)
            start = time.perf_counter()
            wave = vocoder(mel)
            seconds += time.perf_counter() - start
            write_audio(target, wave, rate)
        except OutputError as error:
            _report(str(error))
        except _BAD_FILE as error:
            _report(f"{source}: {getattr(error, 'strerror', None) or error}")
        else:
            protected[identity(target)] = f"that of {source}"
            written, samples = written + 1, samples + len(wave)

    if written:
        seconds -= vocoder.compile_seconds
        print(
            f"Wrote {written} of {len(sources)}: {samples / rate:.1f} s of audio at "
            f"{samples / rate / seconds:,.1f} × real time, after "
            f"{vocoder.compile_seconds:.1f} s of compiling."
        )
    return 0 if written == len(sources) else 1


def _sampling_rate(config: Config) -> int:
    """It is that of the results only if a frame becomes as many samples as it was made from."""
    hop = Architecture(config).hop
    if config.get("hop_size", hop) != hop:
        raise ValueError(
            f"the config's hop_size is {config['hop_size']!r}, but its upsample_rates multiply to "
            f"{hop}, so the audio would play at the wrong speed; correct the config"
        )
    return counts(config, "sampling_rate")[0]


def _report(message: str) -> None:
    print("jaxkern:", *message.splitlines(), file=sys.stderr)
