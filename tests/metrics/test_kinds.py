"""The protocols on directions, neurons, features and mixes."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings

from pytest_circuitlens import (
    Circuit,
    ClaimError,
    ClaimFailed,
    Dictionary,
    Direction,
    Task,
    assert_holds,
    assert_no_counterexample,
    discovery,
    q,
    strategies,
)
from pytest_circuitlens._claim.claim import binding_of
from pytest_circuitlens._claim.measurement import measured_of
from pytest_circuitlens._spec.circuit import part_set
from tests.metrics.planted_parts import (
    AXES,
    NAME,
    NEURONS,
    RANDOM,
    SIGNS,
    TASK,
    WHO,
    Signs,
    model,
    task,
    two_name_claim,
)
from tests.models import NAMES

FEATURES = SIGNS[24, 25]
EVERYWHERE = Direction(WHO, "all")
KINDS = {
    "direction": [NAME],
    "neurons": NEURONS,
    "features": FEATURES,
    "mix": [NAME, *NEURONS, "0.1", "1.2", "2.0"],
}


def of_kind(kind, **method):
    return two_name_claim(KINDS[kind], amplified=kind in ("neurons", "mix"), **method)


def outcomes(verdicts):
    return {verdict.quantity: verdict.outcome for verdict in verdicts}


@pytest.mark.parametrize("kind", ["direction", "neurons", "features"])
def test_what_is_planted_passes_d01(kind):
    verdicts = of_kind(kind).judge("D01")
    assert verdicts, verdicts
    assert "skipped" not in outcomes(verdicts).values()


@pytest.mark.parametrize(
    "circuit", [RANDOM, ["m2.4", "m2.5"], SIGNS[16, 17]], ids=["direction", "neurons", "features"]
)
def test_what_is_not_fails_d01(circuit):
    found = outcomes(two_name_claim(circuit, amplified=True).judge("D01"))
    assert {found[name] for name in ("selectivity", "corrupt_restore_behavioral", "output_variants")} == {
        "failed"
    }


@pytest.mark.parametrize("kind", KINDS)
def test_every_metric_runs_on_every_kind(kind):
    claim = of_kind(kind)
    verdicts = [
        *claim.judge("D01", "D02", "subnetwork_probe", "boundary_sweep", "epistemic_gradient"),
        *claim.judge("knockout", "robustness", "completeness", "interchange"),
        *claim.replace(controls=29).judge("hypothesis_tests"),
    ]
    unjudged = {verdict.metric: verdict.outcome for verdict in verdicts if verdict.reason}
    assert unjudged == ({} if kind == "mix" else {"epistemic_gradient": "skipped"}), verdicts


def test_a_directions_d_is_its_distance_from_39_controls_at_its_position():
    claim = two_name_claim(NAME, task(NAMES, NAMES), controls=0)
    measured, full = claim.measure("effect_size"), claim.scores().mean()
    with binding_of(claim).opened() as study:
        controls = [study.controls.draw("controls", number) for number in range(39)]
    assert all(name.endswith("@X") for control in controls for name in control.names)
    own, *others = (abs(1 - claim.scores(without=circuit).mean() / full) for circuit in (NAME, *controls))
    assert measured["d"].value == pytest.approx((own - np.mean(others)) / np.std(others, ddof=1), rel=0.01)
    assert measured_of(measured).entry().controls_run == 39


@pytest.mark.parametrize(("circuit", "options"), [(WHO, {}), ("0.1", {"by": "strength"})])
def test_the_dose_can_be_a_strength(circuit, options):
    claim = two_name_claim(circuit)
    details = claim.measure("dose_response", **options).details
    left = [
        claim.scores(without=circuit, strength=dose).mean() / claim.scores().mean()
        for dose in np.arange(5) / 4
    ]
    assert details["fractions"] == [0, 0.25, 0.5, 0.75, 1]
    assert details["faithfulness_at_fraction"] == pytest.approx(left, abs=1e-4)


def test_a_probe_reads_a_direction_at_its_own_position():
    assert two_name_claim(NAME).measure("subnetwork_probe")["subnetwork_probe"].value == 1
    assert two_name_claim(NAME.at("end")).measure("subnetwork_probe")["subnetwork_probe"].value <= 0.5


def test_a_direction_at_several_sites_skips_only_what_runs_it_alone():
    claim = two_name_claim(EVERYWHERE, allow=["readout"])
    verdicts = claim.judge("D01", "ce_delta")
    skipped = [verdict for verdict in verdicts if verdict.outcome == "skipped"]
    assert [verdict.metric for verdict in skipped] == [
        "output_variants", "output_variants_kl", "output_variants_topk", "mean_centered_logit",
    ]  # fmt: skip
    assert all("several sites" in verdict.reason and not verdict for verdict in skipped)
    assert verdicts, verdicts
    assert not claim.judge("output_variants")
    assert not claim.judge("output_variants", "knockout")


def test_verdicts_on_the_prompts_of_a_fit_are_flagged():
    fitted = Direction.from_means(model(), TASK, "resid3", "end", positive="Bob")
    verdicts = two_name_claim(fitted).judge(q.faithfulness > 0.7, q.faithfulness < 0.1, "knockout")
    assert sorted(verdict.outcome for verdict in verdicts if "in_sample" in verdict.flags) == [
        "failed", "failed", "reported",
    ]  # fmt: skip
    assert "in_sample" not in two_name_claim(WHO).judge(q.faithfulness > 0.7)[0].flags


@pytest.mark.parametrize(("gain", "outcome"), [(0.99, "reported"), (0.5, "inconclusive")])
def test_unexplained_variance_is_reported_and_too_much_is_inconclusive(gain, outcome):
    claim = two_name_claim(Dictionary(Signs(gain), "resid3")[24, 25])
    (verdict,) = claim.judge(q.recovery < 0.9)
    share = claim.measure("unexplained_variance")["unexplained_variance"].value
    assert verdict.measurement["unexplained_variance"].value == share
    assert "unexplained_variance" in repr(verdict)
    assert (share > 0.5) == (verdict.outcome == "inconclusive") == (outcome == "inconclusive")


@pytest.mark.parametrize("kind", KINDS)
def test_the_search_finds_no_counterexample_to_what_is_planted(kind):
    assert_no_counterexample(claim=of_kind(kind), max_examples=16)


def test_the_search_finds_one_to_a_wrong_direction():
    with pytest.raises(ClaimFailed, match="the circuit alone gets it wrong"):
        assert_no_counterexample(claim=two_name_claim(Direction(AXES[16], "resid3", "end")))


@pytest.mark.parametrize("circuit", [*KINDS.values(), [EVERYWHERE]], ids=[*KINDS, "all sites"])
def test_strategies_draw_each_kind(circuit):
    claim = two_name_claim(circuit)
    own = binding_of(claim).study.circuit

    @settings(max_examples=4)
    @given(
        strategies.random_circuits(claim=claim),
        strategies.subsets(claim=claim),
        strategies.prompts(claim=claim),
    )
    def check(control, subset, prompt):
        assert sorted(part.kind for part in part_set(control).parts) == sorted(
            part.kind for part in part_set(own).parts
        )
        assert not set(part_set(control).parts) & set(part_set(own).parts)
        assert set(part_set(subset).members) <= set(part_set(own).members)
        assert np.isfinite(claim.scores(without=control, prompts=[prompt])).all()

    check()


def test_a_helper_refuses_what_does_not_apply():
    with pytest.raises(ClaimError, match="does not apply"):
        assert_holds(q.faithfulness > 0.7, claim=two_name_claim(EVERYWHERE))


def test_a_fit_on_a_related_task_is_flagged_where_that_task_is_judged():
    fitted = Direction(WHO, fitted_on=[prompt.identity for prompt in two_name_claim([]).prompts])
    rows = [
        {
            **prompt.fields,
            "clean": f"then {prompt.clean}",
            "corrupt": f"then {prompt.corrupt}",
            "positions": {},
        }
        for prompt in two_name_claim([]).prompts
    ]
    verdicts = two_name_claim(fitted, Task(rows, name="longer", related=[TASK])).judge(
        q.faithfulness > 0.7, "cross_task_generalization"
    )
    assert {v.metric: "in_sample" in v.flags for v in verdicts} == {
        "output_variants": False,
        "cross_task_generalization": True,
    }


def test_a_ranked_circuit_in_a_role_remembers_its_prompts():
    circuit = Circuit({"best": discovery.rank(model(), TASK, "heads", steps=1).top(3)})
    assert "in_sample" in two_name_claim(circuit).judge("knockout")[0].flags


def test_idle_directions_beside_a_real_one_are_padding():
    idle = [Direction(AXES[axis], "resid3", "end", name=f"idle{axis}") for axis in range(50, 56)]
    (verdict,) = two_name_claim([WHO, *idle]).judge(q.cohens_d > 0.8)
    assert (verdict.outcome, "padded" in verdict.flags) == ("failed", True)


def test_every_active_feature_is_the_whole_scope_however_many_are_dead():
    class MostlyDead(Signs):
        def encode(self, x):
            return torch.nn.functional.pad(super().encode(x), (0, 896))

        def decode(self, features):
            return super().decode(features[..., :128])

    circuit = Dictionary(MostlyDead(), "resid3")[tuple(range(128))]
    (verdict,) = two_name_claim(circuit).judge(q.faithfulness > 0.7)
    assert "uninformative" in verdict.flags
    assert any("there is no control" in note for note in verdict.measurement.notes)
