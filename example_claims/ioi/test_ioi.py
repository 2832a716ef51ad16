"""Wang et al. 2022: these 26 heads of GPT-2 small identify the indirect object."""

import pytest

from pytest_circuitlens import (
    assert_dose_response,
    assert_effect_size,
    assert_holds,
    circuits,
    d,
    monotonicity,
    protocol,
    q,
    selectivity,
    tasks,
)

pytestmark = pytest.mark.claim(
    model="gpt2",
    task=tasks.ioi(),
    circuit=circuits.ioi(),
    title="Indirect object identification",
    source="Wang et al. 2022, arXiv:2211.00593",
)


def test_circuit_heads_stand_out():
    assert_effect_size(d > 0.8)


def test_damage_grows_with_dose():
    assert_dose_response(monotonicity >= 0.8, selectivity > 2.0)


def test_circuit_alone_does_the_task():
    assert_holds(q.faithfulness > 0.7, q.output_variants_kl < 1.0)


def test_negative_name_mover_works_against_the_answer(claim):
    assert claim.scores(without="10.7@end").mean() > claim.scores().mean()


test_d01 = protocol("D01")
test_d02 = protocol("D02")
test_d03 = protocol("D03")
test_knockout = protocol("knockout")
test_robustness = protocol("robustness")
test_completeness = protocol("completeness")
