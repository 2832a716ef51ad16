"""Small templates with the traits of published ones, against the tokenizer's own apply_chat_template."""

import pytest

from pytest_circuitlens import ClaimError, Task
from pytest_circuitlens._prompts.tokenising import resolve_task
from tests.prompts.chats import (
    ALL,
    ALWAYS_THINKS,
    ASKED,
    CHANNEL,
    EMPTY_THOUGHT,
    MAY_THINK,
    NO_SYSTEM,
    PLAIN,
    SPACED,
    said,
    template,
    words_for,
)


def ours(words, row, **options):
    """The tokens of the prompt and of its answer."""
    task = Task([{"clean": ASKED, "answer": "Mary"} | row], **{"chat": True} | options)
    (prompt,) = resolve_task(task, words).prompts
    return [*prompt.clean_ids, *prompt.answer_ids]


def theirs(words, *turns, **arguments):
    return words.tokenizer.apply_chat_template(said(*turns), continue_final_message=True, **arguments)[
        "input_ids"
    ]


@pytest.mark.parametrize("text", ALL)
@pytest.mark.parametrize(("prefill", "answer"), [("It was", " Mary"), ("It was\n\n", "Mary")])
def test_a_prefill_stands_where_the_template_puts_a_reply(text, prefill, answer):
    words = words_for(text)
    expected = theirs(words, ("user", ASKED), ("assistant", prefill + answer))
    assert ours(words, {"Prefill": prefill, "answer": answer}) == expected
    assert ours(words, {"clean": said(("user", ASKED), ("assistant", prefill)), "answer": answer}) == expected


@pytest.mark.parametrize("text", [PLAIN, CHANNEL, SPACED, EMPTY_THOUGHT])
def test_so_does_an_answer_with_no_prefill(text):
    words = words_for(text)
    expected = theirs(words, ("user", ASKED), ("assistant", "Mary"))
    assert ours(words, {}) == ours(words, {"answer": " Mary"}, add_space=True) == expected


def test_the_templates_space_goes_where_the_tokenizer_puts_it():
    words = words_for(SPACED, digits=True)
    for answer in ("Mary", " Mary", "7", " 7"):
        assert ours(words, {"answer": answer}) == theirs(
            words, ("user", ASKED), ("assistant", answer.strip())
        )


def test_the_templates_arguments_close_its_reasoning():
    words = words_for(MAY_THINK)
    expected = theirs(words, ("user", ASKED), ("assistant", "Mary"), enable_thinking=False)
    assert ours(words, {}, chat={"enable_thinking": False}) == expected


def test_what_only_a_new_turn_gets_is_kept():
    words = words_for(template(opening="<think></think>"))
    opened = words.tokenizer.apply_chat_template(said(("user", ASKED)), add_generation_prompt=True)
    assert ours(words, {})[:-1] == opened["input_ids"]


def test_a_rows_system_message_and_roles_by_other_names():
    words = words_for(PLAIN)
    expected = theirs(words, ("system", "Lie"), ("user", ASKED), ("assistant", "Mary"))
    for row in (
        {"system": "Lie"},
        {"System Prompt": "Lie"},
        {"clean": said(("System", "Lie"), ("human", ASKED))},
    ):
        assert ours(words, row, system="Be brief") == expected
    assert ours(words, {"system": "solar"}, system="Lie", own_columns=["system"]) == expected


def test_positions_hold_with_a_prefill():
    words = words_for(CHANNEL)
    row = {"clean": said(("Human", ASKED), ("AI", ASKED)), "answer": " Mary", "positions": {"verb": 5}}
    (prompt,) = resolve_task(Task([row], chat=True), words).prompts
    assert (
        words.tokenizer.decode(prompt.clean_ids[: prompt.named_tokens["verb"] + 1]) == "<s><|user|>John gave"
    )


@pytest.mark.parametrize(
    ("text", "row", "options", "message"),
    [
        (MAY_THINK, {}, {}, r"reasoning block.*chat=\{'enable_thinking': False\}, or each row a prefill"),
        (ALWAYS_THINKS, {}, {"chat": {"enable_thinking": False}}, r"reasoning\. Give each row a prefill"),
        (template("<plan></plan>", "<plan>"), {}, {}, "reasoning block"),
        (MAY_THINK, {}, {"chat": {"enable_thinkng": False}}, "Did you mean 'enable_thinking'"),
        (PLAIN, {}, {"chat": {"chat_template": "{{ 1 }}"}}, "no argument of a template"),
        (PLAIN, {}, {"chat": "yes"}, "true, false or the template's arguments"),
        (PLAIN, {"answer": " Mary"}, {}, "begins the assistant's turn.*add_space=True"),
        (PLAIN, {"prefill": "It was "}, {}, "ends in a space"),
        (NO_SYSTEM, {}, {"system": "Lie"}, "leaves out its system message"),
        (NO_SYSTEM, {"system": "Lie"}, {}, "leaves out its system message"),
        (NO_SYSTEM, {"clean": said(("tool", "a"), ("user", "b"))}, {}, "leaves out its tool message"),
        (NO_SYSTEM, {"clean": said(("narrator", "a"), ("user", "b"))}, {}, "no role 'narrator'"),
        (PLAIN, {"clean": said(("usr", "a"))}, {}, "no role 'usr'"),
        (PLAIN, {"clean": "<s>a"}, {}, "wrapped twice"),
        (PLAIN, {"clean": "<|user|>a"}, {}, "wrapped twice"),
        (
            "{% for m in messages %}[Q]{{ m.content }}[/Q]{% endfor %}",
            {"clean": "[Q]a[/Q]"},
            {},
            "wrapped twice",
        ),
        (PLAIN, {"clean": said(("user", "a"), ("assistant", "b")), "prefill": "c"}, {}, "Give only one"),
        (PLAIN, {"clean": said(("system", "a"), ("user", "b")), "system": "c"}, {}, "Give only one"),
    ],
)
def test_what_the_template_would_not_write_as_meant_is_refused(text, row, options, message):
    with pytest.raises(ClaimError, match=message):
        ours(words_for(text), row, **options)


def test_reasoning_that_is_asked_for_is_not_closed():
    words = words_for(EMPTY_THOUGHT)
    assert "think" in words.tokenizer.decode(ours(words, {}))
    assert "think" not in words.tokenizer.decode(ours(words, {}, chat={"enable_thinking": True}))


@pytest.mark.parametrize("column", ["corrupt_system", "prefill_corrupt", "corrupt_attention_mask"])
def test_a_column_for_the_corrupt_side_alone_is_refused(column):
    row = {"clean": ASKED, "corrupt": ASKED, "answer": "Mary", "system": "a", "prefill": "b", column: "c"}
    with pytest.raises(ClaimError, match=f"{column}.*alike"):
        Task([row], chat=True)
