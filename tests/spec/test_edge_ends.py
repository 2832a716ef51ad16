"""Every pair of kinds as the ends of an edge: it is one that the engines know, or it is refused."""

from itertools import product

import numpy as np
import pytest
import torch

from pytest_circuitlens import Circuit, Claim, ClaimError, Dictionary, Direction, Task
from pytest_circuitlens._parts.names import parse
from tests.models import random_rows, tiny_model
from tests.tiny_parts import Smooth

ENDS = ["embed", "{}.1", "m{}", "m{}.3", "attn{}", "resid{}", "mood", "sae.2", "sae.error", "logits"]
EDGES = set(product(["embed", "{}.1", "m{}"], ["{}.1", "m{}", "logits"]))


@pytest.fixture(scope="module")
def claim():
    return Claim(tiny_model("gpt2"), Task(random_rows()), [], ablation="resample")


@pytest.mark.parametrize(("sender", "receiver"), list(product(ENDS, ENDS)))
def test_an_edge_is_ablated_or_refused(claim, sender, receiver):
    name = f"{sender.format(0)}->{receiver.format(1)}"
    if (sender, receiver) in EDGES:
        assert np.abs(claim.scores(without=name) - claim.scores()).max() > 1e-5
        return
    with pytest.raises(ClaimError):
        claim.scores(without=name)
    known = {"mood": Direction(np.ones(4), "resid1"), "sae": Dictionary(Smooth(), "resid1")}
    with pytest.raises(ClaimError):
        parse(name, known)


@pytest.mark.parametrize("array", [np.array, torch.tensor])
def test_heads_may_be_rows_of_an_array(array):
    heads = array([[9, 6], [10, 0]])
    assert list(Circuit(heads)) == list(Circuit([tuple(row) for row in heads])) == ["9.6", "10.0"]
    assert Circuit(tuple(heads[0]), mlps=array(True)) == Circuit("9.6", mlps=True)
