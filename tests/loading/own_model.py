"""Checks that a claim judges the model that it was given, by that model's own forward pass."""

from functools import partial

import pytest

from pytest_circuitlens import load_model
from tests.claims import assert_close, claim_on
from tests.models import random_rows
from tests.oracle import own_scores, own_scores_without

ROWS = random_rows(6)
FUSED = {"gpt2": "c_attn", "gpt_neox": "query_key_value", "llama": "v_proj", "phi3": "qkv_proj"}
ROUTES = pytest.mark.parametrize("route", [lambda model: model, load_model], ids=["given", "load_model"])
resampling_claim = partial(claim_on, rows=ROWS, ablation="resample", workspace="active")


def assert_judged_as(given, model):
    claim = resampling_claim(given)
    assert_close(claim.scores(), own_scores(model, ROWS))
    assert_close(claim.scores(without="1.1"), own_scores_without(model, ROWS, 1, 1))
