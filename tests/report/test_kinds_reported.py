"""Plots, the page and baselines for directions, neurons and features, from the results file alone."""

import pytest
from msgspec.structs import replace

from pytest_circuitlens import Dictionary, Direction
from pytest_circuitlens._claim.verdicts import ruling_of
from pytest_circuitlens._record.record import Record, make_record
from pytest_circuitlens._record.serialising import from_json, to_json
from pytest_circuitlens._report import plots
from pytest_circuitlens._report.baseline import Baseline
from pytest_circuitlens._report.page import render_page
from tests.metrics.planted_parts import NAME, NEURONS, PET_TASK, RANDOM, WHO, Signs, task, two_name_claim


def recorded(claim, *tests):
    entries = (
        replace(ruling_of(v).entry(), key=f"test.py::{v.quantity}::{v.metric}") for v in claim.judge(*tests)
    )
    return from_json(to_json(make_record(entries)), Record)


def test_a_mix_has_a_damage_plot_for_each_kind_whatever_its_names(tmp_path):
    odd, sae = (
        Direction(WHO, "resid3", "end", name="<b>@m1.2 $x$"),
        Dictionary(Signs(), "resid3", name="9.6->"),
    )
    record = recorded(
        two_name_claim(["0.1", *NEURONS, sae[24].at("end"), odd], amplified=True), "effect_size"
    )
    names = [path.stem.removeprefix("1-task-") for path in plots.save_plots(record, tmp_path)]
    assert names == ["damage", "neuron-damage", "feature-damage", "direction-damage"]
    axes = {axes.get_title("left"): axes for axes in plots.figure(record.results[0]).axes}
    damage = record.results[0].damage
    for kind, inside in (("neurons", set(NEURONS)), ("features", {"9.6->.24"})):
        drawn = axes[f"The {kind} with the most damage"]
        bars = dict(zip((label.get_text() for label in drawn.get_yticklabels()), drawn.patches, strict=True))
        assert {name for name, bar in bars.items() if bar.get_facecolor()[:3] != (1, 1, 1)} == inside
        widths = [bar.get_width() for bar in bars.values()]
        assert widths == [damage[name] for name in bars] == sorted(widths, key=abs, reverse=True)
        assert inside <= set(list(bars)[:2])  # the other name's feature matters as much as the circuit's
    page = render_page(record)
    assert "Cannot draw" not in page
    assert "<b>@" not in page
    assert odd.at(None).digest in page


def test_the_strength_plot_shades_the_window():
    measured = two_name_claim(WHO).measure("strength_response", off_target=[PET_TASK])
    (axes,) = measured.plot().axes
    on, off, controls, _ = axes.lines
    assert list(on.get_ydata()) == measured.details["effect"]
    assert list(off.get_ydata()) == measured.details["off_target_effect"]
    assert controls.get_label() == "random circuits (3)"
    assert len(axes.collections) == 2
    (window,) = axes.patches
    ends = [measured[name].value for name in ("onset", "off_target_onset")]
    assert list(window.get_path().get_extents(window.get_patch_transform()).intervalx) == pytest.approx(ends)


def test_the_page_has_the_new_plots():
    options = {"attention": {"key": "X"}, "strength_response": {"off_target": [PET_TASK]}}
    page = render_page(
        recorded(two_name_claim([WHO, "0.1"], options=options), "attention", "steering", "strength_response")
    )
    for text in ("attention from end to X", "score steered at strength 1", "off target (pets)"):
        assert text in page


def test_another_vector_under_the_same_name_is_another_circuit():
    baseline = Baseline(recorded(two_name_claim(WHO, allow=["readout"]), "output_variants"))

    def compared(vector):
        return baseline.compare(
            recorded(
                two_name_claim(Direction(vector, "resid3", "end", name="who"), allow=["readout"]),
                "output_variants",
            ).results[0]
        )

    assert not compared(WHO.vector).changed
    assert compared(2 * WHO.vector).verdict == "passed"
    assert "the direction who has other numbers" in compared(2 * WHO.vector).changed[0]
    assert compared(RANDOM.vector).verdict == "regressed"
    assert "names another circuit" in compared(RANDOM.vector).reason


def test_other_off_target_prompts_are_not_comparable():
    then, now = (
        recorded(
            two_name_claim(
                NAME, options={"strength_response": {"off_target": [other]}}, direction_controls="isotropic"
            ),
            "max_effect > 0.5",
        )
        for other in (PET_TASK, task(name="pets"))
    )
    assert Baseline(then).compare(then.results[0]).verdict == "passed"
    assert "other off-target prompts" in Baseline(then).compare(now.results[0]).reason


def test_a_baseline_from_before_the_option_by_is_comparable():
    record = recorded(two_name_claim(["0.1", "1.2", "2.0"]), "dose_response")
    old = replace(record, results=[replace(entry, options={}) for entry in record.results])
    assert [Baseline(old).compare(entry).verdict for entry in record.results] == ["passed", "passed"]
