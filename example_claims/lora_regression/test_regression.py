"""The three steps of guarding a claim in CI: save a baseline, fine-tune, and compare. It needs the extra [peft]."""

import json
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
JUDGE = ("-m", "pytest", HERE / "greater_than.claim.toml")


def python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)]).returncode


def test_a_harmful_adapter_regresses(tmp_path):
    baseline, adapter, results = tmp_path / "baseline.json", tmp_path / "adapter", tmp_path / "results.json"
    assert python(*JUDGE, f"--circuit-json={baseline}") == 0
    assert python(HERE / "train_adapter.py", adapter) == 0
    assert (
        python(*JUDGE, f"--model={adapter}", f"--circuit-baseline={baseline}", f"--circuit-json={results}")
        == 1
    )

    (entry,) = json.loads(results.read_text())["results"]
    assert entry["verdict"] == "regressed"
    assert "The model lost the task" in entry["reason"]
