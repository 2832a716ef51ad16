"""The README and the tutorial, followed word for word: files are saved, and commands must print what is shown."""

import re
from itertools import islice
from pathlib import Path

import pytest

from tests.forked import needs_fork, run
from tests.pages import BLOCK, ROOT

pytestmark = [pytest.mark.real_model, needs_fork]
TUTORIAL = ROOT / "docs" / "tutorial.md"
NUMBER = re.compile(r"-?\d+\.\d{2,}")  # not a head, such as 4.5
STATUSES = [0, 0, 1, 0, 0, 1, 1, 1]  # of each command


def reads_as(shown, printed):
    """The same words, and the same figures but for their last digits."""
    if NUMBER.sub("#", shown).split() != NUMBER.sub("#", printed).split():
        return False
    expected, found = ([float(number) for number in NUMBER.findall(line)] for line in (shown, printed))
    return found == pytest.approx(expected, rel=0.02, abs=0.02)


def follow(page, scratch):
    """Saves each block that has a title, runs each command of a console block, and yields its exit status."""
    for language, attributes, text in BLOCK.findall(page.read_text()):
        if titled := re.search(r'title="(.+?)"', attributes):
            Path(titled[1]).write_text(text)
        elif language == "console":
            for step in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
                command, *shown = step.splitlines()
                status, output = run(command, scratch)
                printed = iter(output.splitlines())  # so that the order counts
                for line in (line for line in shown if line.strip() not in ("", "...")):
                    assert any(reads_as(line, one) for one in printed), (
                        f"{command}\nlacks\n{line}\nin\n{output}"
                    )
                yield status


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")


def test_the_readme(tmp_path):
    assert list(follow(ROOT / "README.md", tmp_path)) == [0]


def test_the_start_of_the_tutorial(tmp_path):
    assert list(islice(follow(TUTORIAL, tmp_path), 3)) == STATUSES[:3]


@pytest.mark.slow
def test_the_whole_tutorial(tmp_path):
    assert list(follow(TUTORIAL, tmp_path)) == STATUSES
    assert r"./pruned\_30 & ./pruned\_50 \\" in Path("results.tex").read_text()
    assert "./pruned_50 verdict" in Path("results.csv").read_text()
    assert "across 3 models" in Path("report.html").read_text(encoding="utf-8")
