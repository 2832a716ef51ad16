"""Thirty neurons carry sentiment: those with the largest attribution on the prompts for fitting."""

import pytest

from pytest_circuitlens import discovery, protocol

from .reviews import FITTING, JUDGING

pytestmark = pytest.mark.claim(model="gpt2", task=JUDGING, controls=3, title="Sentiment neurons")


@pytest.fixture(scope="module")
def circuit():
    return discovery.rank("gpt2", FITTING, "neurons").top(30)


test_d01 = protocol(
    "D01",
    known_failures={
        "monotonicity": "attribution ranks by size, so the last seven oppose the answer",
        "corrupt_restore_behavioral": "restoring them brings back just under half of the score",
        "faithfulness": "alone they keep a third of what the neurons of their layers do",
    },
)
