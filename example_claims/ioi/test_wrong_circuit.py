"""A circuit that is too small, to show what a failure looks like. Run with --runxfail to read the reports."""

import pytest

from pytest_circuitlens import ClaimFailed, assert_no_counterexample, circuits, protocol, tasks

pytestmark = pytest.mark.claim(
    model="gpt2", task=tasks.ioi(), circuit=circuits.ioi()["name movers"], title="The name movers alone"
)

test_d01 = protocol("D01")


@pytest.mark.xfail(raises=ClaimFailed, strict=True, reason="with no S-inhibition they copy the repeated name")
def test_no_counterexample():
    assert_no_counterexample()
