"""The tutorial, followed word for word: its files are saved, its commands run, and they print what it shows."""

import re
from pathlib import Path

import pytest

from tests.forked import needs_fork, run
from tests.pages import BLOCK, ROOT

NUMBER = re.compile(r"-?\d+\.\d{2,}")  # not a head, such as 4.5
STATUSES = [0, 0, 1, 0, 0, 1, 1, 1]  # of each command


def reads_as(shown, printed):
    """The same words, and the same figures but for their last digits."""
    if NUMBER.sub("#", shown).split() != NUMBER.sub("#", printed).split():
        return False
    expected, found = ([float(number) for number in NUMBER.findall(line)] for line in (shown, printed))
    return found == pytest.approx(expected, rel=0.02, abs=0.02)


@pytest.mark.real_model
@needs_fork
@pytest.mark.parametrize("commands", [3, pytest.param(None, marks=pytest.mark.slow)], ids=["start", "whole"])
def test_the_tutorial(commands, tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    statuses = []
    for language, attributes, text in BLOCK.findall((ROOT / "docs" / "tutorial.md").read_text()):
        if language != "console":
            Path(re.search(r'title="(.+?)"', attributes)[1]).write_text(text)
            continue
        for step in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
            command, *shown = step.splitlines()
            status, output = run(command, tmp_path)
            statuses.append(status)
            printed = iter(output.splitlines())  # so that the order counts
            for line in (line for line in shown if line.strip() not in ("", "...")):
                assert any(reads_as(line, one) for one in printed), f"{command}\nlacks\n{line}\nin\n{output}"
            if len(statuses) == commands:
                assert statuses == STATUSES[:commands]
                return
    assert statuses == STATUSES
    assert r"./pruned\_30 & ./pruned\_50 \\" in Path("results.tex").read_text()
    assert "./pruned_50 verdict" in Path("results.csv").read_text()
    assert "across 3 models" in Path("report.html").read_text(encoding="utf-8")
