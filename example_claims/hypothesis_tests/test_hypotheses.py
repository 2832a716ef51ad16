"""The tests of Shi et al. 2024 on two published circuits. Each takes about 330 model runs."""

import pytest

from pytest_circuitlens import circuits, protocol, tasks

pytestmark = pytest.mark.slow


@pytest.mark.claim(
    model="gpt2", task=tasks.ioi(), circuit=circuits.ioi(), title="Indirect object identification"
)
class TestIoi:
    test_hypotheses = protocol("hypothesis_tests")


@pytest.mark.claim(
    model="gpt2", task=tasks.greater_than(n=40), circuit=circuits.greater_than(), title="Greater-than"
)
class TestGreaterThan:
    test_hypotheses = protocol(
        "hypothesis_tests",
        known_failures={"win_rate_gap": "alone it scores a little under the model on most prompts"},
    )
