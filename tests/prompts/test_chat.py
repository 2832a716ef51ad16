"""Chat tasks, against the tokenizer's own apply_chat_template."""

import pytest
import transformers

from pytest_circuitlens import Claim, ClaimError, Task
from pytest_circuitlens._claim_file import read_claim_file
from pytest_circuitlens._prompts.chat import Chat
from tests.models import planted_model, planted_tokenizer

TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}"
    "{{ {'system': 'please', 'user': 'ask', 'assistant': 'tell'}[m.role] }} {{ m.content | trim }} then {% endfor %}"
    "{% if add_generation_prompt %}tell{% endif %}"
)
ROW = {"clean": "ask Ann of art", "corrupt": "ask Bob of art", "answer": " Ann", "wrong": " Bob"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tokenizer, path = planted_tokenizer(), tmp_path_factory.mktemp("chat") / "model"
    tokenizer.chat_template = TEMPLATE
    for part in (tokenizer, planted_model()):
        part.save_pretrained(path)
    return path


def own_ids(folder, *messages, prefill=""):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    conversation = [{"role": role, "content": content} for role, content in messages]
    ids = tokenizer.apply_chat_template(conversation, add_generation_prompt=True)["input_ids"]
    return (*ids, *tokenizer(prefill, add_special_tokens=False).input_ids) if prefill else tuple(ids)


def test_the_template_wraps_both_prompts_and_adds_no_start_token(folder):
    (prompt,) = Claim(folder, Task([ROW | {"prefill": " thank"}], chat=True, system="greet"), []).prompts
    assert prompt.clean_ids == own_ids(folder, ("system", "greet"), ("user", ROW["clean"]), prefill=" thank")
    assert prompt.corrupt_ids == own_ids(
        folder, ("system", "greet"), ("user", ROW["corrupt"]), prefill=" thank"
    )
    assert prompt.clean == ROW["clean"]


def test_positions_count_the_users_own_text_although_the_template_trims_and_repeats_it(folder):
    turns = [("user", "ask Ann"), ("assistant", "Ann"), ("user", "  ask Ann")]
    row = {"clean": [{"role": r, "content": c} for r, c in turns], "answer": " Ann", "positions": {"name": 6}}
    (prompt,) = Claim(folder, Task([row], chat=True), []).prompts
    assert prompt.clean_ids == own_ids(folder, *turns)
    assert prompt.named_tokens == {"name": len(prompt.clean_ids) - 3}


def test_a_chat_claim_is_saved_and_read_back(folder):
    claim = Claim(folder, Task([ROW | {"prefill": " thank"}], chat=True, system="greet"), ["0.1"])
    claim.save(path := folder.parent / "chat.claim.toml")
    assert Claim(**read_claim_file(path).arguments).prompts == claim.prompts


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"clean": [{"role": "user", "content": "ask"}]}, {}, "Give the task chat=True"),
        ({"clean": [{"role": "user"}]}, {"chat": True}, "a role and content"),
        ({"clean": [{"role": "tool", "content": "ask"}]}, {"chat": True}, "no tools"),
        ({"clean": [3, 4]}, {"chat": True}, "cannot wrap"),
        ({"clean": "ask", "prefill": 3}, {"chat": True}, "its prefill is 3"),
        ({"clean": "ask"}, {"system": "greet"}, "needs chat=True"),
    ],
)
def test_a_bad_row_is_refused(folder, row, options, message):
    with pytest.raises(ClaimError, match=message):
        _ = Claim(folder, Task([row | {"answer": " Ann"}], **options), []).prompts


def test_a_tokenizer_with_no_template_is_refused(planted_folder):
    with pytest.raises(ClaimError, match="has no chat template"):
        _ = Claim(planted_folder, Task([ROW], chat=True), []).prompts


def test_a_template_that_writes_the_date_gives_the_same_prompt_every_day():
    tokenizer = planted_tokenizer()
    tokenizer.chat_template = "{{ strftime_now('%d %b %Y') }}: {{ messages[-1].content }}"
    assert Chat(tokenizer, {}, "").turn("ask", None, None).text == "01 Jan 2025: ask"


def test_a_prompt_is_known_by_its_text_and_prefill_however_it_is_written(folder):
    message = {"clean": [{"role": "user", "content": ROW["clean"]}]}
    rows = [ROW, ROW | message, ROW | {"prefill": " thank"}]
    text, listed, prefilled = (p.identity for p in Claim(folder, Task(rows, chat=True), []).prompts)
    assert text == listed != prefilled
