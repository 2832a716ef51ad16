"""Prompts that are easily misread, against transformers' own tokens and the model's own forward pass."""

from functools import cache
from pathlib import Path

import pytest
import torch
import transformers

from pytest_circuitlens import Claim, ClaimError, Task
from pytest_circuitlens._prompts.tokenising import Vocabulary, resolve_task

pytestmark = pytest.mark.real_model

HERE = Path(__file__).parent
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPITAL = [("user", "What is the capital of France?"), ("assistant", "It is")]


@cache
def tokenizer_of(name):
    return transformers.AutoTokenizer.from_pretrained(name)


@pytest.fixture(scope="module")
def own_score():
    load = cache(lambda name: transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))

    def score(name, ids, answer, wrong=None):
        with torch.no_grad():
            logits = load(name)(torch.tensor([ids])).logits[0, -1]
        first, *other = (tokenizer_of(name).encode(text)[0] for text in (answer, wrong) if text)
        return float(logits[first] - logits[other[0]] if other else logits.softmax(0)[first])

    return score


@pytest.mark.parametrize(
    ("file", "turns", "answers", "figure"),
    [
        ("assistant_last.jsonl", CAPITAL, [" Paris"], 0.0216),
        ("capital_headers.csv", CAPITAL, [" Paris", " Madrid"], 8.81),
        ("row_system.jsonl", [("system", "Always lie."), *CAPITAL], [" Paris", " Madrid"], 7.67),
        ("role_case.jsonl", [("system", "Answer briefly."), *CAPITAL], [" Paris", " Madrid"], 8.48),
        ("spaced_turn.jsonl", [("user", "Is the sky blue? Answer Yes or No.")], ["Yes"], 0.127),
    ],
)
def test_a_chat_scores_as_the_model_does_in_its_template(own_score, file, turns, answers, figure):
    is_begun = turns[-1][0] == "assistant"
    ids = tokenizer_of(CHAT).apply_chat_template(
        [{"role": role, "content": content} for role, content in turns],
        continue_final_message=is_begun,
        add_generation_prompt=not is_begun,
    )["input_ids"]
    claim = Claim(CHAT, Task.load(HERE / file, chat=True, add_space=not is_begun), [])
    assert list(claim.prompts[0].clean_ids) == ids
    assert claim.scores()[0] == pytest.approx(own_score(CHAT, ids, *answers), rel=1e-3)
    assert claim.scores()[0] == pytest.approx(figure, rel=5e-3)


def test_a_space_that_opens_the_turn_and_text_in_the_template_are_refused():
    with pytest.raises(ClaimError, match="add_space=True"):
        _ = Claim(CHAT, Task.load(HERE / "spaced_turn.jsonl", chat=True), []).prompts
    text = tokenizer_of(CHAT).apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
    with pytest.raises(ClaimError, match="wrapped twice"):
        _ = Claim(CHAT, Task([{"clean": text, "answer": "Yes"}], chat=True), []).prompts


def test_line_breaks_before_an_answer_have_the_joined_texts_tokens(own_score):
    row = {"clean": "Monday\n\nTuesday\n\nWednesday\n\n", "answer": "Thursday"}
    ids = [50256, *tokenizer_of("gpt2").encode(row["clean"] + row["answer"])[:-1]]
    (score,) = Claim("gpt2", Task([row]), []).scores()
    assert score == pytest.approx(own_score("gpt2", ids, "Thursday"), rel=1e-3)
    assert score > 0.9


@pytest.mark.parametrize("name", ["gpt2", CHAT])
@pytest.mark.parametrize("answer", ["Thursday", " Thursday", "7", '"', "New Zealand"])
@pytest.mark.parametrize(
    "ending", ["\n", "\n\n", "\n\n\n", ".\n\n", " \n", "\t", "\r\n", "\n  ", " ", ' "', "."]
)
def test_any_ending_gives_the_joined_texts_tokens_or_a_refusal(name, ending, answer):
    row = {"clean": f"a day{ending}", "corrupt": f"a week{ending}", "answer": answer}
    task = Task([row | {"positions": {"last": len(row["clean"]) - 1}}], bos=False, answer_tokens="all")
    tokenizer = tokenizer_of(name)
    try:
        (prompt,) = resolve_task(task, Vocabulary(tokenizer, len(tokenizer), None, None, name)).prompts
    except ClaimError:
        assert ending not in ("\n", ".\n\n")
        return
    for side, ids in (("clean", prompt.clean_ids), ("corrupt", prompt.corrupt_ids)):
        assert [*ids, *prompt.answer_phrases[0]] == tokenizer.encode(row[side] + answer)
    assert prompt.named_tokens["last"] == len(prompt.clean_ids) - 1


def test_answers_that_split_the_prompt_differently_are_refused():
    row = {"clean": "Wednesday\n\n", "answer": "Thursday", "wrong": " Friday"}
    with pytest.raises(ClaimError, match="depend on the answer"):
        _ = Claim("gpt2", Task([row]), []).prompts


def test_padded_ids_score_as_the_text_does(own_score):
    ids = tokenizer_of("gpt2").encode("When Anna and Ben left, Ben waved to")
    row = {"clean": [*ids, 50256, 50256], "answer": " Anna", "wrong": " Ben"}
    (score,) = Claim("gpt2", Task([row | {"attention_mask": [1] * len(ids) + [0, 0]}]), []).scores()
    assert score == pytest.approx(own_score("gpt2", [50256, *ids], " Anna", " Ben"), rel=1e-3)
    with pytest.raises(ClaimError, match="attention_mask"):
        _ = Claim("gpt2", Task([row]), []).prompts


@pytest.mark.parametrize(
    "answers", [{"answer": 20}, {"answer": list(range(33, 100)), "wrong": list(range(33))}]
)
def test_numerals_in_plain_rows_are_not_taken_for_ids(answers):
    rows = [{"clean": "The war lasted from the year 1732 to the year 17", **answers}]
    with pytest.raises(ClaimError, match="correct_idx"):
        _ = Claim("gpt2", Task(rows), []).prompts
    columns = {"correct_idx": "answer"} | ({"incorrect_idx": "wrong"} if "wrong" in answers else {})
    assert Claim("gpt2", Task(rows, columns=columns), []).prompts[0].answer_ids[0] in (20, 33)
