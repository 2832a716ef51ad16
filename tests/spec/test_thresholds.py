import math

import pytest

from pytest_circuitlens import ClaimError, d, q
from pytest_circuitlens._machine import parse_size
from pytest_circuitlens._spec.method import Method
from pytest_circuitlens._spec.protocol import plan
from pytest_circuitlens._spec.results import Quantity
from pytest_circuitlens._spec.threshold import as_threshold, meets


def test_a_threshold_is_the_same_from_a_comparison_and_from_text():
    assert (d > 0.8) == as_threshold("q.cohens_d>.8") == as_threshold(str(d > 0.8))
    assert (q.faithfulness >= 1).quantity == "output_variants"


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: bool(d > 0.8),
        lambda: 0.5 < d < 1,
        lambda: bool(d),
        lambda: d != 0,
        lambda: d > math.nan,
        lambda: d > "0.8",
        lambda: q.cohen_d,
        lambda: q.effect_size,
        lambda: as_threshold(True),
        lambda: as_threshold("cohens_d == 1"),
    ],
)
def test_misuse_cannot_pass_by_accident(misuse):
    with pytest.raises(ClaimError):
        misuse()


def test_only_a_number_on_the_right_side_meets_a_threshold():
    assert [meets(value, d > 1) for value in (2, 1, math.nan, None)] == [True, False, False, False]
    assert [meets(value, d <= 1) for value in (2, 1, math.nan, None)] == [False, True, False, False]


def test_a_threshold_replaces_the_default_on_its_quantity_or_adds_a_test():
    checks = {check.name: check for check in plan(["D01"], [d > 2, "recovery < 0.2"])}
    assert len(checks) == len(plan(["D01"])) + 1
    assert checks["cohens_d"].threshold == (d > 2)
    assert checks["recovery"].metric == "knockout"
    assert checks["mean_centered_logit"].threshold is None
    assert [check.name for check in plan([], [d > 1, d < 3])] == ["cohens_d>1", "cohens_d<3"]


def test_a_reason_goes_to_a_quantity_or_to_all_of_a_metric():
    checks = plan(["D01"], known_failures={"faithfulness": "weak"}, skip={"dose_response": "slow"})
    assert [check.name for check in checks if check.known_failure] == ["output_variants"]
    assert [check.name for check in checks if check.skip] == ["monotonicity", "selectivity"]


@pytest.mark.parametrize(
    ("names", "reasons", "message"),
    [
        (["D1"], {}, "Did you mean 'D01'"),
        (["D01"], {"known_failures": {"calibration": "why"}}, "not tested here"),
        (["D01"], {"known_failures": {"cohens_d": " "}}, "gives no reason"),
        (["D01"], {"known_failures": {"mean_centered_logit": "why"}}, "report-only"),
        (["D01"], {"known_failures": {"d": "why"}, "skip": {"d": "why"}}, "also skipped"),
        (["D01"], {"skip": ["cohens_d"]}, "maps each quantity to a reason"),
    ],
)
def test_a_bad_plan_is_refused(names, reasons, message):
    with pytest.raises(ClaimError, match=message):
        plan(names, **reasons)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ablation": "zeros"}, "Did you mean 'zero'"),
        ({"engine": "fast"}, "auto, hooks"),
        ({"controls": -1}, "whole number"),
        ({"seed": True}, "whole number"),
        ({"options": {"epochs": 3}}, "maps each metric"),
        ({"options": {"circuit_probe": {"epoch": 3}}}, "Did you mean 'epochs'"),
    ],
)
def test_a_bad_method_is_refused(settings, message):
    with pytest.raises(ClaimError, match=message):
        Method(**settings)


def test_sizes():
    assert [parse_size(text) for text in ("512MB", "1.5 GiB", "2g")] == [512e6, 1.5 * 2**30, 2e9]
    with pytest.raises(ClaimError, match="not an amount of memory"):
        parse_size("512")


def test_an_alias_is_kept_for_display_but_not_in_a_tests_id():
    assert str(q.faithfulness > 0.7) == str(as_threshold("faithfulness>.7")) == "faithfulness > 0.7"
    assert (q.faithfulness > 0.7) == (q.output_variants > 0.7)
    checks = plan([], [q.faithfulness > 0.7, q.faithfulness < 1.2])
    assert [check.name for check in checks] == ["output_variants>0.7", "output_variants<1.2"]


@pytest.mark.parametrize(
    "misuse",
    [lambda x: x > 0.7, lambda x: x <= 0.7, lambda x: x != 0, lambda x: 1 - x, float, abs, "{:.2f}".format],
)
def test_a_measured_quantity_is_not_a_number(misuse):
    with pytest.raises(ClaimError, match=r"add \.value") as caught:
        misuse(Quantity(0.9))
    assert isinstance(caught.value, TypeError)
    assert {Quantity(0.9), Quantity(0.9)} == {Quantity(0.9)}
