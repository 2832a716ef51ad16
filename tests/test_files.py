"""Every output replaces a file of its own kind, as any release wrote it, and no other."""

import json
import os
import shutil
import stat
import subprocess
import sys
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from matplotlib.figure import Figure

from pytest_circuitlens import ClaimError, Direction, _files
from pytest_circuitlens.__main__ import main
from pytest_circuitlens._masks.mask import NeuronMask
from pytest_circuitlens._record.record import make_record
from pytest_circuitlens._record.serialising import to_json
from tests.claim_file.saving import save as save_claim
from tests.report.made_up import entry

SAMPLES = Path(__file__).parent / "samples"
RESULTS, PLOT = SAMPLES / "results-format-1.json", "1-thanking-dose-response.svg"
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes")


def report(*arguments):
    if main(["report", *map(str, arguments)]) == 2:
        raise ClaimError("Cannot write")


MASK = NeuronMask.load(SAMPLES / "format_1/mask.safetensors")
# A kind: a name for it, a file that the first release wrote, and how a user writes it.
OUTPUTS = {
    "DIRECTION": (
        "out.safetensors",
        SAMPLES / "format_1/direction.safetensors",
        Direction([1.0], "resid0").save,
    ),
    "RESULTS": ("out.json", RESULTS, lambda path: report(RESULTS, "--json", path)),
    "PAGE": ("out.html", SAMPLES / "outputs_1/report.html", lambda path: report("good.json", "--html", path)),
    "MARKDOWN": (
        "out.md",
        SAMPLES / "outputs_1/report.md",
        lambda path: report("good.json", "--markdown", path),
    ),
    "CSV": ("out.csv", SAMPLES / "outputs_2/results.csv", lambda path: report("good.json", "--csv", path)),
    "LATEX": (
        "out.tex",
        SAMPLES / "outputs_2/results.tex",
        lambda path: report("good.json", "--latex", path),
    ),
    "PLOT": (PLOT, SAMPLES / "outputs_1" / PLOT, lambda path: report(RESULTS, "--svg", path.parent)),
    "CLAIM_FILE": ("out.claim.toml", SAMPLES / "format_1/sample.claim.toml", save_claim),
    "MASK": ("out.safetensors", SAMPLES / "format_1/mask.safetensors", MASK.save),
}
FOREIGN = {
    "prompts": b"clean,answer\nWhen Tom, Tom\n",
    "paper": b"% Circuit claims\n\\documentclass{article}\n",
    "circuit": b'{"movers": ["9.9"]}',
    "another tool's results": b'{"format": 1, "results": [{"accuracy": 0.5}]}',
    "results inside a file of notes": b'{"notes": "mine", "run": %s}' % RESULTS.read_bytes(),
    "list": b"[1]",
    "page": b"<!doctype html>\n<h1>Circuit claims</h1>",
    "notes": b"# Notes\n\n## Circuit claims: passed\n",
    "settings": b'[project]\nformat = "wheel"\n',
    "weights": safetensors.numpy.save({"w": np.ones(3)}, metadata={"format": "pt"}),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("good.json").write_text(to_json(make_record([entry()])))
    Path("bad.json").write_text(to_json(make_record([entry(verdict="failed")], exit_status=1)))
    Path("cut.json").write_text(to_json(make_record([entry()], finished=False)))


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def assert_refused(kind, content):
    name, _, write = OUTPUTS[kind]
    Path(name).write_bytes(content)
    before = set(Path().iterdir())
    with pytest.raises(ClaimError, match="Cannot write"):
        write(Path(name))
    assert (Path(name).read_bytes(), set(Path().iterdir())) == (content, before)


def test_every_kind_is_tested():
    assert {name for name, value in vars(_files).items() if isinstance(value, _files.FileType)} == set(
        OUTPUTS
    )


@pytest.mark.parametrize("other", FOREIGN)
@pytest.mark.parametrize("kind", OUTPUTS)
def test_users_file_is_not_replaced(kind, other):
    assert_refused(kind, FOREIGN[other])


@pytest.mark.parametrize(("kind", "other"), list(permutations(OUTPUTS, 2)))
def test_output_of_another_kind_is_not_replaced(kind, other):
    assert_refused(kind, OUTPUTS[other][1].read_bytes())


def test_a_plot_is_known_by_its_marker_alone():
    report(RESULTS, "--svg", ".")
    root = Path(PLOT).read_text(encoding="utf-8").partition(">")[0]
    Path(PLOT).write_text(f"{root}></svg>")
    report(RESULTS, "--svg", ".")
    assert "Dose response" in Path(PLOT).read_text(encoding="utf-8")
    assert_refused("PLOT", f"{root}></svg>".replace("pytest-circuitlens", "mine").encode())


def test_users_own_matplotlib_figure_is_not_replaced():
    figure = Figure()
    figure.add_subplot().set_title("mine", color="#1d232b")
    figure.savefig("mine.svg")
    assert_refused("PLOT", Path("mine.svg").read_bytes())


@posix
@pytest.mark.parametrize("kind", OUTPUTS)
def test_own_kind_is_replaced_and_keeps_its_mode(kind):
    name, released, write = OUTPUTS[kind]
    path = Path(shutil.copy(released, name))
    for permissions in (0o600, 0o664):  # over the released file, and then over today's
        path.chmod(permissions)
        inode = path.stat().st_ino
        write(path)
        assert (mode(path), path.stat().st_ino != inode) == (permissions, True)


@pytest.mark.parametrize(
    "content",
    [
        b"",
        json.dumps(json.loads(RESULTS.read_bytes()), sort_keys=True).encode("utf-16"),
        RESULTS.read_bytes().replace(b"\n", b"\r\n")[:500],
    ],
    ids=["empty", "rearranged", "cut off"],
)
def test_results_that_another_tool_touched_are_still_results(content):
    Path("out.json").write_bytes(content)
    report("good.json", "--json", "out.json")
    assert len(json.loads(Path("out.json").read_text())["results"]) == 1


def test_shard_that_the_shell_made_the_page_is_kept(capsys):
    before = Path("bad.json").read_bytes()
    assert main(["report", "--html", "bad.json", "good.json"]) == 2
    assert "bad.json: it exists and does not look like a report page" in capsys.readouterr().err
    assert Path("bad.json").read_bytes() == before


def test_shard_that_the_shell_made_the_merged_file_is_kept():
    shutil.copy(RESULTS, "shard.json")
    report("--json", "shard.json", "good.json")
    assert Path("shard.json.previous").read_bytes() == RESULTS.read_bytes()


@posix
@pytest.mark.parametrize(("ending", "run"), [("new", "cut.json"), ("previous", "bad.json")])
def test_file_beside_the_results_is_as_private_and_replaces_only_results(ending, run):
    Path(f"out.json.{ending}").write_text("mine")
    for _ in range(2):
        Path(shutil.copy("good.json", "out.json")).chmod(0o600)
        report(run, "--json", "out.json")
    assert Path(f"out.json.{ending}").read_text() == "mine"
    assert [(p.name, mode(p)) for p in Path().glob("out.json.*-*")] == [(f"out.json.{ending}-2", 0o600)]


@posix
def test_special_file_is_not_replaced():
    os.mkfifo("pipe")
    with pytest.raises(ClaimError, match="not a regular file"):
        MASK.save("pipe")
    assert Path("pipe").is_fifo()


KILLED = """
import os, pathlib, signal
from pytest_circuitlens import _files
pathlib.Path.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
_files.write_output("out.md", "## Circuit claims: passed", _files.MARKDOWN)
"""


@posix
def test_the_next_write_clears_what_a_killed_one_left():
    Path(".notes.tmp").write_text("mine")
    before = set(Path().iterdir())
    assert subprocess.run([sys.executable, "-c", KILLED]).returncode == -9
    assert len(list(Path().glob(".*.tmp"))) == 2
    report("good.json", "--csv", "out.csv")
    assert set(Path().iterdir()) == before | {Path("out.csv")}


WRITER = """
import sys
from pathlib import Path
from pytest_circuitlens._report.outputs import read_record, save_results
record = read_record(Path("good.json"))
print(flush=True)
sys.stdin.read()
for turn in range(4):
    record.results[0].key = f"{sys.argv[1]}-{turn}"
    save_results(record, Path("out.json"), keep_earlier=False, as_found=None)
"""


def test_processes_that_write_one_file_at_once_lose_nothing():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, name], **pipes) for name in "abc"]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.close()
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    keys = [json.loads(path.read_text())["results"][0]["key"] for path in Path().glob("out.json*")]
    assert sorted(keys) == [f"{name}-{turn}" for name in "abc" for turn in range(4)]
    assert not list(Path().glob(".*"))
