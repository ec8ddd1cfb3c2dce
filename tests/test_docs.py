"""The docs' examples run as doctests. These keep the rest of them true."""

import re
import runpy

import pytest

import jaxkern
from jaxkern.bench.markdown import render
from support import ROOT

PAGES = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]


def test_result_pages_match_their_stored_results():
    stored = list(ROOT.glob("docs/results/*.json"))
    assert stored
    for path in stored:
        assert path.with_suffix(".md").read_text() == render(path)


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_reference_matches_the_docstrings():
    page = (ROOT / "docs/reference.md").read_text()
    assert page == runpy.run_path(ROOT / "docs/reference.py")["render"]()
    assert [name for name in jaxkern.__all__ if f"\n{name}(" not in page] == []


def test_the_tutorial_runs():
    pytest.importorskip("torch")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    exec("\n".join(blocks), names := {})
    assert names["samples"].shape == (640,)
