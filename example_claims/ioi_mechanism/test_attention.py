"""Where Wang et al. 2022 say that each class of head in the IOI circuit attends."""

import pytest

from pytest_circuitlens import assert_attends, circuits, q, tasks

IOI = circuits.ioi()
pytestmark = pytest.mark.claim(
    model="gpt2", task=tasks.ioi(), circuit=IOI, source="Wang et al. 2022, arXiv:2211.00593"
)


@pytest.mark.parametrize(
    ("role", "query", "key"),
    [
        ("name movers", "end", "IO"),
        pytest.param(
            "S-inhibition",
            "end",
            "S2",
            marks=pytest.mark.xfail(strict=True, reason="7.3 puts only a sixth of its attention on S2"),
        ),
        ("induction", "S2", "S1+1"),
        ("duplicate token", "S2", "S1"),
        ("previous token", "S1+1", "S1"),
    ],
)
def test_each_class_attends_where_its_name_says(role, query, key):
    assert_attends(IOI[role], q.attention > 0.4, query=query, key=key)
