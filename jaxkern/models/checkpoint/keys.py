"""The dotted names of a state dict's tensors."""

from typing import Any

_WRAPPERS = ("module", "_orig_mod")  # what DistributedDataParallel and torch.compile add to keys


def short_name(key: Any) -> str:
    """Without wrappers."""
    name = key if isinstance(key, str) else f"a key of type {type(key).__name__}"
    return ".".join(part for part in name.split(".") if part and part not in _WRAPPERS)


def without_prefix(key: Any, prefix: str) -> str | None:
    """The rest of `key`'s short name, or None if it is not under `prefix`."""
    name, start = short_name(key), f"{short_name(prefix)}.".lstrip(".")
    return name.removeprefix(start) if name.startswith(start) else None
