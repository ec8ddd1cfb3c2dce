"""Stored results as a page: `python -m jaxkern.bench.markdown FILE.json > FILE.md`."""

import json
import sys
from itertools import groupby
from pathlib import Path

from jaxkern.bench.report import SPEED_FIGURES, SPEED_WORDS, model_notes, speed_cells
from jaxkern.bench.runner import Result


def render(path: Path) -> str:
    record = json.loads(path.read_text())
    lines = [
        f"# {record['device']}",
        "",
        f"Generated from [{path.name}]({path.name}); see [the method](../speed.md#method).",
        f"Measured on {record['date']} as {record['timer']}, with {record['versions']}.",
    ]
    rule = ["---"] * len(SPEED_WORDS) + ["--:"] * len(SPEED_FIGURES)
    measured = [Result(**r) for r in record["results"]]
    for op, results in groupby(measured, lambda r: r.op):
        rows = [SPEED_WORDS + SPEED_FIGURES, rule, *map(speed_cells, results)]
        lines += ["", f"## {op}", "", *(f"| {' | '.join(row)} |" for row in rows)]
    if notes := model_notes(measured):
        lines += [
            "",
            "Whole models are timed by the wall clock.",
            "",
            *(f"- {note}" for note in notes),
        ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    sys.stdout.write(render(Path(sys.argv[1])))
