import json
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_circuitlens.__main__ import main
from pytest_circuitlens._record.record import make_record
from pytest_circuitlens._record.serialising import to_json
from tests.report.made_up import entry

SAMPLE = Path(__file__).parents[1] / "samples" / "results-format-1.json"


@pytest.fixture(autouse=True)
def shards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("good.json").write_text(to_json(make_record([entry()])))
    failed = entry(
        0.1, key="other.claim.toml::t::output_variants", verdict="failed", claim={"title": "Years"}
    )
    Path("bad.json").write_text(to_json(make_record([failed], exit_status=1)))


def test_markdown_is_the_default_and_a_failed_shard_fails_the_command(capsys):
    assert main(["report", "good.json"]) == 0
    assert "## Circuit claims: passed" in capsys.readouterr().out
    assert main(["report", "good.json", "bad.json"]) == 1
    text = capsys.readouterr().out
    assert all(
        part in text for part in ("## Circuit claims: failed", "### Names", "### Years", "1 passed, 1 failed")
    )


def test_merged_file_holds_every_shard():
    assert main(["report", "good.json", "bad.json", "--json", "all.json"]) == 1
    assert [result["verdict"] for result in json.loads(Path("all.json").read_text())["results"]] == [
        "passed",
        "failed",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.json"], "There is no results file missing.json"),
        (["good.json", "--html", "good.json"], "named twice"),
        (["good.json", "--markdown", "bad.json/summary.md"], "Cannot write"),
    ],
)
def test_bad_input_is_one_line(capsys, arguments, message):
    assert main(["report", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_every_output_is_written_without_torch():
    outputs = [
        "--html",
        "a.html",
        "--markdown",
        "a.md",
        "--svg",
        "plots",
        "--csv",
        "a.csv",
        "--latex",
        "a.tex",
    ]
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "pytest_circuitlens",
        "report",
        str(SAMPLE),
        *outputs,
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "matplotlib" in imported
    assert not {"torch", "transformers", "pytest"} & imported
    assert "cohens_d" in Path("a.html").read_text()
    assert "cohens_d" in Path("a.md").read_text()
    assert list(Path("plots").glob("*.svg"))
