"""From what a user calls a checkpoint to the path of its weights."""

import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from glob import escape
from pathlib import Path
from typing import Any

from jaxkern.models.checkpoint.shards import INDEX_SUFFIX, shards_under

CONFIG, PUBLISHED, SAVED = "config.json", "bigvgan_generator.pt", "bigvgan_generator.safetensors"

# What transformers writes, in the order in which it looks for them. They hold the same weights.
_TRANSFORMERS = [
    name + end for name in ("model.safetensors", "pytorch_model.bin") for end in ("", INDEX_SUFFIX)
]
_TRAINED = re.compile(r"g_(\d+)(\.(pt|pth|zip|safetensors))?")
_ANY_WEIGHTS = re.compile(
    r".*\.(safetensors|pt|pth|bin|ckpt)(\.index\.json)?|generator(_v\d)?", re.I
)
_BESIDE_WEIGHTS = re.compile(
    r"\.|do_|.*discriminator|(training_args|optimizer|scheduler|scaler|rng_state(_\d+)?)\.", re.I
)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def local_path(
    source: str | os.PathLike[str], revision: str | None, prefix: Callable[[Path], str]
) -> Path:
    """A folder or a file. What is on this machine wins over the Hub's model of the same name.

    Args:
        prefix: Gives that of the model's keys, from the path of its config.
    """
    if os.path.exists(path := Path(source)):
        if revision is not None:
            raise ValueError(
                f"revision={revision!r} is for a Hub id, but {path} is on this machine"
            )
        return path
    is_hub_id = isinstance(source, str) and _HUB_ID.fullmatch(source)
    if (
        not is_hub_id
        or (path.suffix and _ANY_WEIGHTS.fullmatch(path.name))
        or _TRAINED.fullmatch(path.name)
    ):
        raise FileNotFoundError(f"there is no file or folder {path}")
    return _download(str(source), revision, prefix)


def weights_in(folder: Path) -> Path:
    return folder / _choose([path.name for path in folder.iterdir() if not path.is_dir()], folder)


def _choose(names: Collection[str], place: Path | str) -> str:
    """NVIDIA's fine-tuning starts from the published file, and writes its own beside it."""
    if SAVED in names:
        return SAVED
    if trained := [(int(match[1]), match[0]) for match in map(_TRAINED.fullmatch, names) if match]:
        return max(trained)[1]
    if PUBLISHED in names:
        return PUBLISHED
    others = sorted(n for n in names if _ANY_WEIGHTS.fullmatch(n) and not _BESIDE_WEIGHTS.match(n))
    if any(name.endswith(INDEX_SUFFIX) for name in others):  # the rest are its shards
        others = [name for name in others if name.endswith(INDEX_SUFFIX) or name in _TRANSFORMERS]
    if not others:
        raise FileNotFoundError(
            f"{place} has no {PUBLISHED}, {SAVED}, model.safetensors or file named like "
            "g_00050000; pass the folder that has one, or the path of the weights file"
        )
    if set(others) <= set(_TRANSFORMERS):
        return min(others, key=_TRANSFORMERS.index)
    if len(others) > 1:
        raise ValueError(
            f"{place} has {len(others)} weights files, such as {others[0]} and {others[1]}; pass "
            "the path of the one that holds the model"
        )
    return others[0]


def _download(name: str, revision: str | None, prefix: Callable[[Path], str]) -> Path:
    """Fetches the config and one weights file. A repository may hold gigabytes of others."""
    try:
        import huggingface_hub as hub
    except ImportError:
        raise FileNotFoundError(
            f"there is no file or folder {name}. If that is a Hub id, install huggingface_hub, "
            "which is jaxkern's hub extra"
        ) from None

    def fetch(*files: str) -> Path:
        with _reporting(name):
            patterns: Any = [escape(file) for file in files]
            return Path(hub.snapshot_download(name, revision=revision, allow_patterns=patterns))

    folder = fetch(CONFIG)
    try:
        with _reporting(name):
            files = [
                file for file in hub.list_repo_files(name, revision=revision) if "/" not in file
            ]
    except FileNotFoundError:  # offline, where the cache is all there is
        if folder.is_dir() and set(os.listdir(folder)) - {CONFIG}:
            return folder
        raise
    chosen = _choose(files, f"the Hub's {name}")
    path = fetch(CONFIG, chosen) / chosen
    if chosen.endswith(INDEX_SUFFIX):
        fetch(CONFIG, *shards_under(prefix(path.with_name(CONFIG)), path))
    return path


@contextmanager
def _reporting(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's errors share no base, and vary with its HTTP library
        cause = " ".join(str(error).split())
        raise FileNotFoundError(
            f"there is no file or folder {name}, and the Hub gave no such model: {cause}"
        ) from error
