"""The index of a checkpoint in several files, such as `model.safetensors.index.json`."""

import json
from pathlib import Path

from jaxkern.models.checkpoint.keys import without_prefix

INDEX_SUFFIX = ".index.json"


def read_index(path: Path) -> dict[str, str]:
    """For each key, the name of the file beside the index that has it."""
    try:
        files = json.loads(path.read_bytes())["weight_map"]
        is_valid = all(name == Path(name).name for name in files.values())
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        is_valid = False
    if not is_valid:
        raise ValueError(f'{path} is damaged: it needs a "weight_map" from keys to files beside it')
    return files


def shards_under(prefix: str, path: Path) -> list[str]:
    """The files that have any key under `prefix`."""
    files = read_index(path)
    return sorted({files[key] for key in files if without_prefix(key, prefix) is not None})
