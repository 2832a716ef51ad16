"""D02, D03 and further metrics, on the 26 heads that Wang et al. 2022 found to identify the indirect object."""

import pytest

from pytest_circuitlens import assert_holds, circuits, protocol, q, tasks

pytestmark = pytest.mark.claim(
    model="gpt2",
    task=tasks.ioi(),
    circuit=circuits.ioi(),
    title="Indirect object identification",
    source="Wang et al. 2022, arXiv:2211.00593",
)


def test_the_circuit_is_enough_and_needed():
    assert_holds(q.faithfulness > 0.7, q.recovery < 0.5)


def test_10_7_opposes_the_answer(claim):
    assert claim.scores(without="10.7@end").mean() > claim.scores().mean()


test_d02 = protocol("D02")
test_d03 = protocol("D03")
test_knockout = protocol("knockout")
test_robustness = protocol("robustness")
test_completeness = protocol("completeness")
