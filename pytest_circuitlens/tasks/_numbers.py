"""Tasks on numbers, whose wording depends on whether the tokenizer splits numerals into digits."""

from functools import partial
from typing import Any

from .._prompts.definition import Tokenise
from .._prompts.task import Task, built_in_task
from ._words import NAMES, OTHER_NAMES, enough, single_tokens

_EVENTS = "war famine siege dynasty voyage feud truce revolt drought occupation"
_OTHER_EVENTS = "trial project plague journey partnership conflict"
_RECORDS = "files tickets pages entries rooms"

# <from> is the first number, and <to> is the first half of the second.
_SPANS = {
    "went on": "The {noun} went on from the year <from> to the year <to>",
    "began": "The {noun} began in the year <from> and ended in <to>",
}
_HELD_OUT_SPANS = {"continued": "The {noun} continued from <from> until the year <to>"}
_NUMBERED = {"numbered": "The {noun} are numbered from <from> up to <to>"}

_VERBS, _HELD_OUT_VERBS = ("got", "drew", "took", "has"), ("picked", "chose")
_NUMBER_WORDS = "one two three four five six seven eight nine ten eleven twelve"
_ORDINALS = ("first", "second", "third", "fourth")


def greater_than(*, n: int = 64, held_out: int | None = None, seed: int = 0) -> Task:
    """Comparing years (Hanna et al. 2023).

    After "The war began in the year 1732 and ended in 17", the model should prefer 33 to 99 to the other years. The
    score is `prob_diff`. If the tokenizer splits numbers into digits, the task asks for the decade alone: 4 to 9
    against 0 to 2. The corrupt prompt starts in 1701. The named position `start` is the first token of the start
    year, and the label is its decade. Held-out prompts have another sentence and other nouns. The related task has
    numbered pages and the like in place of years.

    Parameters
    ----------
    n : int, default=64
        The number of prompts, not counting held-out ones.
    held_out : int, optional
        The number of held-out prompts. The default is half of `n`.
    seed : int, default=0
        The seed for choosing the words.

    Returns
    -------
    Task

    Examples
    --------
    >>> from pytest_circuitlens import tasks
    >>> tasks.greater_than(n=16)
    <Task 'greater_than': 16 prompts>
    """
    return built_in_task("greater_than", _dated, n, held_out, seed, "prob_diff", numbered=_numbered)


def sequence_continuation(*, n: int = 64, held_out: int | None = None, seed: int = 0) -> Task:
    """Continuing a count.

    After "Anna got 3. Ben got 4. Clara got 5. David got 6. Emma got", the model should prefer " 7" to " 6". The
    corrupt prompt has random numerals. The named positions `first` to `fourth` are the numerals, and the label is
    the answer. Held-out prompts have other verbs and names. The related task has number words.

    Parameters
    ----------
    n : int, default=64
        The number of prompts, not counting held-out ones.
    held_out : int, optional
        The number of held-out prompts. The default is half of `n`.
    seed : int, default=0
        The seed for choosing the words.

    Returns
    -------
    Task

    Examples
    --------
    >>> from pytest_circuitlens import tasks
    >>> tasks.sequence_continuation(n=16)
    <Task 'sequence_continuation': 16 prompts>
    """
    in_words = partial(_counting, in_words=True)
    return built_in_task("sequence_continuation", _counting, n, held_out, seed, words=in_words)


def _dated(tokenise: Tokenise) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    others = {"split": "test", "words": {"noun": single_tokens(_OTHER_EVENTS, tokenise, at_least=1)}}
    templates = _spans(_SPANS) + [template | others for template in _spans(_HELD_OUT_SPANS)]
    return templates, {"noun": single_tokens(_EVENTS, tokenise, at_least=1), "year": _years(tokenise)}


def _numbered(tokenise: Tokenise) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    return _spans(_NUMBERED), {
        "noun": single_tokens(_RECORDS, tokenise, at_least=1),
        "year": _years(tokenise),
    }


def _spans(sentences: dict[str, str]) -> list[dict[str, Any]]:
    return [
        {
            "clean": sentence.replace("<from>", "{year.start}").replace("<to>", "{year.century}"),
            "corrupt": sentence.replace("<from>", "{year.earliest}").replace("<to>", "{year.century}"),
            "answer": "{year.later}",
            "wrong": "{year.earlier}",
            "label": "{year.decade}",
            "group": name,
        }
        for name, sentence in sentences.items()
    ]


def _years(tokenise: Tokenise) -> list[dict[str, Any]]:
    """The start years to use: those whose last two digits are one token, or all if each digit is a token."""
    by_digit = tokenise(" 1732")[-2:] == ["3", "2"]
    endings = [str(digit) for digit in range(10)] if by_digit else [f"{year:02}" for year in range(100)]
    years = []
    for century in map(str, range(11, 18)):
        natural = [
            year
            for year in range(1, 99)
            if by_digit or tokenise(f" {century}{year:02}") == [f" {century}", f"{year:02}"]
        ]
        # The corrupt prompt starts in the earliest year that is tokenised like the others, which is usually 01.
        if not natural or natural[0] >= 10:
            continue
        years += [
            {
                "start": f"{century}{year:02}",
                "earliest": f"{century}{natural[0]:02}",
                "century": century,
                "decade": year // 10,
                # The start's own decade has both earlier and later years, so its digit is neither right nor wrong.
                "later": endings[year // 10 + 1 :] if by_digit else endings[year + 1 :],
                "earlier": endings[: year // 10] if by_digit else endings[: year + 1],
            }
            for year in natural[1:]
            if not by_digit or 10 <= year < 90
        ]
    return enough(years, 20, "years that split as ' 17' and '32', or into digits")


def _counting(tokenise: Tokenise, *, in_words: bool = False) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    # Where the space before a digit is a token of its own, it ends the prompt and the digit is the answer.
    lone_space = not in_words and tokenise("a 7")[-2:] == [" ", "7"]
    if lone_space:
        numbers = list("123456789")
    else:
        listed = _NUMBER_WORDS if in_words else " ".join(map(str, range(1, 13)))
        numbers = single_tokens(listed, tokenise, at_least=12)
    runs = [
        dict(zip((*_ORDINALS, "next"), numbers[start : start + 5], strict=True))
        for start in range(len(numbers) - 4)
    ]
    ending, lead = (" ", "") if lone_space else ("", " ")

    def template(verb: str) -> dict[str, Any]:
        def prompt(slots: list[str]) -> str:
            sentences = [f"{{name{index}}} {verb} {{{slot}}}." for index, slot in enumerate(slots)]
            return f"{' '.join(sentences)} {{name4}} {verb}{ending}"

        return {
            "clean": prompt([f"run.{ordinal}" for ordinal in _ORDINALS]),
            "corrupt": prompt([f"random{index}" for index in range(4)]),
            "answer": lead + "{run.next}",
            "wrong": lead + "{run.fourth}",
            "label": "{run.next}",
            "group": verb,
        }

    others = {"split": "test", "words": _speakers(OTHER_NAMES, tokenise)}
    templates = [*map(template, _VERBS), *(template(verb) | others for verb in _HELD_OUT_VERBS)]
    return templates, {"run": runs, **{f"random{i}": numbers for i in range(4)}, **_speakers(NAMES, tokenise)}


def _speakers(names: str, tokenise: Tokenise) -> dict[str, list[str]]:
    # The first name has no space before it, and has to be one token that way too.
    kept = (name for name in single_tokens(names, tokenise, at_least=5) if len(tokenise(name)) == 1)
    return dict.fromkeys((f"name{i}" for i in range(5)), enough(kept, 5, "names that are one token each"))
