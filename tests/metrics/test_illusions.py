"""The flags `dormant` and `readout`, on directions that are planted to earn them."""

import copy

import numpy as np
import pytest
import torch

from pytest_circuitlens import Claim, Direction, Task, q
from tests import planted_direction as planted
from tests.claims import ENGINES, ROWS, claim_on, said
from tests.oracle import answered
from tests.tiny_families import tiny_family
from tests.tiny_parts import model_of

SIGNS = planted.rows(0)


def claim_of(circuit, **method):
    return Claim(planted.model(), Task(SIGNS), circuit, **method)


@ENGINES
@pytest.mark.parametrize("ablation", ["mean", "resample", "zero"])
def test_a_direction_through_a_path_that_the_model_does_not_use_is_dormant(ablation, engine):
    (verdict,) = claim_of(planted.DORMANT, ablation=ablation, engine=engine).judge(q.cohens_d > 0.8)
    assert verdict.measurement["cohens_d"].value > 0.8
    assert (verdict.outcome, "dormant" in verdict.flags) == ("failed", True)
    assert "a path that the model does not use" in said(verdict)
    # Half of the unread sign moves to the axis that is read, and the whole MLP does nothing.
    found, moved = verdict.measurement.details["dormant"], 1 if ablation == "resample" else 0.5
    full = planted.own_scores(SIGNS).mean()
    assert found["site_change"] == pytest.approx(0, abs=1e-3)
    assert found["change"] == pytest.approx(moved * full, rel=0.05)


def test_an_honest_direction_has_no_flag():
    verdicts = claim_of(planted.TRUE).judge("effect_size", "dose_response", "output_variants")
    assert {flag for verdict in verdicts for flag in verdict.flags} == set()


def test_an_excess_within_noise_is_not_dormant():
    """This axis holds noise that moves each prompt's score its own way, and its site matters no more."""
    noise = Direction(planted.AXES[planted.ANSWER] + planted.AXES[2], "mlp0", "word")
    assert "dormant" not in claim_of(noise).measure("knockout").details


def test_steering_is_never_dormant():
    claim = Claim(planted.model(), planted.to_steer(SIGNS), Direction(planted.DORMANT, name="pushed"))
    (verdict,) = claim.replace(options={"steering": {"strength": 2}}).judge(q.flip_rate > 0.5)
    assert verdict.measurement["flip_rate"].value == 1
    assert "dormant" not in verdict.flags


@pytest.mark.parametrize(("circuit", "flag"), [(planted.DORMANT, "dormant"), (planted.READOUT, "readout")])
def test_a_flag_can_be_allowed_and_spares_a_lax_threshold(circuit, flag):
    (allowed,) = claim_of(circuit, ablation="resample", allow=[flag]).judge(q.recovery < 0.5)
    (guard,) = claim_of(circuit, ablation="resample").judge(q.recovery < 0.9)
    assert [(one.outcome, flag in one.flags) for one in (allowed, guard)] == [("passed", True)] * 2


def test_the_answers_own_unembedding_is_a_readout():
    verdicts = claim_of(planted.READOUT).judge("D01")
    failed = {verdict.quantity for verdict in verdicts if verdict.outcome == "failed"}
    assert failed == {"cohens_d", "selectivity", "corrupt_restore_behavioral", "output_variants"}
    assert all("readout" in verdict.flags for verdict in verdicts if verdict.quantity in failed)


@ENGINES
@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_the_readouts_cosine_includes_the_last_norms_gain(architecture, engine):
    model = copy.deepcopy(model_of(architecture))
    norm = model.transformer.ln_f if architecture == "gpt2" else model.model.norm
    with torch.no_grad():
        norm.weight.copy_(torch.linspace(-2, 2, len(norm.weight)))
    first = answered(model, ROWS)[0]
    rows = [row | {"answer": first["answer"], "wrong": first["wrong"]} for row in ROWS]
    weights = model.get_output_embeddings().weight.detach()
    plain = (weights[first["answer"]] - weights[first["wrong"]]).numpy()

    def details(vector):
        direction = Direction(vector, f"resid{model.config.num_hidden_layers}", "end")
        return claim_on(model, direction, rows, engine=engine).measure("steering").details

    assert details(plain * np.linspace(-2, 2, len(plain)))["readout"]["cosine"] > 0.97
    assert "readout" not in details(plain)


def test_the_readout_is_found_through_the_projection_of_opt_350m():
    model = tiny_family("opt", do_layer_norm_before=False, word_embed_proj_dim=16)
    first = answered(model, ROWS)[0]
    rows = [row | {"answer": first["answer"], "wrong": first["wrong"]} for row in ROWS]
    stream = torch.zeros(model.config.hidden_size, requires_grad=True)
    logits = model.lm_head(model.model.decoder.project_out(stream))
    (axis,) = torch.autograd.grad(logits[first["answer"]] - logits[first["wrong"]], stream)

    def details(vector):
        return claim_on(model, Direction(vector, "resid1", "end"), rows).measure("knockout").details

    assert details(axis)["readout"]["cosine"] == pytest.approx(1)
    assert "readout" not in details(axis.roll(1))


def test_a_model_with_two_streams_is_measured_without_that_flag():
    model = tiny_family("reformer")
    claim = claim_on(model, Direction(np.ones(32), "resid1", "end"), answered(model, ROWS))
    assert "readout" not in claim.measure("knockout").details


def test_splitting_a_readout_into_two_directions_does_not_hide_it():
    pair = [
        Direction(planted.READOUT.vector + sign * 1.4 * planted.AXES[50], "resid2", "end", name=name)
        for sign, name in ((1, "up"), (-1, "down"))
    ]
    assert "readout" not in claim_of(pair[0]).measure("knockout").details
    assert claim_of(pair).measure("knockout").details["readout"]["cosine"] > 0.99


def test_phrases_count_by_the_first_token_in_which_they_differ():
    rows = [row | {key: [planted.END, row[key]] for key in ("answer", "wrong")} for row in SIGNS]
    claim = Claim(planted.model(), Task(rows, answer_tokens="all"), planted.READOUT.at(None))
    assert claim.measure("knockout").details["readout"]["cosine"] > 0.99


def test_the_same_numbers_among_the_heads_outputs_are_no_readout():
    assert "readout" not in claim_of(Direction(planted.READOUT, site="z1")).measure("knockout").details


def test_a_readout_needs_no_wrong_answers():
    rows = [{name: value for name, value in row.items() if name != "wrong"} for row in SIGNS]
    (verdict,) = Claim(planted.model(), Task(rows, score="prob"), planted.READOUT).judge(q.faithfulness > 0.7)
    assert (verdict.outcome, "less that of any wrong one" in said(verdict)) == ("failed", True)
