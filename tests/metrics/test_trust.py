"""What says how far a pass can be trusted: sampled effect sizes, padding, and the interval over templates."""

import numpy as np
import pytest
from scipy import stats

from pytest_circuitlens import Circuit, Claim, Task, d, load_model, metrics, q
from pytest_circuitlens._metrics import effect
from pytest_circuitlens._study.bootstrap import Bootstrap, distance, quantity
from pytest_circuitlens._study.sizes import Side, sizes
from tests.metrics import planted_parts
from tests.models import PLANTED, planted_model, planted_task, planted_tokenizer, save_planted

IDLE_HEADS = [f"{layer}.{head}" for layer in range(3) for head in (3, 4, 6, 7)]


def cohens_d(inside, outside):
    return stats.ttest_ind(inside, outside).statistic * np.sqrt(1 / len(inside) + 1 / len(outside))


def by_groups(statistic, groups):
    """The leave-one-group-out jackknife interval of a function of the rows that are kept."""
    names = sorted(set(groups))
    left_out = np.array([statistic(np.array(groups) != name) for name in names])
    error = np.sqrt((len(names) - 1) / len(names) * ((left_out - left_out.mean()) ** 2).sum())
    return stats.t.interval(0.95, len(names) - 1, statistic(np.ones(len(groups), bool)), error)


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    return Claim(
        save_planted(tmp_path_factory.mktemp("models") / "noisy", noise=0.05), planted_task(), PLANTED
    )


def regrouped(claim, group_of):
    return claim.replace(
        task=Task([dict(p.fields) | {"group": group_of(n, p)} for n, p in enumerate(claim.prompts)])
    )


class TestEffectSize:
    def test_superiority_is_mann_whitneys_share_and_flags_padding(self, noisy):
        alone = noisy.measure("effect_size").details["damage"]
        by_damage = sorted(alone, key=lambda head: abs(alone[head]))
        padded = noisy.replace(circuit=[*PLANTED, *by_damage[2:18:4]])
        (verdict,) = padded.judge(d > 0.8)
        damage = {head: abs(value) for head, value in verdict.measurement.details["damage"].items()}
        inside = [damage.pop(head) for head in padded.circuit]
        outside = list(damage.values())
        share = stats.mannwhitneyu(inside, outside).statistic / (len(inside) * len(outside))
        assert verdict.measurement["superiority"].value == pytest.approx(share)
        weak = {
            head for head, value in zip(padded.circuit, inside, strict=True) if value < np.median(outside)
        }
        assert weak
        assert set(verdict.measurement.details["below_median"]) == weak
        assert (verdict.outcome, "padded" in verdict.flags) == ("failed", True)
        assert "may be backups" in " ".join(repr(verdict).split())

    def test_a_true_circuit_and_a_negative_claim_are_not_padded(self, noisy):
        assert noisy.judge(d > 0.8)[0].flags == ()
        assert noisy.replace(circuit=IDLE_HEADS).judge(d < 0.8)[0].flags == ()

    def test_a_direction_has_the_share_of_its_controls_that_it_beats(self):
        found = Claim(planted_parts.model(), planted_parts.task(), planted_parts.RANDOM).measure(
            "effect_size"
        )
        beaten = np.abs(found.details["direction_controls"]) < abs(found.details["direction_damage"])
        assert found["superiority"].value == pytest.approx(beaten.mean())

    def test_a_sample_on_each_side_stands_for_the_whole(self):
        rng = np.random.default_rng(0)
        inside, outside = rng.normal(5, 2, 300), rng.normal(1, 0.2, 30_000)
        sample = Side.of(inside[:256, None], 300, rng), Side.of(outside[:256, None], 30_000, rng)
        assert sizes(*sample)[0, 0] == pytest.approx(cohens_d(np.abs(inside), outside), rel=0.05)
        assert cohens_d(inside[:256], outside[:256]) < cohens_d(inside, outside) / 3

    def test_the_interval_includes_the_sampling_of_components(self):
        rng, covered = np.random.default_rng(0), 0
        inside, outside = rng.normal(3, 0.3, 5), rng.gamma(4, 0.25, 200)
        for _ in range(100):  # no prompt differs from another, so the sample is all that varies
            draws = (np.tile(side[:, None], 2001) for side in (inside, rng.permutation(outside)[:60]))
            found = quantity(sizes(*map(Side.of, draws, (5, 200), (rng, rng)))[0])
            covered += found.low <= cohens_d(inside, outside) <= found.high
        assert 85 <= covered < 100

    @pytest.mark.slow
    def test_on_704_heads_the_sampled_d_is_that_of_all_of_them(self, monkeypatch):
        model = load_model(planted_model(noise=0.02, layers=88), tokenizer=planted_tokenizer())
        claim = Claim(model, planted_task(n=16), PLANTED, controls=0)
        found = [claim.replace(seed=seed).measure("effect_size") for seed in range(5)]
        assert all(len(one.details["damage"]) == 3 + 256 for one in found)
        monkeypatch.setattr(effect, "rest", lambda study, kind: study.controls.sampler(kind).outside())
        damage = {h: abs(value) for h, value in claim.measure("effect_size").details["damage"].items()}
        exact = cohens_d([damage.pop(head) for head in PLANTED], list(damage.values()))
        print(exact, [one["cohens_d"].value for one in found])
        assert len(damage) == 701
        assert [one["cohens_d"].value for one in found] == pytest.approx([exact] * 5, rel=0.1)


def test_over_half_of_the_scope_is_uninformative_on_faithfulness(planted_claim):
    heads = [f"{layer}.{head}" for layer in range(3) for head in range(8)]
    others = [head for head in heads if head not in PLANTED]
    half, more, whole = (
        planted_claim.replace(circuit=Circuit([*PLANTED, *others[:extra]])).judge(q.faithfulness > 0.7)[0]
        for extra in (9, 10, 21)
    )
    assert (half.flags, more.flags, whole.flags) == ((), ("uninformative",), ("uninformative",))
    assert "24 heads (100% of the scope)" in repr(whole)


class TestGroups:
    def test_faithfulness_and_d_match_a_jackknife_by_hand(self, noisy):
        claim = regrouped(noisy, lambda n, prompt: f"{prompt.group} {n // 2 % 3}").replace(
            circuit=["0.1", "1.2"]
        )
        groups = [prompt.group for prompt in claim.prompts]
        full, only, empty = claim.scores(), claim.scores(only=claim.circuit), claim.scores(only=[])
        found = claim.measure("output_variants")["faithfulness"]
        expected = by_groups(lambda kept: (only - empty)[kept].mean() / (full - empty)[kept].mean(), groups)
        assert (found.group_low, found.group_high) == pytest.approx(expected)

        heads = [f"{layer}.{head}" for layer in range(3) for head in range(8)]
        changes, member = (
            np.array([claim.scores(without=h) - full for h in heads]),
            np.isin(heads, ["0.1", "1.2"]),
        )
        found = claim.measure("effect_size")["cohens_d"]
        expected = by_groups(
            lambda kept: cohens_d(*(np.abs(changes[side][:, kept].mean(1)) for side in (member, ~member))),
            groups,
        )
        assert (found.group_low, found.group_high) == pytest.approx(expected, rel=1e-3)

    def test_three_groups_are_too_few(self, noisy):
        found = regrouped(noisy, lambda n, _: n // 2 % 3).measure("knockout")["recovery"]
        assert (found.group_low, found.group_high) == (None, None)

    @pytest.mark.usefixtures("own_metrics")
    def test_a_users_metric_that_varies_by_template_is_flagged(self, noisy):
        @metrics.metric(default="> 0.5")
        def by_template(claim):
            return [
                [0.3, 0.6, 0.8, 1.1][prompt.group] * (claim.circuit == PLANTED) for prompt in claim.prompts
            ]

        claim = regrouped(noisy, lambda n, _: n // 2 % 4).replace(controls=1)
        flags = [claim.judge(q.by_template > bound)[0].flags for bound in (0.1, 0.5, 0.68)]
        assert flags == [(), ("template_dependent",), ("borderline",)]

    def test_many_groups_and_prompts_are_dealt_into_blocks(self):
        values = np.random.default_rng(0).normal(size=3000)
        bootstrap = Bootstrap(range(3000), [0], np.arange(3000) // 5)
        found = bootstrap.finished(quantity(bootstrap.mean(values)))
        assert np.sqrt(99 * np.var(found.jackknife)) == pytest.approx(stats.sem(values), rel=0.2)
        assert found.group_high - found.value == pytest.approx(1.98 * stats.sem(values), rel=0.2)


@pytest.mark.parametrize(("shift", "holds_zero"), [(0.05, True), (-0.05, True), (1, False), (-1, False)])
def test_an_absolute_difference_has_the_signed_ones_interval(shift, holds_zero):
    bootstrap = Bootstrap(range(64), [0])
    signed = bootstrap.finished(quantity(bootstrap.mean(np.linspace(-1, 1, 64) + shift)))
    near, far = sorted([abs(signed.low), abs(signed.high)])
    found = distance(signed)
    assert (found.value, found.low, found.high) == pytest.approx((abs(shift), 0 if holds_zero else near, far))


def test_the_gap_of_a_circuit_that_generalises_may_be_0(noisy):
    gap = noisy.measure("generalization_gap")["generalization_gap"]
    assert gap.low == 0 < gap.value < gap.high
