"""One direction at the adjective carries sentiment, in the spirit of Tigges et al. 2023 (arXiv:2310.15154)."""

import pytest

from pytest_circuitlens import Direction, assert_holds, protocol, q

from .reviews import FITTING, JUDGING, TO_STEER

pytestmark = pytest.mark.claim(model="gpt2", task=JUDGING, title="A sentiment direction")


@pytest.fixture(scope="module")
def circuit():
    return Direction.from_means("gpt2", FITTING, site="resid6", position="word", by="label", name="mood")


# Fitted on eight adjectives, it carries only a part of what eight others do.
test_d01 = protocol(
    "D01",
    known_failures={
        "corrupt_restore_behavioral": "restoring the direction brings back under half of the score",
        "faithfulness": "it falls just short, and its interval holds the threshold",
    },
)
test_interchange = protocol(
    "interchange",
    known_failures={"interchange_accuracy": "the direction alone flips about a third of the answers"},
)


def test_adding_it_turns_a_bad_review_good(claim):
    assert_holds(q.flip_rate > 0.5, claim=claim.replace(task=TO_STEER))
