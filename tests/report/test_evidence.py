"""The five lines and the sentence for a paper."""

import pytest

from pytest_circuitlens._record.record import make_record
from pytest_circuitlens._report import terminal
from pytest_circuitlens._report.evidence import ASPECTS, evidence_for, summarise
from pytest_circuitlens._report.markdown import render_markdown
from pytest_circuitlens._report.page import render_page
from pytest_circuitlens._spec.catalogue import METRIC_OF
from pytest_circuitlens._spec.threshold import as_threshold
from tests.report.made_up import entry, quantity, threshold


def measured(name, value, spread=0.01, **fields):
    usual = {"metric": METRIC_OF[name].name, "thresholds": [], "quantities": {name: quantity(value, spread)}}
    return entry(**usual | fields)


def lines(*entries):
    return {line.aspect: (line.status, line.detail) for line in summarise(entries).lines}


def test_the_bars_are_the_metrics_own_defaults():
    for test in (test for aspect in ASPECTS for test in evidence_for(aspect)):
        metric = METRIC_OF[test.quantity]
        defaults = [t for t in map(as_threshold, metric.thresholds) if t.quantity == test.quantity]
        assert all((t.comparison, t.bound) == (test.bar.comparison, test.bar.bound) for t in defaults)


def test_each_line_has_the_documented_evidence_in_order():
    assert {aspect: [test.quantity for test in evidence_for(aspect)] for aspect in ASPECTS} == {
        "needed": ["recovery", "cohens_d"],
        "enough": ["output_variants", "corrupt_restore_behavioral", "interchange_accuracy"],
        "graded": ["monotonicity", "max_effect"],
        "specific": ["selectivity", "therapeutic_ratio", "selectivity_index"],
        "general": ["generalization_gap", "cross_task_generalization", "worst_faithfulness"],
    }


def test_the_sentence_claims_what_was_tested_and_no_more():
    kl = measured("output_variants_kl", 2, thresholds=[threshold("output_variants_kl", "<", 1, met=False)])
    entries = [entry(0.9), measured("recovery", 0.8), kl]
    assert summarise(entries).sentence == (
        "In small, on 64 prompts of names (logit_diff, mean ablation, 95% intervals), a circuit of 2 heads was "
        "sufficient (faithfulness 0.90 [0.80, 1.00]); it was not shown to be needed (share of the score left "
        "without it 0.80 [0.79, 0.81], needs < 0.5); it missed output_variants_kl < 1; it was not judged on "
        "whether it is graded in its effect, specific or general."
    )
    assert lines(*entries)["graded"] == ("untested", 'run protocol("dose_response")')


@pytest.mark.parametrize(
    ("passed", "why"),
    [
        (entry(0.55, spread=0.01), "needs > 0.7"),  # its own threshold is lax
        (entry(0.1, comparison="<"), "needs > 0.7"),  # a negative claim
        (entry(0.85, thresholds=[threshold("output_variants", ">", 0.9, met=False)]), "needs > 0.9"),
        (entry(0.75), "borderline"),
        (entry(quantities={"output_variants": quantity(0.9, control=0.8)}), "as for random circuits"),
        (entry(claim={"scope_share": 0.6}), "over half of the scope"),
        (entry(flags=["in_sample"]), "chosen on"),
    ],
)
def test_a_weak_pass_shows_nothing(passed, why):
    status, detail = lines(passed)["enough"]
    assert status == "not shown"
    assert why in detail


def test_one_miss_outweighs_a_pass():
    assert lines(entry(0.9), measured("interchange_accuracy", 0.2))["enough"][0] == "not shown"


def test_padding_and_halves_are_no_evidence():
    padded = measured("cohens_d", 1, quantities={"cohens_d": quantity(1.0), "superiority": quantity(0.6)})
    assert lines(padded)["needed"] == ("not shown", "Cohen's d 1.00 [0.90, 1.10], padded")
    gaps = (measured("generalization_gap", 0.05, claim={"held_out": count}) for count in (0, 32))
    assert [lines(gap)["general"][0] for gap in gaps] == ["not shown", "shown"]


def test_one_dose_or_a_curve_of_noise_is_not_graded():
    single = measured("monotonicity", 1.0, None, details={"fractions": [0, 1]})
    idle = measured(
        "monotonicity", 1.0, quantities={"monotonicity": quantity(1.0, None), "selectivity": quantity(0.1)}
    )
    assert [lines(one)["graded"][0] for one in (single, idle)] == ["not shown"] * 2


def test_the_strength_curve_shows_graded_and_specific():
    found = lines(measured("max_effect", 1.4), measured("therapeutic_ratio", 8))
    assert (found["graded"][0], found["specific"][0]) == ("shown", "shown")


def test_what_could_not_be_judged_is_untested():
    stuck = entry(verdict="inconclusive", quantities={"full_score": quantity(-1.0)})
    assert lines(stuck)["enough"] == (
        "untested",
        'faithfulness could not be judged; run protocol("corrupt_restore_behavioral")',
    )


@pytest.mark.parametrize("render", [terminal.summary, render_markdown, render_page])
def test_it_heads_every_report(render):
    text = render(make_record([entry(claim={"scope_share": 0.25})])).rpartition("</style>\n</head>")[2]
    places = [text.index(word) for word in ("25% of the scope", *ASPECTS, "For a paper", "quantity")]
    assert places == sorted(places)


@pytest.mark.parametrize(("value", "met"), [(0.55, True), (0.45, False)])
def test_a_borderline_verdict_says_how_many_prompts_would_decide_it(value, met):
    # The interval reaches twice as far as the threshold, which takes four times the 64 prompts.
    near = entry(value, thresholds=[threshold("output_variants", ">", 0.5, met=met)])
    assert "If faithfulness keeps its value, about 260 prompts would decide it." in terminal.remarks([near])
