import json
from collections import Counter
from functools import cache
from pathlib import Path

import pytest

from pytest_circuitlens import Circuit, ClaimError, circuits, tasks
from pytest_circuitlens._parts.shape import Shape
from pytest_circuitlens._prompts.tokenising import Vocabulary, resolve_task
from pytest_circuitlens._spec.circuit import part_set
from pytest_circuitlens._spec.prompt import token_index
from pytest_circuitlens._study.fitting import fitted_to_shape
from tests import small_tokenizers

MODELS = ["gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M"]


@cache
def vocabulary(model):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    return Vocabulary(tokenizer, len(tokenizer), 1024, tokenizer.bos_token_id, model)


def resolved(name, model="gpt2"):
    return resolve_task(getattr(tasks, name)(), vocabulary(model))


def token(prompt, position, model="gpt2"):
    return vocabulary(model).tokenizer.decode(prompt.clean_ids[prompt.named_tokens[position]])


@pytest.mark.real_model
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("name", circuits.__all__)
def test_each_task_has_all_that_the_protocols_need(name, model):
    found = resolved(name, model)
    related = resolve_task(getattr(tasks, name)().related[0], vocabulary(model)).prompts
    assert (len(found.prompts), len(found.held_out), len(related), found.dropped) == (64, 32, 32, 0)
    assert len({prompt.clean for prompt in found.prompts + found.held_out}) == 96
    assert {prompt.group for prompt in found.prompts}.isdisjoint(prompt.group for prompt in found.held_out)
    assert (
        sum(count for count in Counter(prompt.label for prompt in found.prompts).values() if count >= 3) > 56
    )
    members = part_set(fitted_to_shape(part_set(getattr(circuits, name)()), Shape(12, 12), "gpt2")).members
    for prompts in (found.prompts, found.held_out, related):
        assert len({(prompt.group, len(prompt.clean_ids)) for prompt in prompts}) <= len(prompts) / 8
        for prompt in prompts:
            assert prompt.corrupt_ids != prompt.clean_ids
            assert all(token_index(prompt, member.position) for member in members if member.position)


@pytest.mark.real_model
def test_ioi_has_both_orders_and_unrelated_names():
    found = resolved("ioi")
    assert sum(p.named_tokens["IO"] < p.named_tokens["S1"] for p in found.prompts) == 32
    assert {p.answer for p in found.prompts}.isdisjoint(p.answer for p in found.held_out)
    for prompt in found.prompts + found.held_out:
        assert [token(prompt, at) for at in ("IO", "S1", "S2")] == [prompt.answer, prompt.wrong, prompt.wrong]
        assert len(set(prompt.corrupt_ids) - set(prompt.clean_ids)) == 3


@pytest.mark.real_model
@pytest.mark.parametrize(("model", "digits"), [(MODELS[0], 2), (MODELS[2], 1)])
def test_greater_than_answers_are_the_later_years(model, digits):
    for prompt in resolved("greater_than", model).prompts:
        start = prompt.clean[prompt.positions["start"] + 2 :][:digits]
        assert min(prompt.answer) > start >= max(prompt.wrong)
        assert len(prompt.answer_ids + prompt.wrong_ids) == (100 if digits == 2 else 9)


@pytest.mark.real_model
def test_the_answers_of_the_other_tasks_follow_their_rules():
    for prompt in resolved("acronyms").prompts:
        assert token(prompt, "third") == f" {prompt.answer}"
        assert prompt.clean.endswith(token(prompt, "first")[1] + token(prompt, "second")[1])
    for prompt in resolved("sequence_continuation").prompts:
        assert int(prompt.answer) == int(token(prompt, "fourth")) + 1 == int(token(prompt, "first")) + 4
    for prompt in resolved("induction").prompts:
        assert (prompt.clean_ids[prompt.clean_ids.index(prompt.clean_ids[-1]) + 1],) == prompt.answer_ids
        assert len(set(prompt.corrupt_ids)) == len(prompt.corrupt_ids)


def test_a_tokenizer_without_the_words_or_none_at_all_is_refused():
    with pytest.raises(ClaimError, match=r"needs 5 words.*from_templates"):
        resolve_task(tasks.ioi(), small_tokenizers.vocabulary())
    with pytest.raises(ClaimError, match="has no tokenizer"):
        resolve_task(tasks.ioi(), Vocabulary(None, 10, 10, None, "the toy"))


@pytest.mark.parametrize("name", ["ioi", "greater_than"])
def test_the_published_circuits_match_the_reference(name):
    cases = json.loads((Path(__file__).parents[1] / "reference/expected.json").read_text())["cases"]
    assert getattr(circuits, name)() == Circuit(cases[name]["circuit"])
