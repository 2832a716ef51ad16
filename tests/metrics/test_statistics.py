"""Intervals, controls and tests against theory, SciPy and simulation."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from pytest_circuitlens import Circuit, Claim, load_model
from pytest_circuitlens._claim.claim import binding_of
from pytest_circuitlens._metrics import effect, faithfulness, generalization, hypotheses
from pytest_circuitlens._parts.node import LOGITS
from pytest_circuitlens._parts.shape import Shape
from pytest_circuitlens._spec.circuit import part_set
from pytest_circuitlens._spec.run import Run
from pytest_circuitlens._spec.scope import Scope
from pytest_circuitlens._study.bootstrap import Bootstrap, quantity, ratio
from pytest_circuitlens._study.fitting import fitted_to_shape
from pytest_circuitlens._study.sample import Sample
from pytest_circuitlens._study.sizes import Side, sizes
from tests.controls import random_circuit
from tests.models import planted_model, planted_task, planted_tokenizer

SHAPE = Shape(4, 4)
NODES = [str(node) for node in SHAPE.nodes("head") + SHAPE.nodes("mlp")]


class SimulatedSample(Sample):
    """64 prompts whose figures are drawn, skewed and correlated as real ones are, in place of a model's."""

    origin, _score, has_answers = 0, "logit_diff", True
    _score_only = _summary = None

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        difficulty = rng.gamma(4, 0.75, 64)  # mean 3
        self.drawn = {
            Run(): difficulty,
            "only": 0.8 * difficulty + rng.normal(0, 1, 64),
            "empty": rng.normal(0.2, 1, 64),
            "without": 0.3 * difficulty + rng.normal(0, 1, 64),
        }
        self.bootstrap, self.name = Bootstrap(range(64), [seed]), "simulated prompts"
        self.mean = self.bootstrap.mean

    def _measure(self, runs, readout, label):
        values = np.array([self.drawn[run] for run in runs])
        return {"score": values, "log_answer": values}

    def scores(self, runs, label=""):
        return self._measure(runs, "", "")["score"]

    def worst(self, values, count=0):
        return ""


def test_intervals_cover_the_true_value():
    truth = {"faithfulness": (2.4 - 0.2) / (3 - 0.2), "recovery": 0.3, "ce_delta": 3 - 0.9}
    covered = Counter()
    for seed in range(500):
        sample, circuit = SimulatedSample(seed), Circuit("0.0")
        study = SimpleNamespace(
            sample=sample, circuits=[circuit], scope=SimpleNamespace(unit="head"), without=lambda _: "without"
        )
        study.only = lambda chosen, _: "only" if len(chosen) else "empty"
        found = {
            "faithfulness": quantity(faithfulness.faithfulness_draws(study, sample, [circuit])),
            "recovery": effect.knockout(study).quantities["recovery"],
            "ce_delta": generalization.ce_delta(study).quantities["ce_delta"],
        }
        covered.update(name for name in truth if found[name].low <= truth[name] <= found[name].high)
    print(covered)
    assert all(0.90 <= covered[name] / 500 <= 0.99 for name in truth), covered


def test_the_interval_of_a_ratio_of_means_matches_scipy():
    top, bottom = np.random.default_rng(0).normal([[2], [3]], 1, (2, 64))
    bootstrap = Bootstrap(range(64), [0])
    ours = quantity(ratio(bootstrap.mean(top), bootstrap.mean(bottom)))
    theirs = stats.bootstrap(
        (top, bottom), lambda a, b, axis: a.mean(axis) / b.mean(axis), paired=True, method="percentile", rng=0
    )
    assert (ours.low, ours.high) == pytest.approx(theirs.confidence_interval, abs=0.01)
    assert bootstrap.apply(np.mean, top) == pytest.approx(bootstrap.mean(top))


def test_an_interval_holds_its_estimate():
    gap = quantity(np.abs(Bootstrap(range(64), [0]).mean(np.linspace(-1, 1, 64))))
    assert gap.low == gap.value < gap.high


def test_repeating_prompts_does_not_narrow_the_interval():
    values = np.random.default_rng(0).normal(size=10)
    once = Bootstrap(range(10), [0]).mean(values)
    assert Bootstrap(list(range(10)) * 50, [0]).mean(np.tile(values, 50)) == pytest.approx(once)


@pytest.mark.parametrize("hits", [0, 1, 40, 64])
def test_wilsons_interval_matches_scipy(hits):
    ours = Bootstrap(range(64), [0]).share(np.arange(64) < hits)
    assert (ours.low, ours.high) == pytest.approx(stats.binomtest(hits, 64).proportion_ci(method="wilson"))


def test_effect_sizes_and_their_p_value_match_scipy():
    inside, outside = np.array([3.0, 1.5, 2.5, 0.7]), np.abs(np.random.default_rng(0).normal(1, 1, 12))
    d, delta, _, superiority = sizes(
        *(Side.of(side[:, None], len(side), None) for side in (inside, outside))
    )[:, 0]
    assert superiority == pytest.approx(stats.mannwhitneyu(inside, outside).statistic / (4 * 12))
    assert d == pytest.approx(stats.ttest_ind(inside, outside).statistic * np.sqrt(1 / 4 + 1 / 12))
    assert delta == pytest.approx((inside.mean() - outside.mean()) / outside.std(ddof=1))
    exact = stats.permutation_test(
        (inside, outside), lambda a, b, axis: a.mean(axis) - b.mean(axis), alternative="greater"
    )
    assert effect._permutation_p(inside, outside, np.random.default_rng(0)) == pytest.approx(
        exact.pvalue, abs=0.01
    )


def test_the_independence_test_keeps_its_error_rate_and_sees_a_curve():
    rng = np.random.default_rng(0)
    rejected = [hypotheses._hsic_p(*rng.normal(size=(2, 20)), 1e-9, rng) <= 0.05 for _ in range(100)]
    assert sum(rejected) <= 10
    x = rng.normal(size=64)
    assert hypotheses._hsic_p(x, x**2, 1e-9, rng) == 1 / 1001
    assert hypotheses._hsic_p(x, 0 * x, 1e-9, rng) == 1


@pytest.mark.parametrize("draws", [250, pytest.param(1000, marks=pytest.mark.slow)])
def test_at_most_8_percent_of_random_circuits_pass_sufficiency(draws):
    model = load_model(planted_model(noise=0.1), tokenizer=planted_tokenizer())
    claim, rng, passes = Claim(model, planted_task(n=16), ["0.0", "0.1"]), np.random.default_rng(0), 0
    with binding_of(claim).opened() as study:
        for seed in range(draws):
            study.circuit = part_set(random_circuit(claim.circuit, study.scope, rng, overlap=True))
            study.seeds = study.seeds._replace(seed=seed)
            passes += hypotheses.sufficiency(study).quantities["sufficiency_p"].value < 0.05
    assert 0 < passes <= 0.08 * draws


def profile(circuit, *fields):
    return Counter(
        (str(position), *(getattr(node, field) for field in fields))
        for node, position in part_set(circuit).members
    )


@given(st.sets(st.sampled_from(NODES), max_size=20), st.sampled_from(["", "@end"]), st.integers(0, 99))
def test_a_control_is_like_the_circuit_and_outside_it(names, position, seed):
    circuit = Circuit([name + position for name in names])
    control = random_circuit(circuit, Scope.of(part_set(circuit).parts, SHAPE), np.random.default_rng(seed))
    assert not set(part_set(control).parts) & set(part_set(circuit).parts)
    for (place, kind), count in profile(circuit, "kind").items():
        assert profile(control, "kind")[place, kind] == min(count, {"head": 16, "mlp": 4}[kind] - count)
    for (place, kind, layer), count in profile(circuit, "kind", "layer").items():
        assert profile(control, "kind", "layer")[place, kind, layer] >= min(
            count, {"head": 4, "mlp": 1}[kind] - count
        )
    assert control == random_circuit(
        Circuit(list(circuit)[::-1]), Scope.of(part_set(circuit).parts, SHAPE), np.random.default_rng(seed)
    )


def test_a_full_layer_borrows_from_the_nearest():
    control = random_circuit(Circuit(["0.0", "0.1", "0.2"]), Scope.of([], SHAPE), np.random.default_rng(0))
    assert sorted(node.layer for node in part_set(control).parts) == [0, 1, 1]


@given(st.integers(0, 99), st.integers(1, 40), st.booleans())
def test_an_edge_control_is_connected_to_the_logits(seed, size, parallel):
    shape, rng = Shape(4, 4, parallel=parallel), np.random.default_rng(seed)
    circuit = Circuit([f"{sender}->{receiver}" for sender in ("embed", "m0") for receiver in NODES[4:16]])
    circuit = Circuit(list(circuit)[:size])
    control = fitted_to_shape(
        part_set(random_circuit(circuit, Scope.of(part_set(circuit).parts, shape), rng)), shape, "the model"
    )
    assert len(control) == size
    assert not set(control.names) & set(circuit)
    assert {edge.receiver for edge in part_set(control).edges} <= {
        edge.sender for edge in part_set(control).edges
    } | {LOGITS}
