"""At some strengths, ablating the IOI circuit harms IOI and spares greater-than and ordinary text."""

import pytest

from pytest_circuitlens import circuits, protocol, tasks

pytestmark = pytest.mark.claim(
    model="gpt2",
    task=tasks.ioi(n=32),
    circuit=circuits.ioi(),
    controls=2,
    options={"strength_response": {"off_target": [tasks.greater_than(n=32), tasks.plain_text()]}},
    title="The therapeutic window of the IOI circuit",
)

test_window = protocol("strength_response")
