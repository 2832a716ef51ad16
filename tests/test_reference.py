"""Real GPT-2 against the values of an independent implementation."""

import json
from pathlib import Path

import numpy as np
import pytest

from pytest_circuitlens import Circuit, Claim, Task, q
from pytest_circuitlens._spec.catalogue import METRIC_OF, METRICS, PROTOCOLS

pytestmark = pytest.mark.real_model
REFERENCE = Path(__file__).parent / "reference"
EXPECTED = json.loads((REFERENCE / "expected.json").read_text())
CASES = EXPECTED["cases"]
IOI_CASES = [name for name in CASES if "quantities" in CASES[name]]
D01 = {quantity for metric in PROTOCOLS["D01"] for quantity in METRICS[metric].quantities}
SLOW_HOOKS = pytest.param("hooks", marks=pytest.mark.slow)


def claim_of(name, **method):
    case = CASES[name]
    related = [Task.load(REFERENCE / case["related"])] if "related" in case else []
    task = Task.load(REFERENCE / case["prompts"], score=case.get("score"), related=related)
    return Claim("gpt2", task, case["circuit"], **method)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("engine", ["auto", SLOW_HOOKS])
def test_mean_scores(name, engine):
    claim, expected = claim_of(name, engine=engine), CASES[name]["mean_scores"]
    assert claim.engine_name == ("incremental" if engine == "auto" else "hooks")
    for run, arguments in (
        ("full", {}),
        ("corrupt", {"restore": []}),
        ("restore", {"restore": claim.circuit}),
    ):
        assert claim.scores(**arguments).mean() == pytest.approx(expected[run], abs=0.002)
    for ablation in expected.keys() - {"full", "corrupt", "restore"}:
        scores = claim.replace(ablation=ablation).scores
        found = {
            "only": scores(only=claim.circuit),
            "without": scores(without=claim.circuit),
            "empty": scores(only=[]),
        }
        assert {run: values.mean() for run, values in found.items()} == pytest.approx(
            expected[ablation], abs=0.002
        )


def assert_quantities_match(claim, expected, keys):
    found = {key: claim.measure(METRIC_OF[key].name)[key].value for key in expected.keys() & keys}
    assert found == pytest.approx({key: expected[key] for key in found}, abs=0.002)
    assert found


@pytest.mark.parametrize("name", IOI_CASES)
def test_d01_quantities_of_the_whole_circuit(name):
    whole = {key for key in D01 if METRIC_OF[key].name not in ("effect_size", "dose_response")}
    assert_quantities_match(claim_of(name, controls=0), CASES[name]["quantities"], whole)


def test_the_damage_of_a_head_in_every_other_layer():
    claim, damage = claim_of("ioi"), EXPECTED["ioi_damage"]
    full = claim.scores().mean()
    for layer in range(1, 12, 2):
        head = max((f"{layer}.{index}" for index in range(12)), key=lambda head: abs(damage[head]))
        lost = full - claim.scores(without=head).mean()
        assert lost / full == pytest.approx(damage[head], abs=0.002), head


@pytest.mark.slow
@pytest.mark.parametrize("name", IOI_CASES)
@pytest.mark.parametrize("engine", ["auto", "hooks"])
def test_d01_quantities(name, engine):
    claim, expected = claim_of(name, engine=engine, controls=0), CASES[name]["quantities"]
    assert claim.measure("effect_size").details["damage"] == pytest.approx(EXPECTED["ioi_damage"], abs=0.002)
    curve = claim.measure("dose_response").details["faithfulness_at_fraction"]
    assert curve == pytest.approx(expected["faithfulness_at_fraction"], abs=0.002)
    assert_quantities_match(claim, expected, D01)


@pytest.mark.parametrize("name", IOI_CASES)
def test_d02_and_d03_quantities(name):
    claim, expected = claim_of(name, controls=0), CASES[name]["quantities"]
    for key in expected.keys() - D01 - {"faithfulness_at_fraction"}:
        tolerance = 0.08 if key == "subnetwork_probe" else 0.002  # a probe depends on its folds
        assert claim.measure(key)[key].value == pytest.approx(expected[key], abs=tolerance), key


def test_the_published_circuit_passes_d01():
    verdicts = claim_of("ioi").judge("D01")
    assert verdicts, verdicts
    assert verdicts[2].measurement["selectivity"].value == pytest.approx(28, abs=3)


@pytest.mark.parametrize("name", ["name_movers_alone", "wrong_heads"])
def test_the_wrong_circuits_fail_d01(name):
    missed = {
        verdict.quantity for verdict in claim_of(name, controls=2).judge("D01") if verdict.outcome == "failed"
    }
    assert missed >= {
        "monotonicity",
        "selectivity",
        "output_variants",
        "output_variants_kl",
        "output_variants_topk",
    }


@pytest.mark.slow
def test_the_report_shows_the_gap_and_how_well_random_heads_probe():
    gap, probe = claim_of("ioi").judge(q.generalization_gap < 0.2, q.subnetwork_probe > 0.7)
    assert (gap.outcome, probe.outcome) == ("failed", "passed")
    assert "0.348" in str(gap)
    assert probe.measurement["subnetwork_probe"].control == pytest.approx(0.7, abs=0.12)
    assert "Random circuits reach a probe accuracy" in str(probe)


@pytest.mark.parametrize("engine", ["auto", SLOW_HOOKS])
def test_an_edge_circuit_scores_each_prompt_as_eap_ig_does(engine):
    expected = json.loads((REFERENCE / "ioi_edges.json").read_text())
    claim = Claim(
        "gpt2", Task.load(REFERENCE / "ioi.jsonl"), expected["edges"], ablation="resample", engine=engine
    )
    np.testing.assert_allclose(claim.scores(only=claim.circuit), expected["only"], atol=0.005)


def test_a_prompt_scores_the_same_alone_and_among_longer_ones():
    text = "When Mary and John went to the store, John gave a drink to"
    row = {"clean": text, "answer": " Mary", "wrong": " John"}
    among = Task([row | {"clean": f"It was a long and rainy day in the old town. {text}"}, row])
    assert Claim("gpt2", among, []).scores()[1] == pytest.approx(
        Claim("gpt2", Task([row]), []).scores()[0], abs=1e-3
    )


@pytest.mark.parametrize("model", ["gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M"])
def test_the_engines_agree_on_real_models(model):
    rows = [json.loads(line) for line in (REFERENCE / "ioi.jsonl").read_text().splitlines()]
    task = Task([row for row in rows if row["group"] == rows[0]["group"]][:3])
    nodes, edges = (
        Circuit(["0.1@S2", "2.2@S1+1", "4.3@end", "5.0", "m3"]),
        Circuit(["0.1->3.4:k", "m0->m2", "3.4->logits"]),
    )
    fast, oracle = (Claim(model, task, nodes, engine=engine) for engine in ("auto", "hooks"))
    assert fast.engine_name == "incremental"
    runs = [{}, {"only": nodes}, {"without": nodes}, {"restore": nodes}, {"without": edges}]
    # Batching alone moves Pythia's logits by 5e-3.
    np.testing.assert_allclose(
        [fast.scores(**r) for r in runs],
        [oracle.scores(**r) for r in runs],
        atol=0.02 if "pythia" in model else 1e-3,
    )
