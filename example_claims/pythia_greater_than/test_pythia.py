"""A circuit of our own, in a model that has no published one: greater-than in Pythia-70m.

The heads are those whose ablation moves the score by 5% or more on one draw of prompts. The claim is judged
on another draw, and `generalization_gap` on held-out sentences.
"""

import pytest

from pytest_circuitlens import Circuit, protocol, tasks

HEADS = Circuit(["0.3", "2.1", "2.5", "3.5", "3.6", "4.1", "4.4", "4.6"])

pytestmark = pytest.mark.claim(
    model="EleutherAI/pythia-70m",
    task=tasks.greater_than(seed=0),
    circuit=HEADS,
    title="Greater-than in Pythia-70m",
)


def test_the_heads_follow_from_the_rule(claim):
    damage = claim.replace(task=tasks.greater_than(seed=1)).measure("effect_size").details["damage"]
    assert Circuit([head for head in damage if abs(damage[head]) >= 0.05]) == HEADS


test_d01 = protocol(
    "D01",
    known_failures={
        "monotonicity": "the last dose ablates 0.3 and 2.1, which oppose the answer, and the score rises a little",
        "output_variants_topk": "the heads favour the later years, but rank them differently from the full model",
    },
)
test_d02 = protocol("D02")
test_d03 = protocol("D03")
test_knockout = protocol("knockout")
test_robustness = protocol("robustness")
test_completeness = protocol("completeness")
