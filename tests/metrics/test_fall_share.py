"""`fall_share`: how much of a dose-response curve's movement is downward."""

import numpy as np
import pytest

from pytest_circuitlens import Claim, Direction, Task, q
from tests import planted_direction as planted
from tests.claims import said

ROWS = planted.rows(0)


def claim_of(circuit):
    return Claim(planted.model(), Task(ROWS), circuit)


@pytest.mark.parametrize("weight", [1, 0.2])
def test_it_is_the_falls_over_all_movement_or_a_tenth(weight):
    vector = weight * planted.AXES[planted.SIGN] + planted.AXES[planted.BLANK + 5]
    unit = vector / np.linalg.norm(vector)
    curve = [
        planted.own_scores(ROWS, lambda x, s=s: x - s * np.outer((x - x.mean(0)) @ unit, unit)).mean()
        for s in (0, 0.25, 0.5, 0.75, 1)
    ]
    steps = np.diff(curve) / curve[0]
    expected = -steps[steps < 0].sum() / max(np.abs(steps).sum(), 0.1)
    found = claim_of(Direction(vector, "resid1", "word")).measure("dose_response")["fall_share"]
    assert found.value == pytest.approx(expected, abs=1e-3)
    assert found.low <= found.value <= found.high
    assert (expected > 0.8) == (weight == 1)


def test_tiny_steps_that_all_fall_are_uninformative():
    faint = Direction(0.1 * planted.AXES[planted.SIGN] + planted.AXES[planted.BLANK + 5], "resid1", "word")
    steps, share = claim_of(faint).judge(q.monotonicity >= 0.8, q.fall_share >= 0.8)
    assert steps.measurement["monotonicity"].value == 1
    assert "uninformative" in steps.flags
    assert share.outcome == "failed"


def test_a_failure_with_a_small_rise_says_so():
    """The idle neuron is ablated last, and the score then rises a little or stays."""
    claim = claim_of(["m1.0", "m1.2"])
    steps, share = claim.judge(q.monotonicity >= 0.8, q.fall_share >= 0.8)
    assert (steps.outcome, share.outcome) == ("failed", "passed")
    assert "The rise is small" in said(steps)
