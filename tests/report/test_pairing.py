"""The paired comparison with a baseline, against SciPy's paired t interval."""

import numpy as np
import pytest
from scipy import stats

from pytest_circuitlens._record.record import Estimate, Record, make_record
from pytest_circuitlens._record.serialising import from_json, to_json
from pytest_circuitlens._report.baseline import Baseline
from pytest_circuitlens._study.bootstrap import Bootstrap, quantity
from tests.report.made_up import entry, threshold

RNG = np.random.default_rng(0)
SCORES, NOISE = RNG.gamma(4, 0.75, 64), RNG.normal(0, 0.1, 64)
PROMPTS = Bootstrap(range(64), [0])


def result(values, name="full_score", comparison=">", **fields):
    made = entry(metric=name, thresholds=[threshold(name, comparison, 0)], **fields)
    made.quantities = {name: Estimate.of(PROMPTS.finished(quantity(PROMPTS.mean(values), by_prompt=values)))}
    return made


def saved(*entries, tolerance=0.05):
    return Baseline(from_json(to_json(make_record(entries)), Record), tolerance)


@pytest.mark.parametrize("claims", [1, 25])
@pytest.mark.parametrize("tolerance", [0.01, 0.05])
@pytest.mark.parametrize(("comparison", "sign"), [(">", -1), ("<", 1)])
def test_the_line_is_where_the_paired_t_test_puts_it(claims, tolerance, comparison, sign):
    others = [result(SCORES, "mine", key=f"{number}.py::test::mine") for number in range(claims - 1)]
    baseline = saved(result(SCORES, "mine", comparison), *others, tolerance=tolerance)
    # Each claim has the quantity and full_score.
    reach = stats.t.ppf(1 - 0.05 / (2 * claims), 63) * stats.sem(NOISE) + tolerance * SCORES.mean()
    verdicts = [
        baseline.compare(
            result(SCORES + NOISE - NOISE.mean() + sign * reach * factor, "mine", comparison)
        ).verdict
        for factor in (0.995, 1.005, -2)
    ]
    assert verdicts == ["passed", "regressed", "passed"]


def test_a_drop_inside_the_old_interval_regresses_and_names_the_prompts():
    before, now = result(SCORES), result(0.91 * SCORES)
    assert now.quantities["full_score"].value > before.quantities["full_score"].low
    reason = saved(before).compare(now, quote_prompts=lambda: [f"<{row}>" for row in range(64)]).reason
    top = SCORES.argmax()
    assert (
        f"The score fell on 64 of 64 prompts, most on <{top}> ({SCORES[top]:.2f} to {0.91 * SCORES[top]:.2f})"
        in reason
    )


def test_a_drop_within_the_tolerance_is_listed():
    compared = saved(result(SCORES)).compare(result(0.96 * SCORES))
    assert compared.verdict == "passed"
    assert compared.changed[0].startswith("full_score moved from")


def test_rounding_near_0_is_allowed_even_with_no_tolerance():
    baseline = saved(result(0 * SCORES), tolerance=0)
    assert [baseline.compare(result(0 * SCORES - by)).verdict for by in (5e-4, 2e-3)] == [
        "passed",
        "regressed",
    ]


def test_a_baseline_with_nothing_to_pair_keeps_the_rule_of_its_interval_and_says_so():
    old = result(SCORES)
    known = old.quantities["full_score"]
    old.quantities["full_score"] = Estimate(known.value, known.low, known.high)
    slight, gross = (saved(old).compare(result(share * SCORES)) for share in (0.91, 0.5))
    assert (slight.verdict, gross.verdict) == ("passed", "regressed")
    assert "no values to compare in pairs" in slight.notes[0]
