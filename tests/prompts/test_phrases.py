"""Answers of several tokens, against the model's own forward pass on each whole sequence."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch

from pytest_circuitlens import Claim, ClaimError, Direction, Task
from pytest_circuitlens._claim.claim import binding_of
from pytest_circuitlens._spec.run import Run
from tests.claims import ENGINES, claim_on
from tests.models import random_rows, tiny_model
from tests.oracle import output_matrix

REFERENCE = Path(__file__).parents[1] / "reference"
MODEL, RNG = tiny_model("llama"), random.Random(0)
ROWS = [
    row
    | {
        side: [7] * (n % 2) + [row[side]] + RNG.choices(range(48), k=RNG.randrange(3))
        for side in ("answer", "wrong")
    }
    for n, row in enumerate(random_rows(8))
]
Z_OF = {}


def phrase_claim(rows=ROWS, circuit=(), score=None, **method):
    task = Task(rows, answer_tokens="all", score=score)
    return claim_on(MODEL, circuit, task, workspace="shared", **method)


@torch.no_grad()
def log_probs(prompt, phrase, change=lambda z: z):
    """At each position that predicts a token of the phrase: [tokens, vocabulary]."""
    with output_matrix(MODEL, 1).register_forward_pre_hook(lambda _, z: change(z[0][0].clone())[None]):
        return MODEL(torch.tensor([[0, *prompt, *phrase[:-1]]])).logits[0, len(prompt) :].log_softmax(1)


def log_prob(prompt, phrase, change=lambda z: z):
    return float(log_probs(prompt, phrase, change)[range(len(phrase)), phrase].sum())


def z_of(prompt, phrase):
    if (key := (*prompt, None, *phrase)) not in Z_OF:
        log_probs(prompt, phrase, lambda z: Z_OF.setdefault(key, z))
    return Z_OF[key]


def source(row, side, ablation):
    own = z_of(row["corrupt"], row[side])
    if ablation != "mean":
        return own * (ablation == "resample")
    alike = [
        other for other in ROWS if (other["group"], len(other["clean"])) == (row["group"], len(row["clean"]))
    ]
    sequences = [z_of(other["corrupt"], other[name]) for other in alike for name in ("answer", "wrong")]
    return torch.stack(
        [torch.stack([z[at] for z in sequences if len(z) > at]).mean(0) for at in range(len(own))]
    )


@ENGINES
@pytest.mark.parametrize("ablation", ["mean", "resample", "zero"])
@pytest.mark.parametrize(("position", "memory"), [("", None), ("@end", None), ("@end", 1)])
def test_an_ablation_reaches_the_answers_own_positions(engine, ablation, position, memory):
    def side(row, name):
        first, values = len(row["clean"]) if position else 0, source(row, name, ablation)

        def change(z):
            z[first:, 8:16] = values[first:, 8:16]
            return z

        return log_prob(row["clean"], row[name], change)

    found = phrase_claim(ablation=ablation, engine=engine, memory=memory).scores(without=f"1.1{position}")
    np.testing.assert_allclose(found, [side(row, "answer") - side(row, "wrong") for row in ROWS], atol=2e-4)


@ENGINES
def test_each_score_is_built_from_the_products(engine):
    answer, wrong = (
        np.array([log_prob(row["clean"], row[side]) for row in ROWS]) for side in ("answer", "wrong")
    )
    expected = {
        "logit_diff": answer - wrong,
        "prob": np.exp(answer),
        "prob_diff": np.exp(answer) - np.exp(wrong),
    }
    for score, values in expected.items():
        np.testing.assert_allclose(phrase_claim(score=score, engine=engine).scores(), values, rtol=1e-3)
    both = [{"clean": row["clean"], "answer": [row["answer"], row["wrong"]]} for row in ROWS]
    np.testing.assert_allclose(
        phrase_claim(both, engine=engine).scores(), np.exp(answer) + np.exp(wrong), rtol=1e-3
    )


def test_kl_is_a_mean_over_the_positions_that_predict_the_answer():
    def zero(z):
        z[:, 8:16] = 0
        return z

    pairs = [
        (log_probs(row["clean"], row["answer"]), log_probs(row["clean"], row["answer"], zero)) for row in ROWS
    ]
    with binding_of(phrase_claim(circuit="1.1", ablation="zero")).opened() as study:
        found = study.sample.summaries([study.without(study.circuit)])["kl"][0]
    np.testing.assert_allclose(found, [(a.exp() * (a - b)).sum(1).mean() for a, b in pairs], atol=1e-4)


@pytest.mark.parametrize("has_wrong", [True, False])
def test_answers_of_one_token_give_what_they_give_without_the_option(has_wrong):
    rows = [
        {key: value for key, value in row.items() if has_wrong or key != "wrong"} for row in random_rows()
    ]
    found = []
    for claim in (phrase_claim(rows, "1.1@end"), Claim(MODEL, Task(rows), "1.1@end")):
        with binding_of(claim).opened() as study:
            found.append(study.sample.summaries([Run(), study.only(study.circuit)]))
    for name, values in found[1].items():
        np.testing.assert_allclose(found[0][name], values, atol=1e-4, err_msg=name)


@pytest.mark.parametrize(
    "circuit", [["0.1->2.2", "m1->logits@end"], ["m1.3@end", Direction(np.arange(32.0), "resid1", "end")]]
)
def test_the_engines_agree_on_other_parts(circuit):
    fast, oracle = (phrase_claim(circuit=circuit, engine=engine) for engine in ("auto", "hooks"))
    for kind in ("only", "without", "restore"):
        np.testing.assert_allclose(
            fast.scores(**{kind: circuit}), oracle.scores(**{kind: circuit}), atol=3e-4
        )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: phrase_claim(score=lambda logits, prompts: logits[:, 0]), "Use a named score"),
        (
            lambda: phrase_claim([{"clean": [1], "answer": [2, 3], "wrong": [2, 3]}]).prompts,
            "is also a wrong answer",
        ),
        (
            lambda: phrase_claim([{"clean": [1] * 30, "answer": [2, 3, 4]}]).prompts,
            "with its answer the prompt is 33",
        ),
        (lambda: Claim(MODEL, Task([{"clean": [1], "answer": [[2, 3]]}]), []).prompts, 'answer_tokens="all"'),
    ],
)
def test_what_cannot_be_scored_is_refused(build, message):
    with pytest.raises(ClaimError, match=message):
        build()


@pytest.mark.real_model
@pytest.mark.parametrize("engine", ["auto", pytest.param("hooks", marks=pytest.mark.slow)])
def test_the_cities_match_an_independent_implementation(engine):
    expected = json.loads((REFERENCE / "mechanisms.json").read_text())["cities"]
    claim = Claim(
        "gpt2", Task.load(REFERENCE / "cities.jsonl", answer_tokens="all"), expected["heads"], engine=engine
    )
    np.testing.assert_allclose(claim.scores(), expected["full"], atol=0.005)
    for ablation in ("zero", "resample"):
        found = claim.replace(ablation=ablation).scores(without=claim.circuit)
        np.testing.assert_allclose(found, expected[ablation], atol=0.005)


def test_an_answer_that_extends_another_counts_once_or_is_refused():
    def scores(**sides):
        return phrase_claim([{"clean": [1, 2], **sides}], score="prob").scores()

    assert scores(answer=[[7], [7, 8]]) == scores(answer=[[7]])
    with pytest.raises(ClaimError, match="always the likelier"):
        scores(answer=[[7]], wrong=[[7, 8]])
    with pytest.raises(ClaimError, match="top_prob"):
        phrase_claim(score="top_prob")
