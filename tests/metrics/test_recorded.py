"""What the record says of a measurement is what ran."""

import pytest
from msgspec import UNSET
from msgspec.structs import replace

from pytest_circuitlens._claim.verdicts import ruling_of
from pytest_circuitlens._record.record import by_claim, make_record
from pytest_circuitlens._record.upgrading import upgraded
from pytest_circuitlens._report.baseline import Baseline
from pytest_circuitlens._report.page import _method
from tests.report.made_up import changes


def entry_of(claim, metric):
    return replace(ruling_of(claim.judge(metric)[0]).entry(), key=f"test_it.py::test_it::{metric}")


def as_first_released(entry):
    """With the claim's setting, or else 10, for the number of controls."""
    stated = entry.claim.stated_controls
    claim = entry.claim.with_controls(10 if stated is None else stated)
    stored = replace(entry, claim=replace(claim, stated_controls=UNSET))
    return upgraded(make_record([stored])).results[0]


@pytest.mark.parametrize(
    ("metric", "stated", "ran"),
    [
        ("knockout", None, 10),
        ("knockout", 0, 0),
        ("sufficiency", None, 100),
        ("minimality", None, 100),
        ("partial_necessity", 30, 30),
        ("equivalence", 30, 10),
        ("completeness", None, 0),
    ],
)
def test_the_record_has_the_number_of_controls_that_ran(planted_claim, metric, stated, ran):
    entry = entry_of(planted_claim.replace(controls=stated), metric)
    assert (entry.claim.method.controls, entry.claim.stated_controls) == (ran, stated)
    for old in (entry, as_first_released(entry)):
        assert changes(Baseline(make_record([old])), entry) == {"compared_with": entry.key, "changed": []}


def test_a_circuit_probe_records_its_own_controls(planted_claim):
    claim = planted_claim.replace(
        circuit="m1", options={"circuit_probe": {"variable": "answer", "epochs": 1}}
    )
    entry = entry_of(claim, "circuit_probe")
    assert entry.claim.method.controls == len(entry.details["control_drops"]) == 5
    assert "verdict" not in changes(Baseline(make_record([as_first_released(entry)])), entry)


def test_another_number_of_controls_is_not_comparable(planted_claim):
    before, now = (entry_of(planted_claim.replace(controls=count), "minimality") for count in (None, 30))
    for old in (before, as_first_released(before)):
        reason = Baseline(make_record([old])).compare(now).reason
        assert "its controls was 100, and this run's is 30" in reason


def test_one_claims_entries_share_a_table_whatever_their_controls(planted_claim):
    entries = [entry_of(planted_claim, metric) for metric in ("knockout", "minimality", "full_score")]
    other = entry_of(planted_claim.replace(controls=2), "knockout")
    assert [own for _, own in by_claim([*entries, other])] == [entries, [other]]
    assert _method(entries[0].claim, entries)["controls"] == "10 for knockout\n100 for minimality"


@pytest.mark.parametrize(
    ("groups", "names"), [((0, 1), {"0", "1"}), ((0, 0), {"0"}), ((False, True), {"False", "True"})]
)
def test_a_group_that_is_zero_keeps_its_name(with_rows, groups, names):
    claim = with_rows(lambda row: row | {"group": groups[row["clean"].startswith("ask")]})
    assert set(claim.measure("error_boundary").details["faithfulness_by_group"]) == names


def test_a_label_that_is_zero_is_a_label(with_rows):
    claim = with_rows(lambda row: row | {"label": int(row["answer"] < " E")}).replace(controls=0)
    assert claim.measure("subnetwork_probe").details["chance"] == 0.5
