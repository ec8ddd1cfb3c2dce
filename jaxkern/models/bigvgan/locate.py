"""From what a user calls a checkpoint to the path of its weights."""

import os
import re
from collections.abc import Collection
from glob import escape
from pathlib import Path

CONFIG, PUBLISHED, SAVED = "config.json", "bigvgan_generator.pt", "bigvgan_generator.safetensors"

_TRAINED = re.compile(r"g_(\d+)(\.(pt|pth|zip|safetensors))?")
_ANY_WEIGHTS = re.compile(r"(?!\.|do_|.*discriminator).*\.(safetensors|pt|pth|bin|ckpt)", re.I)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def local_path(source: str | os.PathLike[str]) -> Path:
    """A folder or a file. What is on this machine wins over the Hub's model of the same name."""
    if os.path.exists(path := Path(source)):
        return path
    is_hub_id = isinstance(source, str) and _HUB_ID.fullmatch(source)
    if not is_hub_id or _ANY_WEIGHTS.fullmatch(path.name) or _TRAINED.fullmatch(path.name):
        raise FileNotFoundError(f"there is no file or folder {path}")
    return _download(str(source))


def weights_in(folder: Path) -> Path:
    return folder / _choose([path.name for path in folder.iterdir() if not path.is_dir()], folder)


def _choose(names: Collection[str], place: Path | str) -> str:
    for name in (SAVED, PUBLISHED):
        if name in names:
            return name
    if trained := [(int(match[1]), match[0]) for match in map(_TRAINED.fullmatch, names) if match]:
        return max(trained)[1]
    others = sorted(filter(_ANY_WEIGHTS.fullmatch, names))
    if len(others) > 1:
        raise ValueError(
            f"{place} has {len(others)} weights files, such as {others[0]} and {others[1]}; pass "
            "the path of the one that holds the generator"
        )
    if not others:
        raise FileNotFoundError(
            f"{place} has no {PUBLISHED}, {SAVED} or file named like g_00050000; pass the folder "
            "that has one, or the path of the weights file"
        )
    return others[0]


def _download(name: str) -> Path:
    """Fetches the config and one weights file. A repository may hold gigabytes of others."""
    missing = f"there is no file or folder {name}"
    try:
        import huggingface_hub as hub
    except ImportError:
        raise FileNotFoundError(
            f"{missing}. If that is a Hub id, install huggingface_hub, which is jaxkern's hub extra"
        ) from None

    try:
        usual = [CONFIG, SAVED, PUBLISHED]
        folder = Path(hub.snapshot_download(name, allow_patterns=usual))
        if not folder.is_dir() or set(os.listdir(folder)) <= {CONFIG}:
            files = [file for file in hub.list_repo_files(name) if "/" not in file]
            wanted = [CONFIG, escape(_choose(files, "it"))]
            folder = Path(hub.snapshot_download(name, allow_patterns=wanted))
    except Exception as error:  # its errors share no base, and vary with its HTTP client
        cause = " ".join(str(error).split())
        raise FileNotFoundError(f"{missing}, and the Hub gave no such model: {cause}") from error
    return folder
