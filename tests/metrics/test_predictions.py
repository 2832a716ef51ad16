"""A model that fails a task: the message decodes the answers and what the model predicts."""

import re

import pandas as pd
import pytest
import torch

from pytest_circuitlens import Claim, Inconclusive, Task, q
from pytest_circuitlens._claim.counterexample import find_counterexample
from pytest_circuitlens._claim.verdicts import ruling_of
from tests.models import planted_tokenizer, random_rows, tiny_model

NAME = r'After "[^"]*\b(\w+) about \w+ then thank"'  # the planted model predicts this name


def message(ask):
    with pytest.raises(Inconclusive) as caught:
        ask()
    return str(caught.value)


def assert_explains_ids(text, token):
    decoded = planted_tokenizer().decode([token])
    assert re.search(rf"{NAME} the answer is '{decoded}' \(token {token}\).*? predicts ' \1'", text), text
    assert f"If {token} is the answer's text" in text
    assert "swapped" not in text


def test_a_data_frame_whose_answer_is_a_number(planted_claim):
    frame = pd.DataFrame({"clean": [prompt.clean for prompt in planted_claim.prompts], "correct_idx": 13})
    for rows in (frame, frame.assign(incorrect_idx=2)):
        claim = planted_claim.replace(task=Task(rows))
        assert_explains_ids(message(lambda claim=claim: claim.measure("knockout")), 13)
    assert_explains_ids(message(lambda: find_counterexample(planted_claim.replace(task=Task(frame)))), 13)


@pytest.mark.parametrize("count", [1, 48])
def test_a_file_whose_correct_idx_is_a_year(planted_claim, tmp_path, count):
    lines = [f"{prompt.clean},{prompt.corrupt},32\n" for prompt in planted_claim.prompts[:count]]
    (tmp_path / "years.csv").write_text("".join(["clean,corrupted,correct_idx\n", *lines]))
    claim = planted_claim.replace(task=Task.load(tmp_path / "years.csv"))
    assert_explains_ids(message(lambda: claim.measure("knockout")), 32)


def test_swapped_answers_are_shown_wherever_the_model_fails(with_rows):
    claim = with_rows(lambda row: row | {"answer": row["wrong"], "wrong": row["answer"]})
    (verdict,) = claim.judge(q.full_score > 0)
    for text in (
        message(lambda: claim.measure("knockout")),
        message(lambda: find_counterexample(claim)),
        ruling_of(verdict).entry().explanation[0],
    ):
        assert re.search(
            rf"{NAME}.*? the wrong one is ' \1' \(token \d\), and the model predicts ' \1'", text
        )
        assert "swapped?" in text


def test_with_no_tokenizer_the_tokens_are_numbers():
    model = tiny_model("gpt2")
    rows = random_rows()
    logits = [model(torch.tensor([row["clean"]])).logits[0, -1] for row in rows]
    rows = [{"clean": row["clean"], "answer": int(x.argmin())} for row, x in zip(rows, logits, strict=True)]
    text = message(lambda: Claim(model, Task(rows, bos=False), "0.0").measure("knockout"))
    sentences = [
        f'"{row["clean"]}" the answer is token {x.argmin()} and the model predicts token {x.argmax()}.'
        for row, x in zip(rows, logits, strict=True)
    ]
    assert sum(sentence in text for sentence in sentences) == 2
    assert "whole number" not in text
