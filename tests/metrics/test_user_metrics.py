"""A user's own metric, against values worked out from `claim.scores` and SciPy's bootstrap."""

import numpy as np
import pytest
import torch
from scipy import stats

from pytest_circuitlens import (
    Circuit,
    ClaimError,
    ClaimFailed,
    Direction,
    Inconclusive,
    Task,
    assert_holds,
    metrics,
    q,
)
from pytest_circuitlens._claim.measurement import measured_of
from pytest_circuitlens._report.terminal import text_rows
from pytest_circuitlens._spec.catalogue import METRICS
from pytest_circuitlens._spec.results import Quantity
from tests.models import IDLE

pytestmark = pytest.mark.usefixtures("own_metrics")


def test_values_for_each_prompt_get_an_interval_and_a_control(planted_claim):
    seen = []

    @metrics.metric(default="> 0.5")
    def kept(claim):
        seen.append(claim.circuit)
        return claim.scores(only=claim.circuit) + np.arange(len(claim.prompts))

    claim = planted_claim.replace(controls=3)
    found = claim.measure("kept")["kept"]
    own, *controls = seen
    assert own == claim.circuit
    assert [len(set(control) - set(own)) for control in controls] == [3, 3, 3]
    values = kept(claim)
    low, high = stats.bootstrap([values], np.mean, method="percentile", rng=0).confidence_interval
    assert found.value == values.mean()
    assert (found.low, found.high) == pytest.approx((low, high), abs=(high - low) / 5)
    assert found.control == pytest.approx(
        np.median([kept(claim.replace(circuit=c)).mean() for c in controls])
    )


def test_a_mapping_may_hold_numbers_and_tensors(planted_claim):
    @metrics.metric(quantities={"size": "low", "right": "high"}, default=["size < 4", "right >= 1"])
    def both(claim):
        return {"size": len(claim.circuit), "right": torch.tensor(claim.scores(only=claim.circuit)) > 1}

    size, right = planted_claim.judge("both")
    assert (size.outcome, size.flags, right.outcome) == ("passed", ("uninformative",), "passed")
    assert size.measurement["size"] == Quantity(3, control=3)
    assert not planted_claim.replace(circuit=IDLE).judge(q.right > 0.9)


def test_a_control_runs_in_the_scope_of_the_claim(planted_claim):
    empty = []

    @metrics.metric
    def floor(claim):
        empty.append(claim.scores(only=[]))
        return 0

    # No MLP is left for a control, whose names alone would put only heads in scope.
    planted_claim.replace(circuit=["0.1", "m0", "m1", "m2"], ablation="zero", controls=1).measure("floor")
    np.testing.assert_array_equal(*empty)


def test_it_may_measure_another_metric(planted_claim):
    @metrics.metric
    def lost(claim):
        return 1 - claim.measure("knockout")["recovery"].value

    recovery, found = planted_claim.measure("knockout")["recovery"], planted_claim.measure("lost")["lost"]
    assert (found.value, found.control) == pytest.approx((1 - recovery.value, 1 - recovery.control))


def test_keyword_arguments_are_options(planted_claim):
    @metrics.metric
    def size(claim, k=1, *, offset=0):
        return k * len(claim.circuit) + offset

    claim = planted_claim.replace(controls=1, options={"size": {"k": 2}})
    assert planted_claim.measure("size")["size"].value == 3
    assert claim.measure("size")["size"] == Quantity(6, control=6)
    assert claim.measure("size", offset=np.int64(1))["size"].value == 7
    assert measured_of(claim.measure("size", k=3)).entry().options == {"k": 3, "offset": 0}
    assert_holds(q.size > 29, q.recovery < 0.5, claim=claim, k=10)
    with pytest.raises(ClaimFailed, match="size = 6"):
        assert_holds(q.size > 29, claim=claim)
    for misspelt in (
        lambda: claim.measure("size", ofset=1),
        lambda: claim.replace(options={"size": {"ofset": 1}}),
        lambda: assert_holds(q.recovery < 0.5, q.size > 1, claim=claim, ofset=1),
    ):
        with pytest.raises(ClaimError, match=r"metric size has no option 'ofset'\. Did you mean 'offset'"):
            misspelt()


def test_the_function_in_place_of_its_name_is_explained(planted_claim):
    @metrics.metric
    def constant(claim):
        return 1

    with pytest.raises(ClaimError, match="in quotes, as 'constant'"):
        planted_claim.measure(constant)


def test_an_option_needs_a_default():
    def needy(claim, k): ...

    with pytest.raises(ClaimError, match="option k of the metric needy has no default"):
        metrics.metric(needy)


def test_an_option_that_is_no_plain_data_is_recorded_alike_in_every_run(planted_claim):
    @metrics.metric
    def reduced(claim, by=lambda scores: scores.max(), among=frozenset("ba")):
        return by(claim.scores())

    options = measured_of(planted_claim.replace(controls=0).measure("reduced")).entry().options
    assert options["among"] == ["a", "b"]
    assert options["by"].endswith(".<lambda>>")


def test_a_direction_circuit_or_task_is_recorded_with_its_content(planted_claim):
    @metrics.metric
    def ignoring(claim, given=None):
        return 1

    def recorded(given):
        return measured_of(planted_claim.replace(controls=0).measure("ignoring", given=given)).entry().options

    def direction(axis):
        return Direction(np.eye(64)[axis], "resid3")

    def table(axis):
        return Task([{"clean": [1, axis], "answer": 2}])

    def templates(seed):
        return Task.from_templates(
            [{"clean": "ask {X}", "answer": " {X}"}], {"X": ["Ann", "Bob"]}, n=1, seed=seed
        )

    for make in (direction, table, templates, lambda axis: {"a": [Circuit([direction(axis)])]}):
        assert recorded(make(3)) == recorded(make(3)) != recorded(make(4))


def test_rows_that_differ_only_in_their_options_name_them(planted_claim):
    @metrics.metric
    def halved(claim, times=0):
        return 0.5**times, metrics.Curve(range(2), {"share": [1, 0.5]})

    claim = planted_claim.replace(controls=0)
    entries = [measured_of(claim.measure("halved", times=times)).entry() for times in (1, 2)]
    assert [row[:2] for row in text_rows(entries)][:2] == [
        ("halved (times=1)", "0.500"),
        ("halved (times=2)", "0.250"),
    ]
    assert next(iter(text_rows(entries[:1])))[0] == "halved"


def test_it_may_return_plots_of_arrays_and_tensors(planted_claim):
    @metrics.metric
    def alone(claim):
        scores = claim.scores(only=claim.circuit)
        grid = torch.tensor([[1.0, torch.nan]])
        return scores, metrics.Scatter(claim.scores(), scores), metrics.Heatmap(grid, title="Grid")

    measured = planted_claim.replace(controls=1).measure("alone")
    scatter, heatmap = measured_of(measured).entry().plots
    assert scatter.y == planted_claim.scores(only=planted_claim.circuit).tolist()  # and not a control's
    assert heatmap.values == [[1, None]]
    assert [axes.get_title("left") for axes in measured.plot().axes[:2]] == ["alone", "Grid"]


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (lambda: metrics.Bars({"a": 1}), "returned only a plot"),
        (lambda: (1, metrics.Bars({"a": "much"})), "Bars that cannot be stored"),
        (lambda: (1, metrics.Bars([2, 3])), "mapping from each bar's label"),
        (lambda: (1, [metrics.Bars({"a": 1})]), "returned a list of plots"),
        (lambda: (1, metrics.Curve([0, 1], [2, 3])), "maps each line's label"),
        (lambda: (1, metrics.Curve([0, 1], {"a": [2]})), "'a' has 1 values, and x has 2"),
        (lambda: (1, metrics.Heatmap([1, 2])), "not single numbers"),
        (lambda: (1, metrics.Heatmap([[1, 2]], columns=["a"])), "column labels has 1 values"),
    ],
)
def test_a_bad_plot_is_refused(planted_claim, returned, message):
    @metrics.metric
    def odd(claim):
        return returned()

    with pytest.raises(ClaimError, match=message):
        planted_claim.measure("odd")


@pytest.mark.parametrize("name", [name for name, metric in METRICS.items() if metric.built_in])
def test_a_built_in_metric_says_what_it_is_for_and_documents_its_options(name):
    metric = METRICS[name]
    assert all([metric.shows, metric.purpose, metric.does_not_show])
    assert list(metric.option_help) == list(metric.options)


def test_no_measurement_is_stale(planted_claim):
    state = {"offset": 0}
    for base in (1, 2):

        @metrics.metric
        def level(claim, base=base):
            return base + state["offset"]

        for state["offset"] in (0, 10):
            assert planted_claim.measure("level")["level"].value == base + state["offset"]


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (None, "returned None for odd"),
        ("0.5", "returned '0.5' for odd"),
        ([1.0, 2.0], r"shape \(2,\)"),
        (np.ones((2, 2)), r"shape \(2, 2\)"),
        (1j, "Return one number"),
        ({"other": 1}, "its quantities are odd"),
    ],
)
def test_a_bad_return_is_refused(planted_claim, returned, message):
    @metrics.metric
    def odd(claim):
        return returned

    with pytest.raises(ClaimError, match=message):
        planted_claim.measure("odd")


def test_what_cannot_be_computed_never_passes(planted_claim):
    @metrics.metric(quantities=["endless", "fine"], default=["endless > 0", "fine > 0"])
    def partly(claim):
        if claim.circuit != planted_claim.circuit:
            raise Inconclusive("Not on this one.")
        return {"endless": np.inf, "fine": 1}

    endless, fine = planted_claim.judge("partly")
    assert (endless.outcome, fine.outcome) == ("inconclusive", "passed")
    assert fine.measurement["fine"].control is None


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        *((name, {}, "built-in name") for name in ("knockout", "cohens_d", "faithfulness", "D01")),
        ("mine", {"quantities": ["recovery"]}, "built-in name"),
        ("mine", {"quantities": ["taken"]}, "which the metric taken"),
        ("mine", {"quantities": "one"}, "a list of names"),
        ("<lambda>", {}, "Give the function a name"),
        ("mine", {"good": "up"}, "no value for good 'up'"),
        ("mine", {"default": 0.9}, "not a threshold"),
        ("mine", {"default": "cohens_d > 1"}, "not a threshold"),
    ],
)
def test_a_bad_declaration_is_refused(name, arguments, message):
    @metrics.metric
    def taken(claim): ...

    def function(claim): ...

    function.__name__ = name
    with pytest.raises(ClaimError, match=message):
        metrics.metric(**arguments)(function)
    assert not hasattr(q, "mine")
