"""Experiment 4's search: of all the blocks of GPT-2 small, layer 6's attention has the costliest circuit."""

from dataclasses import asdict

import pytest

from pytest_circuitlens import probing

from . import sentences

# No random draws: each is a run of the model, and they have no part in the ranking.
pytestmark = [pytest.mark.slow, pytest.mark.claim(model="gpt2", circuit=[], controls=0)]


@pytest.fixture(params=["agreement", "himself"])
def task(request):
    return sentences.task(request.param)


def test_layer_6_has_the_circuit_whose_ablation_costs_most(claim, figures):
    search = probing.search_blocks(claim, variable="label")
    print(search)
    for block, found in search.items():
        figures[block] = {name: asdict(quantity) for name, quantity in found.items()}
    assert search.strongest == "attn6"
