"""`circuitlens run`: claim files as data only."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_circuitlens.__main__ import main
from tests.plugin.witness import plant

pytestmark = pytest.mark.usefixtures("shared_cache")


@pytest.fixture
def witness(project, monkeypatch):
    """A stranger's folder, with code wherever pytest or Python would look for some."""
    monkeypatch.setenv("PYTHONSAFEPATH", "")  # so that it is put back after `main` has set it
    project.write_claim_file('thresholds = ["faithfulness > 0.9"]', folder="theirs")
    (project.path / "theirs/pytest.ini").write_text("[pytest]\npythonpath = .\naddopts = -p their_plugin")
    return plant(
        project.path / "theirs",
        "conftest",
        "__init__",
        "test_theirs",
        "their_plugin",
        "torch",
        "pytest",
        "execnet",
    )


@pytest.mark.parametrize("flags", [[], ["-n", "1"]], ids=" ".join)
def test_the_installed_command_runs_none_of_their_code_even_inside_their_folder(witness, flags):
    command = [
        Path(sys.executable).with_name("circuitlens"),
        "run",
        ".",
        "--circuit-json=../out.json",
        *flags,
    ]
    done = subprocess.run(command, cwd="theirs", capture_output=True, text=True)
    assert (done.returncode, witness.exists()) == (0, False), done.stdout + done.stderr
    assert json.loads(Path("out.json").read_text())["command"] == "circuitlens run ."


def test_it_takes_our_flags_and_gives_pytests_status(project, witness, weakened_folder):
    assert main(["run", "theirs/names.claim.toml", "--circuit-json", "baseline.json", "-q"]) == 0
    against = ["--circuit-baseline=baseline.json", "--model", str(weakened_folder), "-p", "no:cacheprovider"]
    assert main(["run", "theirs", *against, "-k", "output_variants", "-vv"]) == 1
    assert main(["run", "theirs/test_theirs.py"]) == pytest.ExitCode.USAGE_ERROR
    assert not witness.exists()


@pytest.mark.parametrize(
    "flags", ["-p their_plugin", "-c theirs/pytest.ini", "-o pythonpath=theirs", "--pyargs"]
)
def test_an_option_that_would_load_code_is_refused(witness, flags):
    try:
        status = main(["run", "theirs", *flags.split()])
    except SystemExit as stop:
        status = stop.code
    assert (status, witness.exists()) == (2, False)


def test_the_command_to_rerun_claim_files_is_this_one(project):
    project.write_claim_file('thresholds = ["faithfulness > 0.9"]', folder="mine")
    first = project.run("mine", "--circuit-seed=2", "--circuit-html=page.html").record
    assert first["command"] == "circuitlens run mine --circuit-seed=2"
    assert f"<pre>{first['command']}</pre>" in Path("page.html").read_text()
    assert main([*shlex.split(first["command"])[1:], "--circuit-json=again.json"]) == 0
    assert json.loads(Path("again.json").read_text()) == first
    project.write("test_it = protocol('knockout')", name="mine/test_claim.py")
    assert project.run("mine").record["command"] == "pytest mine"
