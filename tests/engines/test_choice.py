"""The runner chooses an engine for each measurement, whatever engine the claim's own runs use."""

import pytest

from pytest_circuitlens import metrics
from pytest_circuitlens._claim.claim import binding_of
from pytest_circuitlens._engines.batch import Batch
from pytest_circuitlens._spec.circuit import part_set
from tests.claims import ROWS, assert_close, claim_on
from tests.models import tiny_model
from tests.oracle import own_scores, own_scores_without
from tests.tiny_parts import all_edges

# Ablating every edge out of a head is ablating the head, which plain hooks can do.
OUT_OF_A_HEAD = [edge for edge in all_edges("llama") if edge.startswith("1.1->")]


@pytest.mark.parametrize("family", ["gemma2", "gemma3_text", "llama"])
def test_an_edge_run_inside_a_head_claim_is_the_models_own(family):
    model = tiny_model(family)
    claim = claim_on(model, ["0.1"], ablation="resample")
    assert claim.engine_name == "incremental"
    with binding_of(claim).opened() as study:
        runs = [study.without(study.circuit), study.without(part_set(OUT_OF_A_HEAD))]
        of_the_head, of_the_edges = study.sample.scores(runs)
    assert_close(of_the_edges, own_scores_without(model, ROWS, 1, 1))
    assert_close(of_the_head, own_scores_without(model, ROWS, 0, 1))


def test_so_is_one_in_a_users_metric():
    @metrics.metric(needs_behaviour=False)
    def without_the_edges(claim):
        return claim.scores(without=OUT_OF_A_HEAD)

    model = tiny_model("gemma2")
    measured = claim_on(model, ["0.1"], ablation="resample", controls=0).measure("without_the_edges")
    assert_close(measured["without_the_edges"].value, own_scores_without(model, ROWS, 1, 1).mean())


def test_the_incremental_engine_refuses_edges_that_pass_through_a_norm():
    with binding_of(claim_on(tiny_model("gemma2"), ["0.1"], ablation="resample")).opened() as study:
        engine, run = study.runner.default.load(), study.without(part_set(OUT_OF_A_HEAD))
        with pytest.raises(ValueError, match="need the hooks engine"):
            next(engine.logits(Batch(study.sample.prompts), [run]))


def test_a_given_prompt_past_the_rotary_limit_is_the_models_own():
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 8}
    model = tiny_model("llama", rope_parameters=rope | {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4})
    claim, long = claim_on(model), [{"clean": list(range(1, 20)), "answer": 1, "wrong": 2}]
    assert claim.engine_name == "incremental"
    assert_close(claim.scores(prompts=long), own_scores(model, long))
