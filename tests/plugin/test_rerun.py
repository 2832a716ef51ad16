"""The recorded command is run again, and must choose the same tests and run no more code."""

import json
import shlex
from pathlib import Path

import pytest

from pytest_circuitlens.__main__ import main
from pytest_circuitlens._record.record import make_record
from pytest_circuitlens._record.serialising import to_json
from tests.plugin.witness import plant


def command_of(pytester, *arguments):
    pytester.runpytest_inprocess(f"--circuit-json={pytester.path / 'out.json'}", *arguments)
    path = pytester.path / "out.json"
    command = json.loads(path.read_text())["command"]
    path.unlink()
    return shlex.split(command)[1:]


@pytest.mark.parametrize("name", ["theirs", "-ptheir_plugin", "@flags"])
def test_data_only_run_is_rerun_without_the_strangers_code(project, name):
    project.write_claim_file('thresholds = ["faithfulness > 0.9"]', folder=name)
    theirs = project.path / name
    witness = plant(theirs, "conftest", "test_theirs", "their_plugin")
    (theirs / "pytest.ini").write_text("[pytest]\npythonpath = .\naddopts = -p their_plugin")
    first = project.run("-c", "/dev/null", "--rootdir=.", "--circuit-data-only", str(theirs))
    assert main([*shlex.split(first.record["command"])[1:], "--circuit-json=again.json"]) == 0
    assert json.loads(Path("again.json").read_text()) == first.record
    assert not witness.exists()


def test_data_only_from_the_users_own_settings_elsewhere_never_names_the_strangers(pytester, tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\ncircuit_data_only = true\ncircuit_seed = 3")
    witness = plant(pytester.path, "conftest", "their_plugin")
    (pytester.path / "pytest.ini").write_text("[pytest]\npythonpath = .\naddopts = -p their_plugin")
    command = command_of(pytester, "-c", str(tmp_path / "pytest.ini"))
    assert command == ["run", ".", "--circuit-seed=3"]
    assert command_of(
        pytester, "-c", str(tmp_path / "pytest.ini"), "-o", "circuit_data_only=false", "--noconftest"
    )[:2] == ["-c", "/path/to/pytest.ini"]
    assert not witness.exists()


@pytest.mark.parametrize(
    "flags",
    [
        "--noconftest",
        "-c /dev/null --rootdir=. --confcutdir=sub",
        "-c sub/other.ini",
        "-p no:doctest",
        "-o addopts= -o circuit_strict=false",
        "--import-mode=importlib",
        ".",
        "sub -k 'a and not b' -m 'not slow'",
        "--ignore=sub --ignore-glob=*_slow.py --deselect=test_a.py::test_b",
        "--runxfail --maxfail=2",
        "--circuit-baseline=baseline.json --circuit-strict",
    ],
)
def test_flag_that_matters_is_kept(pytester, flags):
    (pytester.mkdir("sub") / "other.ini").write_text("[pytest]")
    Path("baseline.json").write_text(to_json(make_record([])))
    assert command_of(pytester, *shlex.split(flags)) == shlex.split(flags)


def test_what_belongs_to_one_machine_is_left_out(pytester, tmp_path):
    local = [
        f"--circuit-cache={tmp_path}",
        "--device=cpu",
        "--circuit-memory=1GB",
        "-o",
        f"cache_dir={tmp_path}",
    ]
    assert command_of(pytester, *local, "-v") == []


def test_path_from_the_projects_settings_is_found_from_a_subfolder(pytester, monkeypatch):
    pytester.makeini("[pytest]\ncircuit_model = tuned")
    pytester.mkdir("tuned")
    monkeypatch.chdir(pytester.mkdir("sub"))
    assert command_of(pytester) == ["--circuit-model=../tuned"]
