"""The disk cache: bounded, shared between processes, and unharmed by damage or a kill."""

import subprocess
import sys

import numpy as np
import pytest

from pytest_circuitlens import Claim, Task, q
from pytest_circuitlens._models.workspace import Workspace
from pytest_circuitlens._runs.runner import Runner
from pytest_circuitlens._runs.store import Store
from tests.models import PLANTED, planted_task

FIGURES = {"score": np.arange(100.0)}
HOLDER = """
import sys, pathlib
from pytest_circuitlens._runs.store import Store
with Store(pathlib.Path(sys.argv[1])).reserved(["a"], 1, durable=True):
    print("holding", flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def computed(monkeypatch):
    """Every run that reaches a model."""
    runs, compute = [], Runner._compute
    monkeypatch.setattr(
        Runner,
        "_compute",
        lambda self, prompts, todo, *rest: runs.extend(todo) or compute(self, prompts, todo, *rest),
    )
    return runs


@pytest.fixture
def fresh_claim(planted_folder, tmp_path):
    """As a new process would build it: only the folder is shared."""

    def build(task=None, **settings):
        with Workspace(cache=tmp_path, **settings).active():
            return Claim(planted_folder, task or planted_task(), PLANTED)

    return build


def test_a_changed_threshold_costs_no_run_and_metrics_share_theirs(fresh_claim, computed):
    assert fresh_claim().judge(q.faithfulness > 0.7)
    assert len(computed) == len(set(computed)) > 0
    computed.clear()
    assert not fresh_claim().judge(q.faithfulness > 1.5, "output_variants_kl", "calibration")
    assert computed == []


def test_what_changes_a_result_changes_its_key(fresh_claim, computed):
    claim = fresh_claim()
    rows = [dict(prompt.fields) for prompt in claim.prompts]
    others = [
        claim,
        claim.replace(ablation="resample"),
        claim.replace(engine="hooks"),
        fresh_claim(dtype="float64"),
        fresh_claim(Task(rows[1:])),
        fresh_claim(Task(rows, score="prob_diff")),
        fresh_claim(Task([row | {"wrong": " cat"} for row in rows])),
        fresh_claim(Task([row | {"group": index % 4} for index, row in enumerate(rows)])),
        fresh_claim(Task(rows, score=lambda logits, prompts: logits[:, 2])),
        fresh_claim(Task(rows, score=lambda logits, prompts: logits[:, 3])),
    ]
    for other in others:
        other.scores(without=PLANTED)
    assert len(computed) == len(others)


def test_an_interrupted_measurement_resumes(fresh_claim, computed, monkeypatch):
    counting = Runner._compute

    def interrupted(*arguments):
        if len(computed) > 12:
            raise KeyboardInterrupt
        return counting(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Runner, "_compute", interrupted)
        with pytest.raises(KeyboardInterrupt):
            fresh_claim().measure("effect_size")
    finished = len(computed)
    assert fresh_claim().judge("effect_size")
    assert finished < len(computed) == len(set(computed))


@pytest.mark.parametrize("damage", [lambda old: b"", lambda old: old[:-9], lambda old: old[:-1] + b"\x01"])
def test_a_damaged_entry_is_computed_again(tmp_path, damage):
    Store(tmp_path).put("a", FIGURES, durable=True)
    (path,) = tmp_path.glob("*/a.run")
    path.write_bytes(damage(path.read_bytes()))
    assert Store(tmp_path).get("a") is None
    Store(tmp_path).remember("a", lambda: FIGURES, durable=True)
    np.testing.assert_array_equal(Store(tmp_path).get("a")["score"], FIGURES["score"])


def test_the_folder_stays_under_its_limit_and_holds_only_entries(tmp_path):
    store = Store(tmp_path, limit=20_000)
    for number in range(100):
        store.remember(str(number), lambda: FIGURES, durable=True)
        assert sum(path.stat().st_size for path in tmp_path.glob("*/*")) <= 20_000
    assert {path.suffix for path in tmp_path.glob("*/*")} == {".run"}
    assert Store(tmp_path).get("99") is not None
    assert Store(tmp_path).get("0") is None


def test_a_run_that_another_process_holds_is_left_to_it_until_it_is_killed(tmp_path):
    with subprocess.Popen(
        [sys.executable, "-c", HOLDER, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        assert holder.stdout.readline().strip() == b"holding"
        with Store(tmp_path).reserved(["a", "b"], 2, durable=True) as reserved:
            assert reserved == ["b"]
        holder.kill()
    with Store(tmp_path).reserved(["a", "b"], 2, durable=True) as reserved:
        assert reserved == ["a", "b"]


def test_a_folder_that_cannot_be_written_costs_a_warning_and_no_result(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="Runs are not being kept"):
        assert Store(tmp_path / "file").remember("a", lambda: FIGURES, durable=True)["score"][5] == 5


def test_changing_returned_scores_does_not_reach_the_cache(fresh_claim):
    claim = fresh_claim()
    claim.scores()[:] = 0
    assert claim.scores().min() > 0


def test_a_run_that_a_suspended_process_holds_is_computed_after_a_bounded_wait(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("pytest_circuitlens._runs.store.ANNOUNCED_WAIT", 0.1)
    monkeypatch.setattr("pytest_circuitlens._runs.store.LONGEST_WAIT", 0.5)
    waiting = Store(tmp_path)
    with Store(tmp_path).reserved(["a", "b"], 2, durable=True):
        with (
            pytest.warns(UserWarning, match="suspended"),
            waiting.reserved(["a", "b"], 1, durable=True) as held,
        ):
            assert held == ["a"]
        assert capsys.readouterr().err.count("Waiting up to") == 1
        assert waiting.remember("b", lambda: {"x": np.ones(1)}, durable=True)["x"] == 1
        assert capsys.readouterr().err == ""
