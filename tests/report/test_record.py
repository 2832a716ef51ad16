import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_circuitlens import ClaimError
from pytest_circuitlens._record.merging import merge
from pytest_circuitlens._record.reading import read_record
from pytest_circuitlens._record.record import Overview, make_record
from pytest_circuitlens._record.serialising import json_safe, to_json
from pytest_circuitlens._report import terminal
from pytest_circuitlens._report.baseline import Baseline
from pytest_circuitlens._report.markdown import render_markdown
from pytest_circuitlens._report.plots import plots_of
from tests.report.made_up import changes, entry

SAMPLES = [Path(__file__).parents[1] / "samples" / f"results-format-{version}.json" for version in (1, 2, 3)]


def test_file_is_strict_json_whatever_the_metric_gave():
    details = {"a": np.float64("nan"), "b": np.array([1.0, np.inf]), "c": (np.int64(2), np.bool_(True))}
    text = to_json(make_record([entry(details=details)]))
    written = json.loads(text, parse_constant=pytest.fail)
    assert written["results"][0]["details"] == {"a": None, "b": [1.0, None], "c": [2, True]}


@pytest.mark.parametrize("sample", SAMPLES, ids=[1, 2, 3])
def test_each_format_is_read(sample):
    record = read_record(sample)
    assert record.succeeded
    assert "cohens_d" in terminal.summary(record)
    baseline = Baseline(record)
    assert all("verdict" not in changes(baseline, result) for result in record.results)


@pytest.mark.parametrize("sample", SAMPLES, ids=[1, 2, 3])
def test_the_upgrade_only_adds_to_a_file(sample):
    stored, written = json.loads(sample.read_text()), json.loads(to_json(read_record(sample)))
    assert written["format"] == 3
    assert cut_to(stored, written) == stored | {"format": 3}


def cut_to(stored, written):
    """`written` without the fields that `stored` lacks."""
    if isinstance(stored, dict):
        return {name: cut_to(value, written[name]) for name, value in stored.items()}
    if isinstance(stored, list):
        return [cut_to(*pair) for pair in zip(stored, written, strict=True)]
    return written


def test_the_formats_merge_and_lose_nothing(tmp_path):
    merged = merge([read_record(sample) for sample in SAMPLES])
    stored = [entry for sample in SAMPLES for entry in json.loads(sample.read_text())["results"]]
    assert cut_to(stored, json_safe(merged.results)) == stored
    (path := tmp_path / "merged.json").write_text(to_json(merged))
    assert read_record(path) == merged  # a second upgrade changes nothing


def test_the_newest_format_gains_only_the_kinds_of_part_and_defaults():
    written = json.loads(to_json(read_record(SAMPLES[-1])))
    for result in written["results"]:
        assert all(measured.pop("definition") == 1 for measured in result["quantities"].values())
        if claim := result["claim"]:
            assert (claim.pop("kinds"), claim["method"].pop("direction_controls")) == (["head"], "covariance")
    assert written == json.loads(SAMPLES[-1].read_text())


@pytest.mark.parametrize("sample", SAMPLES, ids=[1, 2, 3])
def test_each_format_still_has_its_plots(sample):
    drawn = {plot.name for entry in read_record(sample).results for plot in plots_of(entry)}
    assert (
        drawn
        == [{"damage", "dose-response", "prompts"}, {"damage", "prompts"}, {"damage"}][SAMPLES.index(sample)]
    )


def test_details_of_the_wrong_type_count_as_absent():
    assert entry(details={"prompts_used": 16}).typed_details.prompts_used == 16
    assert entry(details={"prompts_used": "few"}).typed_details.prompts_used is None


def test_a_flagged_pass_of_an_older_format_stays_a_pass_and_gets_its_reason(tmp_path):
    old = json.loads(SAMPLES[1].read_text())
    first = old["results"][0]
    first["flags"] = first["thresholds"][0]["flags"] = ["padded"]
    first["quantities"]["superiority"]["value"] = 0.6
    (path := tmp_path / "old.json").write_text(json.dumps(old))
    assert read_record(path).succeeded
    assert "padded: on cohens_d, superiority is 0.600" in terminal.summary(read_record(path))


def _with(**fields):
    return json.dumps({"format": 1, "results": [json_safe(entry()) | fields]})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is not JSON"),
        ("[" * 100_000, "is not JSON"),
        ("[]", "Expected `object`, got `array`"),
        ('{"format": 4}', "Upgrade pytest-circuitlens"),
        ('{"format": 1}', "missing required field `results`"),
        (_with(verdict="fine"), r"'fine' - at `\$.results\[0\].verdict`. Give a file that"),
        (_with(quantities={"d": {"value": "1"}}), r"got `str` - at `\$.results\[0\].quantities.*value`"),
        (_with(verdict="\ud800"), "is not a results file"),
    ],
    ids=range(8),
)
def test_refusal_names_the_file_and_the_fault(tmp_path, content, message):
    (path := tmp_path / "bad.json").write_text(content)
    with pytest.raises(ClaimError, match=rf"bad\.json.*{message}"):
        read_record(path)


def _places(data):
    for name in list(data) if isinstance(data, dict) else range(len(data)):
        yield data, name
        if isinstance(data[name], dict | list):
            yield from _places(data[name])


@settings(derandomize=True, database=None, deadline=None, max_examples=250)
@given(data=st.data(), junk=st.sampled_from([..., None, "x", 1, 1.5, True, [], [1], {}, {"x": 1}]))
def test_damaged_file_is_refused_or_can_be_reported(tmp_path_factory, data, junk):
    record = json_safe(make_record([entry()], versions={}))
    places = list(_places(record))
    holder, name = places[data.draw(st.integers(0, len(places) - 1))]
    if junk is ...:
        del holder[name]
    else:
        holder[name] = junk
    (path := tmp_path_factory.getbasetemp() / "damaged.json").write_text(json.dumps(record))
    try:
        read = read_record(path)
    except ClaimError as error:
        refusal = str(error)
    else:
        assert render_markdown(merge([read])).startswith("## Circuit claims")
        assert Baseline(read).compare(entry(0.6)).key == entry().key
        return
    assert "damaged.json" in refusal


@pytest.mark.parametrize(
    "bad",
    [
        make_record([entry(verdict="regressed")]),
        make_record([entry(verdict="inconclusive")]),
        make_record([], exit_status=5),
        make_record([entry()], finished=False),
    ],
)
def test_merged_record_fails_if_any_shard_did(bad):
    good = make_record(
        [entry(), entry(verdict="known_failure"), entry(verdict="inconclusive", expected=True)]
    )
    assert merge([good, good]).succeeded
    assert not merge([good, bad]).succeeded


def test_a_test_has_vanished_only_if_no_shard_ran_it():
    ran = [entry(compared_with="a"), entry(key="b", verdict="skipped")]
    shards = [
        make_record([], baseline=Overview([], ["a", "b::m", "c"])),
        make_record(ran, baseline=Overview([], ["d"])),
    ]
    assert merge(shards).baseline.vanished == ["c", "d"]


def test_a_huge_list_of_numbers_is_refused_before_it_is_parsed(tmp_path, monkeypatch):
    (path := tmp_path / "numbers.json").write_text(f"[{'1,' * 21_000_000}1]")
    monkeypatch.setattr(json, "loads", lambda *_, **__: pytest.fail("it was parsed"))
    with pytest.raises(ClaimError, match="over 20,000,000 values"):
        read_record(path)
