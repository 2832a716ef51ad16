"""Ids that a tokenizer padded, or began with its start token."""

import copy
from dataclasses import replace

import pytest

from pytest_circuitlens import ClaimError, Task
from pytest_circuitlens._prompts.tokenising import resolve_task
from tests.small_tokenizers import START, vocabulary

SHORT, OTHER, LONG = "John gave a drink to", "Mary gave a drink to", "When Mary and John went to the store"


@pytest.fixture(params=[(side, pad) for side in ("left", "right") for pad in (START, "<unk>")], ids=str)
def words(request):
    tokenizer = copy.deepcopy(vocabulary().tokenizer)
    tokenizer.padding_side, tokenizer.pad_token = request.param
    return replace(vocabulary(), tokenizer=tokenizer)


def resolved(words, row, **options):
    return resolve_task(Task([{"answer": " Mary"} | row], **options), words).prompts[0]


@pytest.mark.parametrize("bos", [True, False])
def test_a_mask_takes_the_padding_off(words, bos):
    batch = words.tokenizer([SHORT, OTHER, LONG], padding=True, return_tensors="pt")
    (clean, corrupt, _), mask = batch.input_ids, batch.attention_mask[0]
    row = {
        "clean": clean,
        "corrupt": corrupt,
        "Attention Mask": mask,
        "positions": {"verb": mask.argmax() + 1},
    }
    found = resolved(words, row, bos=bos)
    plain = resolved(words, {"clean": SHORT, "corrupt": OTHER, "positions": {"verb": 5}}, bos=bos)
    assert replace(found, fields={}) == replace(plain, fields={})
    assert resolved(words, dict(found.fields), bos=bos) == found


def test_padding_with_no_mask_is_refused_unless_a_mask_of_ones_says_to_read_it(words):
    ids = words.tokenizer([SHORT, LONG], padding=True).input_ids[0]
    with pytest.raises(ClaimError, match=r"in padding.*attention_mask"):
        resolved(words, {"clean": ids}, bos=False)
    assert list(resolved(words, {"clean": ids, "attention_mask": [1] * len(ids)}, bos=False).clean_ids) == ids


@pytest.mark.parametrize("corrupt", ["John gave to", "John gave a drink to Mary"])
def test_padding_does_not_hide_a_corrupt_prompt_of_another_length(words, corrupt):
    batch = words.tokenizer([SHORT, corrupt, LONG], padding=True)
    row = {
        "clean": batch.input_ids[0],
        "corrupt": batch.input_ids[1],
        "attention_mask": batch.attention_mask[0],
    }
    with pytest.raises(ClaimError, match="not padded as the clean one is"):
        resolved(words, row)


@pytest.mark.parametrize("mask", [[1, 0, 1], [1, 1], [0, 0, 0], "111", [1, 2, 1]])
def test_a_mask_must_fit(mask):
    with pytest.raises(ClaimError, match="its attention_mask is"):
        Task([{"clean": [4, 5, 6], "attention_mask": mask}])


def test_an_answer_has_no_start_token_and_no_padding(words):
    padded = words.tokenizer([" Mary", LONG], padding=True).input_ids[0]
    started = vocabulary(adds_start=True).tokenizer(" Mary").input_ids
    for answer in (started, [started], f"{START} Mary", *[padded] * (padded[0] != 1)):
        with pytest.raises(ClaimError, match=r"add_special_tokens=False|padding=False"):
            resolved(words, {"clean": SHORT, "answer": answer}, answer_tokens="all")
