"""The manual's code and the examples run as they stand."""

import re
import runpy
import sys
from decimal import Decimal
from pathlib import Path

import pandas as pd
import pytest

import jaxmix as jm

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


NUMBER = re.compile(r"-?\d+\.\d+(?:e-?\d+)?")


def examples(page):
    """Each block of code, with the output that the page shows right below it, if any."""
    pattern = r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?"
    return re.findall(pattern, page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def as_case(page):
    return pytest.param(page, id=page.name, marks=[] if page.stem in ("README", "tutorial") else pytest.mark.slow)


def assert_same_output(printed, shown):
    """Processors round differently, which sends a Markov chain another way. So the last digit may differ by one."""
    assert NUMBER.sub("#", printed).split() == NUMBER.sub("#", shown).split()
    for found, expected in zip(NUMBER.findall(printed), NUMBER.findall(shown), strict=True):
        assert abs(Decimal(found) - Decimal(expected)) <= Decimal(1).scaleb(Decimal(expected).as_tuple().exponent)


@pytest.mark.parametrize("page", [as_case(page) for page in PAGES if examples(page)])
def test_the_code_of_a_page_prints_what_the_page_shows(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names, printed = {"__name__": "__main__"}, []
    for code, shown in examples(page):
        with pd.option_context("display.width", 120, "display.max_columns", 20):
            exec(compile(code, page.name, "exec"), names)
        printed.append(capsys.readouterr().out)
        if shown:
            assert_same_output(printed[-1], shown)
    assert any(printed)


@pytest.mark.slow
@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda example: example.name)
def test_an_example_runs(example, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(example)])
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(
        r"\]\((?!https?:)([^)#\s]+)", re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    )
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_public_name_resolves_and_is_in_the_reference():
    reference = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    assert [name for name in jm.__all__ if getattr(jm, name) is None or not re.search(rf"\b{name}\b", reference)] == []
