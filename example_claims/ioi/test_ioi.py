import pytest

from pytest_circuitlens import assert_effect_size, circuits, d, protocol, tasks

pytestmark = pytest.mark.claim(model="gpt2", task=tasks.ioi(), circuit=circuits.ioi())


def test_circuit_heads_stand_out():
    assert_effect_size(d > 0.8)


test_d01 = protocol("D01")  # one test for each threshold of the protocol
