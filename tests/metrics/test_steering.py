"""Steering, against the planted model's own forward pass."""

import numpy as np
import pytest

from pytest_circuitlens import Claim, Direction, Inconclusive, Task, q
from tests import planted_direction as planted
from tests.claims import assert_close, said

ROWS = planted.turned(planted.rows(0))
WINDOW = {"edit": "add", "off_target": [planted.off_target()]}


def claim_of(
    vector=planted.TRUE.vector, site="resid1", position="word", rows=ROWS, score="logit_diff", **method
):
    return Claim(
        planted.model(), Task(rows, score=score), Direction(vector, site, position, name="push"), **method
    )


def test_the_three_quantities_are_those_of_the_models_own_pass():
    vector = 0.3 * planted.TRUE.vector + 6 * planted.AXES[1] - 6 * planted.AXES[2]
    for strength in (0.1, 1, 1.7, -1):
        before, after = (
            planted.own_scores(ROWS),
            planted.own_scores(ROWS, lambda x, s=strength: x + s * vector),
        )
        measured = claim_of(vector).measure("steering", strength=strength)
        found = [measured[name].value for name in ("steering_effect", "flip_rate", "backfire_rate")]
        assert_close(found, [(after - before).mean(), (after > 0).mean(), (after < before).mean()])


@pytest.mark.parametrize("seed", range(4))
def test_the_true_vector_steers_at_a_strength_where_half_of_the_random_ones_do(seed):
    (verdict,) = claim_of(seed=seed, options={"steering": {"strength": 8}}).judge(q.flip_rate > 0.5)
    assert (verdict.outcome, verdict.flags) == ("passed", ())
    assert claim_of(seed=seed, options={"strength_response": WINDOW}).judge("strength_response")


def test_a_vector_that_puts_the_answer_ahead_while_it_sinks_flips_nothing():
    """It cancels the constant that makes the answers likely, so both fall far below other tokens."""
    sink = 0.02 * planted.AXES[planted.ANSWER] - planted.AXES[-2] + planted.AXES[-1]
    claim = claim_of(300 * sink, "resid2", "end")
    assert (claim.scores(add=claim.circuit) > 0).all()
    probability = claim.replace(task=Task(ROWS, score="prob"))
    assert (probability.scores(add=claim.circuit) < probability.scores()).all()
    measured = claim.measure("steering")
    assert measured["flip_rate"].value == 0
    assert "On 16 more prompts the answer gets ahead while its own probability falls" in said(measured)


def test_a_vector_that_random_ones_match_is_uninformative():
    """It is mostly noise, and so strong that any vector with a little of the sign flips every answer."""
    lucky = 0.1 * planted.AXES[planted.SIGN] + planted.AXES[20]
    (verdict,) = claim_of(15 * lucky).judge(q.flip_rate > 0.5)
    assert verdict.measurement["flip_rate"].value > 0.5
    assert (verdict.outcome, "uninformative" in verdict.flags) == ("failed", True)


def test_the_wrong_sign_has_no_effect_on_target():
    claim = claim_of(-planted.TRUE.vector, options={"strength_response": WINDOW})
    verdicts = claim.judge("strength_response")
    assert [verdict.outcome for verdict in verdicts] == ["failed", "inconclusive", "inconclusive"]
    assert "check the vector's sign" in verdicts[1].reason
    details = verdicts[0].measurement.details
    full = planted.own_scores(ROWS).mean()
    steered = [
        planted.own_scores(ROWS, lambda x, s=s: x - s * planted.TRUE.vector) for s in details["strengths"]
    ]
    assert_close(details["effect"], (np.mean(steered, 1) - full) / abs(full), 1e-3)
    assert max(details["effect"]) == 0


def test_the_effect_on_a_probability_is_the_share_of_the_way_to_one():
    weak = 0.01 * planted.TRUE.vector
    measured = claim_of(weak, score="prob").measure("strength_response", **WINDOW)
    curve = np.array(
        [
            planted.own_logits(ROWS, lambda x, s=s: x + s * weak).softmax(-1)[:, planted.GOOD].mean()
            for s in measured.details["strengths"]
        ]
    )
    assert curve[-1] > 1.5 * curve[0], "as a share of the unsteered score, this would be a large effect"
    assert_close(measured.details["effect"], (curve - curve[0]) / (1 - curve[0]))
    assert measured["max_effect"].value < 0.05


def test_a_score_that_starts_near_zero_gives_no_effect():
    neutral = [row | {"answer": 6, "wrong": 7} for row in ROWS]
    assert abs(planted.own_scores(neutral).mean()) < 0.1
    with pytest.raises(Inconclusive, match="0"):
        claim_of(rows=neutral).measure("strength_response", **WINDOW)


def test_a_failure_at_one_position_says_what_every_position_would_give():
    (verdict,) = claim_of(position="end").judge(q.flip_rate > 0.5)
    assert verdict.outcome == "failed"
    assert (
        "push is added only at @end. At every position, as `.at(None)` puts it, the flip rate is 1.00."
    ) in said(verdict)
    assert claim_of(position=None).measure("steering")["flip_rate"].value == 1
