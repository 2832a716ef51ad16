"""Scores with several answers, and score functions that are negative."""

import numpy as np
import pytest
import torch

from pytest_circuitlens import Claim, Inconclusive, Task
from tests.models import IDLE, planted_model, random_rows, tiny_model

ON_THE_SCORE = ["effect_size", "dose_response", "knockout", "completeness", "equivalence", "output_variants"]


def log_prob(logits, prompts):
    return logits.log_softmax(1)[range(len(prompts)), [prompt.answer_ids[0] for prompt in prompts]]


def logit_diff(logits, prompts):
    rows = range(len(prompts))
    return logits[rows, [p.answer_ids[0] for p in prompts]] - logits[rows, [p.wrong_ids[0] for p in prompts]]


def plain_score(prompts, which="clean_ids", zeroed=()):
    """The mean log-probability of the answer, from the stock model with plain hooks."""
    model, keep = planted_model(), torch.ones(3, 8, 8)
    for head in zeroed:
        keep[tuple(map(int, head.split(".")))] = 0
    for block, mask in zip(model.transformer.h, keep.flatten(1), strict=True):
        block.attn.c_proj.register_forward_pre_hook(lambda _, inputs, mask=mask: (inputs[0] * mask,))
    with torch.no_grad():
        logits = torch.stack([model(torch.tensor([getattr(p, which)])).logits[0, -1] for p in prompts])
    return float(log_prob(logits, prompts).mean())


@pytest.mark.parametrize("engine", ["auto", "hooks"])
def test_mean_logit_diff_averages_each_sides_logits(engine):
    model = tiny_model("gpt2")
    rows = [
        row | {"answer": list(range(1, 2 + n)), "wrong": list(range(20, 33 - n))}
        for n, row in enumerate(random_rows())
    ]
    claim = Claim(model, Task(rows, score="mean_logit_diff"), ["2.0"], ablation="zero", engine=engine)
    found = [claim.scores(), claim.scores(without="2.0")]  # a single knockout unembeds only the answers
    for scores, keep in zip(found, (torch.ones(32), torch.arange(32) >= 8), strict=True):
        stock = tiny_model("gpt2")
        stock.transformer.h[2].attn.c_proj.register_forward_pre_hook(lambda _, z, keep=keep: (z[0] * keep,))
        logits = [stock(torch.tensor([p.clean_ids])).logits[0, -1].detach() for p in claim.prompts]
        expected = [x[r["answer"]].mean() - x[r["wrong"]].mean() for x, r in zip(logits, rows, strict=True)]
        np.testing.assert_allclose(scores, expected, atol=1e-4)


def test_a_log_probability_is_measured_from_the_corrupt_run(with_rows):
    claim = with_rows(score=log_prob).replace(circuit=["0.1", "1.2"], ablation="zero")
    full, corrupt = plain_score(claim.prompts), plain_score(claim.prompts, "corrupt_ids")
    both, one = (plain_score(claim.prompts, zeroed=heads) for heads in (["0.1", "1.2"], ["0.1"]))

    knockout = claim.measure("knockout")
    assert knockout["recovery"].value == pytest.approx((both - corrupt) / (full - corrupt), abs=1e-4)
    damage = claim.measure("effect_size").details["damage"]
    assert damage["0.1"] == pytest.approx((full - one) / (full - corrupt), abs=1e-4)
    assert f"measured from the corrupt run's score, {corrupt:.3g}." in knockout.notes[0]
    assert full < 0
    assert [knockout["full_score"].value, claim.scores().mean()] == pytest.approx([full, full], abs=1e-5)


def test_a_log_probability_tells_the_planted_circuit_from_an_idle_one(with_rows):
    claim = with_rows(score=log_prob)
    assert claim.judge("D01", "equivalence")
    idle = claim.replace(circuit=IDLE).judge("D01", "equivalence")
    assert {verdict.outcome for verdict in idle} == {"failed", "reported"}


@pytest.mark.parametrize("metric", ON_THE_SCORE)
def test_no_metric_depends_on_where_a_negative_score_has_its_zero(with_rows, metric):
    near, far = (
        with_rows(score=lambda *given, by=by: logit_diff(*given).double() - by)
        .replace(circuit=["0.1", "1.2", "0.3"], controls=2)
        .measure(metric)
        for by in (20, 60)
    )
    for name in near.keys() - {"full_score"}:
        assert vars(near[name]) == pytest.approx(vars(far[name]), abs=1e-6)
    assert near.notes[1:] == far.notes[1:]


def test_with_no_corrupt_prompts_the_empty_circuit_is_the_origin(with_rows):
    claim = with_rows(lambda row: {name: row[name] for name in ("clean", "answer")}, score=log_prob)
    measured = claim.replace(circuit="0.1", ablation="zero").measure("knockout")
    full, one, empty = (
        plain_score(claim.prompts, zeroed=heads) for heads in ([], ["0.1"], ["0.1", "1.2", "2.0", "1.5"])
    )
    assert measured["recovery"].value == pytest.approx((one - empty) / (full - empty), abs=1e-4)
    assert "the empty circuit's score" in measured.notes[0]


def test_a_positive_function_is_measured_from_zero(with_rows):
    own, built_in = (with_rows(score=score).measure("knockout") for score in (logit_diff, "logit_diff"))
    assert own["recovery"].value == pytest.approx(built_in["recovery"].value, abs=1e-5)
    assert not own.notes


def test_a_loss_is_not_taken_for_a_score(with_rows):
    with pytest.raises(Inconclusive, match="higher for a better answer"):
        with_rows(score=lambda *given: -logit_diff(*given)).measure("knockout")


def test_a_negative_function_does_not_excuse_wrong_answers(with_rows):
    swapped = with_rows(
        lambda row: row | {"answer": row["wrong"], "wrong": row["answer"]},
        score=lambda *given: -logit_diff(*given) - 50,  # still higher than on the corrupt prompts
    )
    with pytest.raises(Inconclusive, match="does not do the task"):
        swapped.measure("knockout")
