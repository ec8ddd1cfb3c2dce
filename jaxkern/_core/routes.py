"""Records for `explain` whether each op takes its kernel, as a program is traced and lowered."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Route:
    """The targets that were called, and the reasons for any formulas."""

    kernels: list[str] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)


@dataclass
class Log:
    """An op's route is kept under the last name scope that is `prefix` and a number."""

    prefix: str
    routes: dict[str, Route] = field(default_factory=lambda: defaultdict(Route))
    scope: str = ""


_log: ContextVar[Log | None] = ContextVar("routes", default=None)


@contextmanager
def recording(prefix: str) -> Iterator[Log]:
    token = _log.set(log := Log(prefix))
    try:
        yield log
    finally:
        _log.reset(token)


def note_scope(name_stack: Any) -> None:
    if log := _log.get():
        names = re.findall(rf"{log.prefix}\d+", str(name_stack))  # also within "jvp(...)"
        log.scope = names[-1] if names else log.scope


def note_kernel(target: str) -> None:
    if log := _log.get():
        log.routes[log.scope].kernels.append(target)


def note_formula(why: str) -> None:
    if log := _log.get():
        log.routes[log.scope].reasons.append(why)
