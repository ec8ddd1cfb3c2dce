"""Replaces two files of a folder as one, whatever other processes do and however this one ends.

A writer holds the folder's lock, drafts the weights and then the config, and renames them in the
same order. The first rename commits both: from then on, a config's draft with no draft of weights
beside it is the current config.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def _draft(path: Path) -> Path:
    return path.with_name(f".{path.name}.draft")


@contextmanager
def _locked(folder: Path, mode: int) -> Iterator[None]:
    """The lock is on the folder itself, so it leaves no file and needs no right to write."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, mode)
        yield
    finally:
        os.close(descriptor)


def _is_committed(weights: Path, config: Path) -> bool:
    return _draft(config).exists() and not _draft(weights).exists()


def _settle(weights: Path, config: Path) -> None:
    """Finishes a write that has committed, and undoes any other."""
    if _is_committed(weights, config):
        _draft(config).replace(config)
    _draft(config).unlink(missing_ok=True)
    _draft(weights).unlink(missing_ok=True)


@contextmanager
def reading(weights: Path, config: Path) -> Iterator[Path]:
    """Keeps writers out, and gives the path of the config that goes with `weights`."""
    with _locked(config.parent, fcntl.LOCK_SH):
        yield _draft(config) if _is_committed(weights, config) else config


def write(weights: Path, weights_data: bytes, config: Path, config_data: bytes) -> None:
    config.parent.mkdir(parents=True, exist_ok=True)
    with _locked(config.parent, fcntl.LOCK_EX):
        _settle(weights, config)
        try:
            for path, data in ((weights, weights_data), (config, config_data)):
                with _draft(path).open("wb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
            _draft(weights).replace(weights)
        finally:
            _settle(weights, config)
