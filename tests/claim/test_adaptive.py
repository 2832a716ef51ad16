"""Stopping early."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from pytest_circuitlens import q
from pytest_circuitlens._claim.claim import binding_of
from pytest_circuitlens._runs.runner import Runner
from pytest_circuitlens._spec.circuit import part_set
from pytest_circuitlens._study.bootstrap import Bootstrap, quantity, ratio
from pytest_circuitlens._study.looks import is_clear, looks_of
from tests.claims import claim_on
from tests.models import IDLE, PLANTED, planted_task


@pytest.fixture
def long_claim(planted_folder):
    def build(circuit=PLANTED, **method):
        return claim_on(planted_folder, circuit, planted_task(n=96), controls=2, **method)

    return build


@pytest.fixture
def work(monkeypatch):
    """How many prompts each run was computed on."""
    counts, compute = Counter(), Runner._compute

    def counting(self, prompts, runs, *rest):
        counts.update({(run, rest[0]): len(prompts.prompts) for run in runs})
        return compute(self, prompts, runs, *rest)

    monkeypatch.setattr(Runner, "_compute", counting)
    return counts


@pytest.mark.parametrize(("circuit", "outcome"), [(PLANTED, "passed"), (["0.1", "0.3"], "failed")])
def test_a_clear_verdict_takes_sixteen_units_and_says_so(long_claim, work, circuit, outcome):
    (verdict,) = long_claim(circuit, adaptive=True).judge(q.recovery < 0.3)
    assert verdict.outcome == outcome
    assert (
        set(work.values()) == {verdict.measurement.details["prompts_used"]} == {18}
    )  # two have a mirror image
    assert "after 18 of the 96 prompts" in repr(verdict)


def test_a_close_verdict_is_the_full_one_and_no_run_is_repeated(long_claim, work):
    expected = long_claim(["0.1"]).measure("knockout")["recovery"]
    work.clear()
    (verdict,) = long_claim(["0.1"], adaptive=True).judge(q.recovery < expected.value + 1e-5)
    found = verdict.measurement["recovery"]
    assert (found.value, found.low, found.high) == pytest.approx(
        (expected.value, expected.low, expected.high), abs=1e-6
    )
    assert set(work.values()) == {96}


def test_an_early_look_ablates_with_the_means_of_all_prompts(long_claim):
    whole = long_claim().scores(without=PLANTED)
    with binding_of(long_claim(adaptive=True)).opened() as study:
        rows = study.sample.stages[0]
        with study.on_first_stages(1):
            np.testing.assert_allclose(
                study.sample.scores([study.without(part_set(PLANTED))])[0], whole[rows], atol=1e-5
            )


@pytest.mark.parametrize(
    ("circuit", "threshold"), [(PLANTED, q.monotonicity >= 0.8), (IDLE, q.recovery < 0.3)]
)
def test_no_interval_or_no_spread_never_stops(long_claim, circuit, threshold):
    (verdict,) = long_claim(circuit, adaptive=True).judge(threshold)
    assert "prompts_used" not in verdict.measurement.details


def test_looks_double_and_are_balanced_over_groups(long_claim):
    prompts = long_claim().prompts
    looks = looks_of(prompts, np.random.default_rng(0))
    units = [
        {frozenset([prompts[row].clean_ids, prompts[row].corrupt_ids]): prompts[row].group for row in look}
        for look in looks
    ]
    assert list(map(len, units))[:3] == [16, 16, 32]
    assert sum(map(len, looks)) == 96
    assert set(Counter(units[0].values()).values()) == {8}


def test_a_share_stops_by_the_exact_binomial_interval():
    share = Bootstrap(range(16), [0]).share(np.ones(16))
    lowest = stats.beta.ppf(0.05 / 3 / 2, 16, 1)
    assert (is_clear(share, lowest - 0.01, 3), is_clear(share, lowest + 0.01, 3)) == (True, False)


def test_at_most_one_early_verdict_in_a_hundred_differs_from_the_full_one():
    rng, early, wrong = np.random.default_rng(0), 0, 0
    samples = {size: Bootstrap(range(size), [0]) for size in (16, 32)}
    for _ in range(600):
        full = rng.gamma(4, 0.75, 64)
        kept = 0.9 * full + rng.normal(0, 1, 64)
        bound = rng.uniform(0.3, 1.5)
        for size, sample in samples.items():
            measured = sample.finished(quantity(ratio(sample.mean(kept[:size]), sample.mean(full[:size]))))
            if is_clear(measured, bound, 3):
                early += 1
                wrong += (measured.value > bound) != (kept.mean() / full.mean() > bound)
                break
    assert early > 300
    assert wrong <= early / 100


def test_a_look_gives_each_group_its_share():
    sizes = {"large": 192, **dict.fromkeys("abcdefgh", 3)}
    groups = [group for group, size in sizes.items() for _ in range(size)]
    prompts = [
        SimpleNamespace(clean_ids=(row,), corrupt_ids=None, group=group) for row, group in enumerate(groups)
    ]
    firsts = [looks_of(prompts, np.random.default_rng(seed))[0] for seed in range(200)]
    assert np.mean(np.array(firsts) < 192) == pytest.approx(192 / 216, abs=0.02)


@pytest.mark.parametrize("noisy", ["outside", "inside"])
def test_noise_in_the_damage_does_not_settle_cohens_d(noisy):
    """On 16 prompts the noisy heads' damage looks large, and on all 400 it is the smaller."""
    rng, sample, wrong = np.random.default_rng(0), Bootstrap(range(16), [0]), Counter()
    inside = np.arange(400) < 100

    def cohens_d(means):
        own, others = np.abs(means[inside]), np.abs(means[~inside])
        return (own.mean(0) - others.mean(0)) / np.sqrt((100 * own.var(0) + 300 * others.var(0)) / 398)

    for _ in range(100):
        changes = np.where(inside[:, None] == (noisy == "inside"), rng.normal(0, 1, (400, 400)), 0.1)
        early = sample.finished(quantity(cohens_d(sample.mean(changes[:, :16]))))
        differs = (early.value > 0.8) != (cohens_d(changes.mean(1)) > 0.8)
        wrong.update(rising for rising in (False, True) if differs and is_clear(early, 0.8, 6, rising=rising))
    assert wrong[True] <= 1 < wrong[False], wrong


def test_cohens_d_stops_only_above_its_bound(long_claim):
    low, high = long_claim(adaptive=True).judge(q.cohens_d > 0.8, q.cohens_d > 1e4)
    assert "likely to be higher" in repr(low)
    assert (high.outcome, high.measurement.details.get("prompts_used")) == ("failed", None)


def test_the_report_gives_each_figure_once(long_claim):
    text = repr(long_claim(adaptive=True).judge("D01"))
    assert "selectivity was judged after 18 of the 96 prompts" in text
    assert "monotonicity was judged after" not in text
    assert text.count("  full_score ") == 1
    assert "; monotonicity" not in text
    assert "; selectivity" not in text
