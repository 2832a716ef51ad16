"""Labelled statements with no answers, and numbers that are NumPy's or torch's."""

import json

import numpy as np
import pytest
import torch

from pytest_circuitlens import ClaimError, Direction, Task, discovery, q
from pytest_circuitlens._claim.claim import binding_of
from pytest_circuitlens._claim.measurement import measured_of
from pytest_circuitlens._claim_file import read_claim_file
from tests.metrics.planted_parts import PET_TASK, TASK, model, network, two_name_claim
from tests.oracle import own_logits


def statements(**options):
    return Task([{name: row[name] for name in ("clean", "corrupt", "label", "group", "positions")}
                 for row in two_name_claim([]).prompts], **options)  # fmt: skip


def test_what_reads_no_answer_needs_none():
    bare, whole = two_name_claim(["0.1"], statements()), two_name_claim(["0.1"])
    assert bare.measure("attention", key="X")["attention"] == whole.measure("attention", key="X")["attention"]
    fitted = (
        Direction.from_means(model(), c.task, "resid3", "end", positive="Ann").vector for c in (bare, whole)
    )
    np.testing.assert_array_equal(*fitted)


def test_what_reads_an_answer_says_that_there_is_none():
    claim = two_name_claim(["0.1"], statements())
    for call in (
        claim.scores,
        lambda: discovery.rank(model(), claim.task),
        lambda: discovery.draft(model(), claim.task),
    ):
        with pytest.raises(ClaimError, match="has no 'answer', only 'clean'"):
            call()
    assert {verdict.outcome for verdict in claim.judge("D01")} == {"inconclusive", "reported"}


def test_a_score_that_reads_no_answer_is_judged():
    claim = two_name_claim(["0.1", "1.2", "2.0"], statements(score="top_prob"))
    expected = [own_logits(network(), prompt.clean_ids).softmax(0).max() for prompt in claim.prompts]
    np.testing.assert_allclose(claim.scores(), expected, atol=1e-5)
    assert claim.judge(q.full_score > 0.5, q.faithfulness > 0.7)
    assert [verdict.outcome for verdict in claim.judge(q.interchange_accuracy > 0.7)] == ["inconclusive"]


@pytest.mark.parametrize("library", [np, torch], ids=["numpy", "torch"])
def test_their_numbers_work_wherever_pythons_do(library, planted_claim):
    def found(number, strengths):
        claim = two_name_claim([(number(0), number(1))], seed=number(3), controls=number(2))
        curve = claim.measure("strength_response", strengths=strengths, off_target=PET_TASK)
        (verdict,) = claim.judge(q.recovery < number(0.875))
        json.dumps(measured_of(curve).entry().options)
        options = {"strength_response": {"strengths": strengths}}
        planted_claim.replace(options=options, seed=number(3)).save(
            path, thresholds=[q.recovery < number(0.5)]
        )
        return (
            curve["max_effect"],
            verdict.outcome,
            claim.scores(
                without=Direction(np.eye(64)[0], "resid0", number(2)), strength=number(0.5)
            ).tolist(),
            claim.measure("attention", key=number(2))["attention"],
            discovery.rank(model(), TASK, steps=number(2)).top(number(2)),
            discovery.draft(model(), TASK, faithfulness=number(0.75), seed=number(1)).circuit,
            read_claim_file(path).arguments["options"],
        )

    path = binding_of(planted_claim).given_model.parent / f"{library.__name__}.claim.toml"
    assert found(library.asarray, library.linspace(0, 1, 5)) == found(lambda n: n, [0, 0.25, 0.5, 0.75, 1])


def test_a_prompt_that_chose_the_circuit_is_known_again_as_ids_or_as_text():
    fields = {"clean": "clean_ids", "corrupt": "corrupt_ids", "answer": "answer_ids", "wrong": "wrong_ids"}
    as_ids = Task(
        [{name: list(getattr(p, ids)) for name, ids in fields.items()} for p in two_name_claim([]).prompts]
    )
    for choosing, judging in ((TASK, as_ids), (as_ids, TASK)):
        (verdict,) = two_name_claim(discovery.rank(model(), choosing).top(3), judging).judge(
            q.faithfulness > 0.7
        )
        assert (verdict.outcome, "in_sample" in verdict.flags) == ("failed", True)
