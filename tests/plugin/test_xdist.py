import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_circuitlens._plugin import machine
from pytest_circuitlens._plugin.crashes import crash_entry
from pytest_circuitlens._record.record import make_record
from pytest_circuitlens._record.serialising import to_json
from tests.report.made_up import entry

pytest.importorskip("xdist")

CLAIMS = """
test_d01 = protocol("D01", q.recovery < -5, known_failures={"recovery": "asks too much"})

@pytest.mark.claim(circuit=IDLE)
def test_idle():
    assert_holds(q.faithfulness > 0.7)
"""
# Listens on a free port of this machine only, and serves one controller.
SERVER = """
from execnet.gateway_base import get_execmodel
from execnet.script import socketserver

socketserver.execmodel = get_execmodel("main_thread_only")
listener = socketserver.bind_and_listen(("127.0.0.1", 0), socketserver.execmodel)
print(listener.getsockname()[1], flush=True)
socketserver.startserver(listener, loop=False)
"""


@pytest.fixture
def remote_worker(project, tmp_path):
    """Runs in a folder of its own, with a copy of the claims and no baseline."""
    project.write(CLAIMS)
    (tmp_path / "test_claim.py").write_text((project.path / "test_claim.py").read_text())
    with subprocess.Popen(
        [sys.executable, "-c", SERVER], cwd=tmp_path, stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            yield f"socket=127.0.0.1:{server.stdout.readline().strip()}//chdir=."
        finally:
            server.kill()


def summary(result):
    return re.search(r"= circuit claims =+(.*?)= short test", result.text)[1]


def test_local_and_remote_workers_report_as_a_serial_run_does(project, remote_worker, weakened_folder):
    project.run()
    (project.path / "last.json").rename("baseline.json")
    flags = ["--circuit-baseline=baseline.json", f"--model={weakened_folder}", "--circuit-html=page.html"]
    serial, page = project.run(*flags, "-v"), Path("page.html").read_text()
    spread = project.run(*flags, "-v", "--dist=load", "--tx=popen", f"--tx={remote_worker}")
    assert {"gw0", "gw1"} == set(re.findall(r"\[(gw.)\] \[", spread.text))
    assert "regressed" in serial.verdicts.values()
    assert spread.parseoutcomes() == serial.parseoutcomes()
    assert spread.record == serial.record
    assert summary(spread) == summary(serial)
    assert Path("page.html").read_text() == page


def test_workers_divide_the_machine_and_share_a_temporary_cache(pytester):
    pytester.makepyfile("""
        from pathlib import Path
        from pytest_circuitlens._models.workspace import current_workspace

        def test_share():
            mine = current_workspace()
            assert mine.cache.is_dir() and mine.progress_file is None
            Path(f"worker-{mine.worker}").write_text(f"{mine.threads} {mine.cache}")
    """)
    pytester.runpytest("-n2", "--dist=each", "--circuit-no-cache").assert_outcomes(passed=2)
    (shared,) = {(pytester.path / f"worker-{index}").read_text() for index in (0, 1)}
    threads, cache = shared.split(" ", 1)
    assert int(threads) == machine._threads(2)
    assert not Path(cache).exists()


@pytest.mark.parametrize(("workers", "asked", "threads"), [(2, "", 8), (5, "", 3), (32, "", 1), (2, "3", 3)])
def test_threads_are_a_share_of_the_cores(monkeypatch, workers, asked, threads):
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 16)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(32), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    assert machine._threads(workers) == threads


def test_test_that_kills_its_worker_is_an_error_entry(pytester):
    pytester.makeini("[pytest]")
    pytester.makepyfile(**{"claims/test_it": """
        import os, pytest

        @pytest.fixture
        def too_large():
            os._exit(1)

        @pytest.mark.parametrize("case", ["a"])
        def test_call(case):
            os._exit(1)

        def test_setup(too_large): pass
        def test_fine(): pass
    """})  # fmt: skip
    pytester.runpytest("-n1", "--circuit-json=out.json").assert_outcomes(failed=2, passed=1)
    results = json.loads(Path("out.json").read_text())["results"]
    assert [(e["key"], e["verdict"]) for e in results] == [
        ("claims/test_it.py::test_call[a]", "error"),
        ("claims/test_it.py::test_setup", "error"),
    ]
    assert "worker died" in results[0]["reason"]


def test_crashed_tests_key_names_no_model(pytester):
    config = pytester.parseconfigure("--circuit-model=gpt2", "--circuit-model=distilgpt2")
    ids = ["test_a.py::test_it[gpt2-d]", "test_a.py::test_it[d-distilgpt2]"]
    placed = [crash_entry(config, nodeid, ids) for nodeid in ids]
    assert [(place, e.key) for place, e in placed] == [(n, "test_a.py::test_it[d]") for n in (0, 1)]


def test_controller_learns_what_was_deselected(pytester):
    pytester.makepyfile(test_it="def test_one(): pass\ndef test_two(): pass")
    results = [entry(key=f"test_it.py::{name}::m") for name in ("test_two", "test_gone")]
    Path("baseline.json").write_text(to_json(make_record(results)))
    result = pytester.runpytest("-n1", "-k", "one", "--circuit-baseline=baseline.json")
    assert re.findall("vanished: (.*)", result.stdout.str()) == ["test_it.py::test_gone::m"]
