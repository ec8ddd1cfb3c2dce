"""Writes reference.md from the signatures and docstrings: `python docs/reference.py`."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import jaxkern
from jaxkern import extend, models
from jaxkern.models import bigvgan

INTRODUCTION = """\
# Reference

The names on this page are public, and so are the commands `jaxkern`, `jaxkern bench`,
`jaxkern vocode`, and `python -m jaxkern.bench.NAME` for `markdown`, `pushes`, `serving`,
`streaming` and `vocoder`. They keep working in later releases. Anything else, such as the modules
under `jaxkern.ops`, may move.

`jaxkern.__version__` is the release's number.
[Your own kernels](extending.md) lists what is public in C++ and CMake.

`python docs/reference.py` writes this page from the docstrings. `help()` shows their examples too.
"""


def signature(f: Any) -> str:
    """Without types, which the descriptions give in words."""
    full = inspect.signature(f)
    parameters = [p.replace(annotation=p.empty) for p in full.parameters.values()]
    text = str(full.replace(parameters=parameters, return_annotation=full.empty))
    text = re.sub(r"dtype\('?(\w+)'?\)|<class 'jax.numpy.(\w+)'>", r"jnp.\1\2", text)
    return re.sub(r"\bself(, )?", "", text)


def description(f: Any) -> Iterator[str]:
    """The docstring's prose, with its sections as lists."""
    prose = (inspect.getdoc(f) or "").partition(">>>")[0].strip()
    for paragraph in prose.split("\n\n"):
        heading, *lines = paragraph.splitlines()
        if heading == "Returns:":
            yield "The result: " + " ".join(line.strip() for line in lines)
        elif heading in ("Args:", "Attributes:"):
            yield "\n".join(map(list_line, lines))
        else:
            yield paragraph


def list_line(line: str) -> str:
    if line.startswith(" " * 8):
        return f"  {line.strip()}"
    names, _, text = line.strip().partition(": ")
    return f"- {', '.join(f'`{name}`' for name in names.split(', '))}: {text}"


def entry(name: str, f: Any) -> Iterator[str]:
    yield f"### {name}"
    if f not in (models.Model, models.Streams):  # which only other calls make
        yield f"```python\n{name}{signature(f)}\n```"
    yield from description(f)
    if inspect.isclass(f):
        for key, member in vars(f).items():
            if not getattr(member, "__doc__", None) or isinstance(member, classmethod):
                continue
            if isinstance(member, property):
                yield from (f"### {name}.{key}", *description(member))
            elif callable(member) and (key == "__call__" or not key.startswith(("_", "tree_"))):
                yield from entry(f"{name}.{key}", member)


def section(module: ModuleType) -> Iterator[str]:
    yield f"## {module.__name__}"
    # Of two names that differ only in case, the function comes first, and so gets the plain anchor.
    for name in sorted(module.__all__, key=lambda name: (name.lower(), name.swapcase())):
        if module is bigvgan and name == "Vocoder":
            yield "`bigvgan.Vocoder` is [`models.Vocoder`](#vocoder)."
        else:
            yield from entry(name, getattr(module, name))


def render() -> str:
    sections = [block for module in (jaxkern, models, bigvgan, extend) for block in section(module)]
    return "\n\n".join([INTRODUCTION.strip(), *sections]) + "\n"


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(render(), encoding="utf-8")
