"""Which flags a pass gets, which of them fail it, and which prompts are judged."""

import itertools

import numpy as np
import pytest

from pytest_circuitlens import Circuit, Claim, ClaimError, Task, d, discovery, metrics, q
from pytest_circuitlens._claim.claim import binding_of
from pytest_circuitlens._claim.measurement import Measurement
from pytest_circuitlens._claim.verdicts import verdict_on
from pytest_circuitlens._metrics.effect import _permutation_p
from pytest_circuitlens._spec.results import Finding, Quantity
from tests.models import PETS, PLANTED, planted_task, random_rows, tiny_model
from tests.report.made_up import entry


def judged(threshold, measured, *, in_sample=False, details=(), claim=(), **others):
    quantities = {threshold.quantity: measured} | {name: Quantity(value) for name, value in others.items()}
    finding = Finding(quantities, dict(details), in_sample=in_sample)
    verdict = verdict_on(Measurement("made_up", finding, {}, entry(claim=claim).claim), threshold)
    return verdict.outcome, verdict.flags


@pytest.mark.parametrize(
    ("threshold", "measured", "expected"),
    [
        (d > 1, Quantity(2, 1.5, 3, 0), ("passed", ())),
        (d > 1, Quantity(2, 0.5, 3, 0), ("passed", ("borderline",))),
        (d > 1, Quantity(2, 1.5, 3, 0, 0.5, 4), ("passed", ("template_dependent",))),
        (d > 1, Quantity(2, 1.5, 3, 1.2), ("failed", ("uninformative",))),
        (d >= 0.8, Quantity(2, 1.5, 3, 1.2), ("failed", ("uninformative",))),
        (d > 0.79, Quantity(2, 1.5, 3, 1.2), ("passed", ("uninformative",))),  # only a guard
        (d < 1, Quantity(0, -0.5, 0.5, 0), ("passed", ())),  # a negative claim
        (q.recovery < 0.5, Quantity(0.1, control=0.2), ("failed", ("uninformative",))),
        (q.recovery < 0.6, Quantity(0.1, control=0.2), ("passed", ("uninformative",))),
        (q.monotonicity >= 0.8, Quantity(1, control=1), ("passed", ("uninformative",))),
        (q.output_variants_kl < 1, Quantity(0.1, control=0.2), ("passed", ("uninformative",))),
    ],
    ids=repr,
)
def test_the_flags_of_a_pass_and_whether_they_fail_it(threshold, measured, expected):
    assert judged(threshold, measured) == expected


@pytest.mark.parametrize(
    ("name", "bar"),
    {
        "cohens_d": 0.8, "selectivity": 2, "faithfulness": 0.7, "corrupt_restore_behavioral": 0.5,
        "interchange_accuracy": 0.7, "flip_rate": 0.5, "max_effect": 0.5, "therapeutic_ratio": 2,
        "selectivity_index": 10,
    }.items(),
)  # fmt: skip
def test_a_pass_that_says_it_is_this_circuit_fails_if_random_ones_get_it(name, bar):
    measured = Quantity(20, control=19)
    assert [judged(getattr(q, name) > bound, measured)[0] for bound in (bar - 0.01, bar, bar + 1)] == [
        "passed",
        "failed",
        "failed",
    ]


def test_any_pass_in_sample_fails_even_a_lax_or_negative_one():
    for threshold in (d > -5, d < 9, q.output_variants_kl < 9):
        assert judged(threshold, Quantity(1), in_sample=True) == ("failed", ("in_sample",))


def test_allowing_one_flag_leaves_another():
    found = judged(d > 0.8, Quantity(2), in_sample=True, superiority=0.5, claim={"allow": ["padded"]})
    assert found == ("failed", ("padded", "in_sample"))


@pytest.mark.parametrize("allow", [["paded"], 3, [None]])
def test_allow_takes_only_flags(planted_claim, allow):
    with pytest.raises(ClaimError, match="flag"):
        planted_claim.replace(allow=allow)


def test_the_whole_model_is_no_circuit_by_any_test(planted_claim):
    everything = planted_claim.replace(circuit=["attn0", "attn1", "attn2"])
    verdicts = everything.judge(
        q.faithfulness > 0.7, q.recovery < 0.5, "corrupt_restore_behavioral", "interchange"
    )
    assert {(verdict.outcome, verdict.flags) for verdict in verdicts} == {("failed", ("uninformative",))}


def test_the_best_head_of_a_tiny_model_is_not_put_down_to_chance():
    """It is one of 12, so its p-value cannot go under 1/12."""
    model, rows = tiny_model("gpt2"), random_rows(24)
    signs = Claim(model, Task(rows), []).scores()
    rows = [
        r if s > 0 else r | {"answer": r["wrong"], "wrong": r["answer"]}
        for r, s in zip(rows, signs, strict=True)
    ]
    claim = Claim(model, Task(rows), ["0.0"], controls=0)
    damage = claim.measure("effect_size").details["damage"]
    (verdict,) = claim.replace(circuit=max(damage, key=lambda head: abs(damage[head]))).judge(d > 0.8)
    assert verdict.measurement.details["permutation_p"] == pytest.approx(1 / 12)
    assert (verdict.outcome, "uninformative" in verdict.flags) == ("passed", False)
    assert judged(d > 0.8, Quantity(2), details={"permutation_p": 0.1, "smallest_p": 0.05})[0] == "failed"


def test_a_small_models_p_value_is_exact():
    from scipy import stats

    inside, outside = np.array([5.0, 4.0, 1.5]), np.array([1.0, 2.0, 3.0, 0.5])
    exact = stats.permutation_test((inside, outside), lambda a, _: a.sum(), alternative="greater")
    assert _permutation_p(inside, outside, np.random.default_rng(0)) == pytest.approx(exact.pvalue)


class TestOverlap:
    @pytest.fixture
    def rows(self, planted_claim):
        """With no repeat and no mirror image."""
        pairs = {frozenset([one.clean, one.corrupt]): one for one in planted_claim.prompts}
        return list({prompt.clean: dict(prompt.fields) for prompt in pairs.values()}.values())[:40]

    def drafted(self, planted_claim, rows, chosen_on):
        circuit = discovery.rank(binding_of(planted_claim).given_model, Task(rows[:chosen_on])).top(2)
        return planted_claim.replace(task=Task(rows), circuit=circuit, controls=2, ablation="resample")

    def test_with_most_prompts_new_it_is_judged_on_those(self, planted_claim, rows):
        claim = self.drafted(planted_claim, rows, 19)
        (verdict,) = claim.judge(q.faithfulness > 0.5)
        full, only, empty = claim.scores(), claim.scores(only=claim.circuit), claim.scores(only=[])
        assert len(full) == len(claim.prompts) == 40
        assert (verdict.outcome, verdict.flags) == ("passed", ())
        assert verdict.measurement["full_score"].value == pytest.approx(full[19:].mean())
        assert verdict.measurement["faithfulness"].value == pytest.approx(
            (only - empty)[19:].mean() / (full - empty)[19:].mean()
        )
        assert "judged on the 21 new prompts alone" in " ".join(verdict.measurement.notes)

    def test_with_half_of_them_new_it_is_in_sample(self, planted_claim, rows):
        (verdict,) = self.drafted(planted_claim, rows, 20).judge(q.faithfulness > 0.5)
        assert (verdict.outcome, verdict.flags) == ("failed", ("in_sample",))

    @pytest.mark.usefixtures("own_metrics")
    def test_a_users_metric_and_its_controls_see_the_new_prompts(self, planted_claim, rows):
        @metrics.metric
        def kept(claim):
            return claim.scores(only=claim.circuit) - claim.replace(circuit=[]).scores()

        claim = self.drafted(planted_claim, rows, 10)
        expected = (claim.scores(only=claim.circuit) - claim.scores())[10:].mean()
        assert claim.measure("kept")["kept"].value == pytest.approx(expected)

    def test_a_circuit_made_from_a_chosen_one_remembers_its_prompts(self, planted_claim):
        top = discovery.rank(binding_of(planted_claim).given_model, planted_claim.task, "edges").top(6)
        for circuit in (top.nodes(), Circuit({"role": top}), top - next(iter(top))):
            assert (
                "in_sample" in planted_claim.replace(circuit=circuit, controls=0).judge("knockout")[0].flags
            )

    def test_repeats_do_not_dilute_a_gap(self, planted_folder):
        """The planted circuit does not carry the held-out pets, whatever copies of the names stand beside them."""
        honest = Claim(planted_folder, planted_task(held_out_words=PETS), PLANTED, controls=0)
        own, held_out = (
            [dict(p.fields) for p in side]
            for side in (honest.prompts, binding_of(honest).study.held_out.prompts)
        )
        copies = (row | {"split": "test"} for row in itertools.chain(*[own] * 5))
        diluted = honest.replace(task=Task([*own, *held_out, *copies])).measure("generalization_gap")
        gap = honest.measure("generalization_gap")["generalization_gap"].value
        assert diluted["generalization_gap"].value == pytest.approx(gap)
        assert gap > 0.9
        assert "240 of 264 repeat" in " ".join(diluted.notes)
