"""Random directions that are as hard to beat as the claim's own, and the figures that rest on them."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_circuitlens import Claim, ClaimError, Direction, Task, metrics, q
from pytest_circuitlens._claim.claim import binding_of
from pytest_circuitlens._study.random_directions import MOST_OVERLAP, random_rows
from tests import planted_direction as planted
from tests.claims import assert_close, said

ROWS = planted.rows(0)


def claim_of(circuit=planted.TRUE, kind=None, **method):
    return Claim(planted.model(**kind or {}), Task(ROWS), circuit, **method)


def drawn(claim, count):
    with binding_of(claim).opened() as study:
        return [study.controls.draw("controls", number).directions[0] for number in range(count)]


def second_moments(directions):
    vectors = np.array([direction.basis[0] for direction in directions])
    return vectors.T @ vectors / len(vectors)


def test_controls_have_the_covariance_at_the_directions_own_position():
    at_word = second_moments(drawn(claim_of(Direction(planted.AXES[1], "resid1", "word")), 400))
    assert np.corrcoef(at_word.ravel(), np.cov(planted.own_words(ROWS).T).ravel())[0, 1] > 0.9
    # Every word has a 1 on this axis, and no other token has. So it varies only if positions are pooled.
    anywhere = second_moments(drawn(claim_of(Direction(planted.AXES[1], "resid1")), 400))
    assert (
        at_word[planted.IS_WORD, planted.IS_WORD] < 1e-4 < 0.02 < anywhere[planted.IS_WORD, planted.IS_WORD]
    )


def test_corrupt_prompts_supply_the_variance_between_the_classes():
    positive = ROWS[::2]
    with_them, without = (
        second_moments(
            drawn(Claim(planted.model(), Task(rows), Direction(planted.AXES[1], "resid1", "word")), 200)
        )
        for rows in (positive, [row | {"corrupt": None} for row in positive])
    )
    assert 5 * without[planted.SIGN, planted.SIGN] < with_them[planted.SIGN, planted.SIGN]


def test_directions_in_one_place_get_the_controls_of_their_subspace():
    apart = [
        Direction(row, "resid1", "word", name=f"sign{n}") for n, row in enumerate(planted.SUBSPACE.vector)
    ]
    together, listed = (
        claim_of(circuit, {"rank": 4, "noise": 0.05}).measure("effect_size")
        for circuit in (planted.SUBSPACE, apart)
    )
    assert max(listed.details["direction_controls"]) < MOST_OVERLAP + 0.1
    assert listed["cohens_d"].value == pytest.approx(together["cohens_d"].value, rel=0.3)


def test_the_effect_size_is_that_of_the_models_own_forward_pass():
    claim = claim_of()
    damage = np.abs([planted.own_damage(ROWS, control.vector) for control in drawn(claim, 39)])
    own, measured = planted.own_damage(ROWS, planted.TRUE.vector), claim.measure("effect_size")
    assert damage.mean() > 0.05, "the controls share in the direction, as a fit on shuffled labels does"
    assert_close(np.abs(measured.details["direction_controls"]), damage)
    assert measured["cohens_d"].value == pytest.approx((own - damage.mean()) / damage.std(ddof=1), rel=1e-3)
    assert measured["superiority"].control is None


def test_a_direction_with_nearly_all_of_the_variance_is_not_compared_with_copies_of_itself():
    claim = claim_of(kind={"noise": 0.05})
    damage = [planted.own_damage(ROWS, control.vector, noise=0.05) for control in drawn(claim, 39)]
    assert max(damage) < MOST_OVERLAP + 0.1
    assert claim.judge("D01")


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(0, 2**32), st.integers(1, 4), st.integers(1, 4))
def test_controls_are_orthonormal_and_not_within_60_degrees_of_the_span(seed, rank, own_rank):
    rng = np.random.default_rng(seed)
    span, mixing = np.linalg.qr(rng.standard_normal((12, own_rank)))[0].T, rng.standard_normal((12, 12))
    rows = random_rows(rank, mixing @ mixing.T + 50 * span.T @ span, span, rng)
    assert_close(rows @ rows.T, np.eye(rank), 1e-8)
    assert np.linalg.norm(rows @ span.T, 2) <= 0.5 + 1e-8


def test_a_control_has_the_circuits_rank_even_if_the_activations_have_less():
    wide = Direction(planted.AXES[:30], "resid1", "word")
    claim = Claim(planted.model(), Task(ROWS[:12]), wide)
    assert np.linalg.matrix_rank(planted.own_words(ROWS[:12])) <= 12
    assert {np.linalg.matrix_rank(control.vector) for control in drawn(claim, 3)} == {30}
    assert not any("over half" in note for note in claim.measure("knockout").notes)


def test_a_note_says_when_no_control_can_avoid_the_subspace():
    notes = claim_of(Direction(planted.AXES[:40], "resid1", "word", name="most")).measure("knockout").notes
    assert "most spans over half of its site, so its controls share some dimensions with it." in notes


def test_isotropic_controls_ignore_the_activations_and_are_named():
    claim = claim_of(direction_controls="isotropic")
    assert_close(second_moments(drawn(claim, 600)), np.eye(planted.WIDTH) / planted.WIDTH, 0.005)
    assert "random directions, isotropic," in said(claim.measure("effect_size"))
    with pytest.raises(ClaimError, match="Did you mean 'isotropic'"):
        claim_of(direction_controls="isotrpic")


def test_superiority_takes_a_subspace_row_by_row():
    rows = [planted.TRUE.vector, *np.random.default_rng(0).standard_normal((15, planted.WIDTH))]
    claim = claim_of(Direction(rows, "resid1", "word", name="wide"))
    measured = claim.measure("effect_size")
    assert_close(
        list(measured.details["row_damage"].values()),
        [planted.own_damage(ROWS, rows[int(name[5:-1])]) for name in measured.details["row_damage"]],
    )
    assert measured["superiority"].value < 0.5
    (verdict,) = claim.judge(q.cohens_d > 0.8)
    assert (verdict.outcome, "padded" in verdict.flags) == ("failed", True)


def test_a_subspace_whose_rows_all_matter_is_not_padded():
    (verdict,) = claim_of(planted.SUBSPACE, {"rank": 4}).judge(q.cohens_d > 0.8)
    assert (verdict.outcome, verdict.flags) == ("passed", ())


def test_an_interval_is_wide_when_only_the_controls_vary():
    """Every row does the same damage here, so resampling the prompts alone would give an interval of no width."""
    same = [
        row | {"clean": [4, row["clean"][1], 6, 3], "corrupt": [4, row["corrupt"][1], 6, 3]}
        for row in ROWS[:2]
    ]
    rows = [
        row | {key: [*row[key][:3], *[6] * extra, 3] for key in ("clean", "corrupt")}
        for extra in range(4)
        for row in same
    ]
    claim = Claim(planted.model(), Task(rows), planted.TRUE, direction_controls="isotropic")
    d = claim.measure("effect_size")["cohens_d"]
    assert d.high > 1.2 * d.low


def test_a_users_metric_reads_the_directions_of_the_claim_and_of_its_controls():
    seen = []

    @metrics.metric
    def along_the_sign(claim):
        (direction,) = claim.circuit.directions
        seen.append(direction)
        return abs(float(direction.basis[0, planted.SIGN]))

    measured = claim_of(controls=3).measure("along_the_sign")["along_the_sign"]
    assert seen[0] == planted.TRUE
    assert len(set(seen)) == 4
    assert measured.value == 1
    assert measured.control == pytest.approx(np.median([abs(one.basis[0, planted.SIGN]) for one in seen[1:]]))
