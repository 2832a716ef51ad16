"""A circuit that is too small, to show what a failure looks like. Run with --runxfail to read the reports."""

import pytest

from pytest_circuitlens import ClaimFailed, assert_no_counterexample, circuits, protocol, tasks

pytestmark = pytest.mark.claim(
    model="gpt2", task=tasks.ioi(), circuit=circuits.ioi()["name movers"], title="The name movers alone"
)

BACKED_UP = "backup name movers take over when these are ablated"
MISLED = "with no S-inhibition they copy the repeated name"

test_d01 = protocol(
    "D01",
    known_failures={
        "cohens_d": "uninformative: with backups taking over, their damage is within chance (p = 0.095)",
        "monotonicity": BACKED_UP,
        "selectivity": BACKED_UP,
        "output_variants": MISLED,
        "output_variants_kl": MISLED,
        "output_variants_topk": MISLED,
    },
)


@pytest.mark.xfail(raises=ClaimFailed, strict=True, reason=MISLED)
def test_no_counterexample():
    assert_no_counterexample()
