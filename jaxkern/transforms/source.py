"""The line of the user's own code that an equation came from."""

import sysconfig
from pathlib import Path
from typing import Any

from jax.extend import source_info_util

_PACKAGE = Path(__file__).parent.parent
_LIBRARIES = (
    sysconfig.get_path("stdlib"),
    *(str(_PACKAGE / name) for name in ("_core", "extend", "ops", "transforms")),
)


def is_user_code(file: str) -> bool:
    return not (file.startswith(_LIBRARIES) or "site-packages" in file or "dist-packages" in file)


def source_line(source: Any) -> str:
    """Flax's and Equinox's frames are passed over, unless there is no other."""
    for frame in source.traceback.frames if source.traceback else ():
        if is_user_code(frame.file_name):
            return f"{Path(frame.file_name).name}:{frame.line_num}"
    return source_info_util.summarize(source)
