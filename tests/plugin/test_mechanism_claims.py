"""Under pytest: skipped metrics, the flag in_sample, and off-target tasks in claim files."""

from pytest_circuitlens import Claim, Task
from tests.metrics.planted_parts import PET_TASK
from tests.models import PLANTED

BODY = """
import numpy as np

AXES = np.eye(64)[24:32]
EVERYWHERE = pytest.mark.claim(model=MODEL, task=TASK, circuit=Direction(AXES, "all"), controls=2)
test_kl = EVERYWHERE(protocol("output_variants_kl", known_failures={"output_variants_kl": "It would miss."}))

@EVERYWHERE
def test_both():
    assert_holds(q.ce_delta < 99, q.faithfulness > 0.7)

@EVERYWHERE
def test_beside_a_miss():
    assert_holds(q.faithfulness > 0.7, q.ce_delta < 0)

@EVERYWHERE
def test_search():
    assert_no_counterexample()

def test_fitted():
    seen = [prompt.identity for prompt in Claim(MODEL, TASK, []).prompts[:3]]
    fitted = Direction(AXES, "resid3", "end", fitted_on=seen)
    assert_holds(q.faithfulness > 0.7, claim=Claim(MODEL, TASK, fitted, controls=2))

@pytest.mark.claim(model=MODEL, task=TASK)
def test_heads_need_no_circuit():
    assert_attends(["0.1"], q.attention < 0.1, key="end")
"""


def test_a_claim_file_keeps_its_off_target_task(project):
    project.write_claim_file("")
    options = {"strength_response": {"off_target": [PET_TASK], "strengths": [0.5, 1]}}
    claim = Claim(project.path / "planted", Task.load(project.prompts), PLANTED, controls=0, options=options)
    claim.save(project.path / "window.claim.toml", protocols=["strength_response"])
    result = project.run("window.claim.toml")
    result.assert_outcomes(passed=3)
    saved, own = result.record["results"][0]["details"], claim.measure("strength_response").details
    assert (saved["off_target_tasks"], saved["off_target_hash"]) == (["pets"], own["off_target_hash"])


def test_skips_and_flags_reach_pytest_and_the_record(project):
    project.write(BODY, marked=False)
    result = project.run("--circuit-strict")
    result.assert_outcomes(passed=2, failed=3, skipped=1)
    assert result.verdicts == {
        "test_kl[output_variants_kl]::output_variants_kl": "skipped",
        "test_both": "error",
        "test_beside_a_miss": "error",
        "test_search": "error",
        "test_fitted::output_variants": "passed",
        "test_heads_need_no_circuit::attention": "passed",
    }
    assert result.entries["test_fitted::output_variants"]["flags"] == []
    assert "is at several sites" in result.text
    assert "fitted or chosen on 3 of the prompts" in result.text
