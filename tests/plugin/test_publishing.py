"""Nothing private reaches a published file, and users' text gives no order to a CI server or a spreadsheet."""

import csv
import re
import shutil
from pathlib import Path

import pytest

from pytest_circuitlens.__main__ import main
from pytest_circuitlens._record.record import make_record
from pytest_circuitlens._report import terminal
from pytest_circuitlens._report.publishing import Scrubber
from pytest_circuitlens._report.tables import render_csv
from tests.report.made_up import entry

pytestmark = pytest.mark.usefixtures("shared_cache")


def published(project, *flags):
    """The run, and the text of every file that is made from it."""
    result = project.run("--circuit-html=out.html", *flags)
    main(["report", "last.json", "--markdown=out.md", "--latex=out.tex", "--csv=out.csv"])
    return result, "".join(path.read_text() for path in (Path("last.json"), *Path().glob("out.*")))


@pytest.fixture
def folders(project, tmp_path_factory, monkeypatch):
    """A folder in the project, one in the user's home and one elsewhere, each with a bad row and a cut checkpoint."""
    top = tmp_path_factory.mktemp("machine")
    found = {
        "data": project.path / "data",
        "~/work": top / "alice smith/work",
        "...": top / "scratch/alice smith/work",
    }
    for folder in found.values():
        shutil.copytree(project.model, folder / "cut")
        (folder / "cut/model.safetensors").write_bytes(b"\x08" + bytes(20))
        (folder / "bad.jsonl").write_text('{"clean": "ask Ann", "answer": " no such word"}\n')
    monkeypatch.setenv("HOME", str(top / "alice smith"))
    return found


def test_no_path_of_this_machine_is_published(project, folders):
    project.write(f"""
        FOLDERS = {list(map(str, folders.values()))}

        @pytest.mark.parametrize("folder", FOLDERS)
        class TestEach:
            def test_bad_row(self, claim, folder):
                claim.replace(task=Task.load(folder + "/bad.jsonl")).judge("D01")

            def test_cut_checkpoint(self, claim, folder):
                claim.replace(model=folder + "/cut").judge("D01")

            def test_missing(self, folder):
                Task.load(folder + "/none/such.csv")

            def test_skip(self, folder):
                pytest.skip("nothing in " + folder + "/cut")

            def test_title(self, claim, folder):
                assert claim.replace(title=folder + "/cut").judge(q.faithfulness > 0.7)
    """)
    result, text = published(project)
    assert len({e["key"] for e in result.record["results"]}) == 15
    for private in ("alice", "smith", project.path.parent.name, str(project.path.parents[1])):
        assert private not in text
    for shown in folders:
        assert f'"reason": "{shown}/bad.jsonl' in text


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("{root}/a.csv, line 3", "a.csv, line 3"),
        ("outside {root}, and", "outside ., and"),
        ("'{home}/x/y'", "'~/x/y'"),
        ("{root}-other/a.csv", ".../a.csv"),
        ("https://example.org/usr/bin/x and/or 1/2 /no-such/x", None),
        ("/no-such/alice/a.csv does not exist", ".../a.csv does not exist"),
        ("no postgres://alice:hunter2@db/x", "no postgres://***@db/x"),
    ],
)
def test_only_paths_are_rewritten(tmp_path, monkeypatch, text, shown):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    text = text.format(root=tmp_path / "root", home=tmp_path / "home")
    assert Scrubber(tmp_path / "root").text(text) == (shown or text)


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        ('assert os.environ["PRIVATE"].startswith("x")', "AssertionError"),
        ('int(os.environ["PRIVATE"])', "ValueError"),
        ('pytest.fail(os.environ["PRIVATE"])', "Failed"),
    ],
)
@pytest.mark.parametrize("marker", ["", "@pytest.mark.xfail"])
def test_of_anothers_error_only_the_type_and_the_line_are_published(project, monkeypatch, line, kind, marker):
    monkeypatch.setenv("PRIVATE", "hf_0123456789")
    project.write(f"import os\n{marker}\ndef test_it(claim):\n    {line}")
    result, text = published(project)
    assert "hf_0123456789" not in text
    if not marker:
        assert "hf_0123456789" in result.text
        assert result.entries["test_it"]["reason"] == f"{kind} at test_claim.py:12: {line}"


def test_a_token_is_not_published_in_our_own_words_either(project, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789")
    project.write("""
        import os

        def test_ours(claim):
            claim.replace(ablation=os.environ["HF_TOKEN"])

        def test_skip():
            pytest.skip(os.environ["HF_TOKEN"])
    """)
    assert "0123456789" not in published(project, "-o", "env=OTHER=xx_0123456789")[1]


def commands_in(text):
    """As GitHub's runner and Azure's agent find them."""
    return [
        line for line in text.split("\n") if line.lstrip().startswith("::") or re.search(r"##\w*\[", line)
    ]


@pytest.mark.parametrize(
    "hostile", ["::error::x", "  ::stop-commands::x", "a\n::error::x", "##[error]x", "##vso[task]"]
)
def test_no_line_is_a_command_to_a_ci_server(project, hostile):
    project.write(f"""
        HOSTILE = {hostile!r}
        pytestmark = pytest.mark.claim(MODEL, TASK, PLANTED, controls=1, title=HOSTILE, source=HOSTILE)
        test_known = protocol("knockout", q.recovery < -5, known_failures={{"recovery": 30 * (HOSTILE + " ")}})

        def test_prints(claim):
            print()
            print(claim.judge(q.faithfulness > 0.7))
    """)
    result = project.run("-ra", "-s")
    assert commands_in(str(result.stdout)) == []
    assert result.record["results"][0]["claim"]["title"] == hostile
    assert commands_in(terminal.printable_lines(hostile)) == []


@pytest.mark.parametrize("title", ["a;=1+1", 'a;"=1+1', "a, b; @SUM(1)", "a;-1;+2", "=1;=2"])
@pytest.mark.parametrize("separator", ",;")
def test_no_cell_is_a_formula_under_either_separator(title, separator):
    text = render_csv(make_record([entry(claim={"title": title})]))
    cells = [cell.lstrip(' "') for row in csv.reader(text.splitlines(), delimiter=separator) for cell in row]
    assert [cell for cell in cells if cell.startswith(tuple("=+-@"))] == []
    assert next(csv.DictReader(text.splitlines()))["claim"].replace("'", "") == title
