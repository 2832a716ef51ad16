"""Subject-verb agreement and reflexive anaphora, in the sentence forms of Marvin and Linzen 2018."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

from .._errors import ClaimError
from .._prompts.task import Task
from .._spec.method import check_choice, checked_seed, whole_number

# Every noun's plural and every verb's singular adds an s. No noun is marked for gender.
_SUBJECTS = "doctor lawyer painter singer student driver soldier editor player scientist"
_OTHER_NOUNS = "banker neighbor reporter visitor worker owner writer leader tourist engineer"
_VERBS = "trust help follow know meet call thank respect visit remember"
_PREPOSITIONS = "near,beside,behind,with,opposite,next to,close to,ahead of,in front of,across from"
_PAST_VERBS = "blamed praised introduced defended taught described surprised protected cut reminded"
_NOUN_ENDINGS, _VERB_ENDINGS = {"singular": "", "plural": "s"}, {"singular": "s", "plural": ""}


class _Prefix(NamedTuple):
    group: str
    before: str  # the words before the subject
    subject: str
    after: str
    number: str
    distractor: str  # whether the other noun is singular or plural


def agreement(*, n: int = 2000, held_out: int = 1000, seed: int = 0) -> Task:
    """Subject-verb agreement, for circuit probing, in the sentence forms of Marvin and Linzen 2018.

    After "the doctor near the bankers", the model should prefer " is" to " are". The field `label` is the subject's
    number and `distractor` is the other noun's, each "singular" or "plural". The named position is `subject`. The
    prompts have no start token and no corrupt prompt.

    Parameters
    ----------
    n : int, default=2000
        The number of prompts, not counting held-out ones.
    held_out : int, default=1000
        The number of held-out prompts. Together with `n`, it can be at most 8,000.
    seed : int, default=0
        The seed for choosing the prompts.

    Returns
    -------
    Task

    Examples
    --------
    >>> from pytest_circuitlens import tasks
    >>> tasks.agreement(n=16, held_out=8)
    <Task 'agreement': 16 prompts>
    """
    phrases = [f" {preposition} the {{noun}}" for preposition in _PREPOSITIONS.split(",")]
    prefixes = [*_relative_clauses([""]), *_prefixes("prepositional phrase", "the ", phrases)]
    return _task("agreement", prefixes, (" is", " are"), n, held_out, seed)


def reflexives(*, pronoun: str = "himself", n: int = 2000, held_out: int = 1000, seed: int = 0) -> Task:
    """Reflexive pronouns, for circuit probing, in the sentence forms of Marvin and Linzen 2018.

    After "the bankers said the doctor blamed", the model should prefer " himself" to " themselves". The fields and
    the position are those of `agreement`. Ten in eleven prompts have a relative clause, since that form has one
    more word to vary.

    Parameters
    ----------
    pronoun : {"himself", "herself"}, default="himself"
        The singular pronoun.
    n : int, default=2000
        The number of prompts, not counting held-out ones.
    held_out : int, default=1000
        The number of held-out prompts. Together with `n`, it can be at most 44,000.
    seed : int, default=0
        The seed for choosing the prompts.

    Returns
    -------
    Task

    Examples
    --------
    >>> from pytest_circuitlens import tasks
    >>> tasks.reflexives(pronoun="herself", n=16, held_out=8)
    <Task 'reflexives_herself': 16 prompts>
    """
    check_choice("pronoun", pronoun, ("himself", "herself"))
    endings = [f" {verb}" for verb in _PAST_VERBS.split()]
    prefixes = [*_relative_clauses(endings), *_prefixes("complement", "the {noun} said the ", endings)]
    return _task(f"reflexives_{pronoun}", prefixes, (f" {pronoun}", " themselves"), n, held_out, seed)


def _relative_clauses(endings: list[str]) -> Iterator[_Prefix]:
    clauses = [f" that the {{noun}} {verb}{{s}}{ending}" for verb in _VERBS.split() for ending in endings]
    return _prefixes("relative clause", "the ", clauses)


def _prefixes(group: str, before: str, afters: list[str]) -> Iterator[_Prefix]:
    """Every subject with every other {noun}, each singular and plural. {s} ends a verb that agrees with {noun}."""
    words = itertools.product(_SUBJECTS.split(), _NOUN_ENDINGS, _OTHER_NOUNS.split(), _NOUN_ENDINGS, afters)
    for stem, number, noun, distractor, after in words:
        subject = stem + _NOUN_ENDINGS[number]
        slots = {"noun": noun + _NOUN_ENDINGS[distractor], "s": _VERB_ENDINGS[distractor]}
        yield _Prefix(group, before.format_map(slots), subject, after.format_map(slots), number, distractor)


def _task(
    name: str, prefixes: list[_Prefix], answers: tuple[str, str], n: int, held_out: int, seed: int
) -> Task:
    """Sample the prefixes, stratified so that each sentence form and each pair of numbers keeps its share."""
    n, held_out = whole_number("n", n, 1, len(prefixes)), whole_number("held_out", held_out, 0, len(prefixes))
    rng = random.Random(checked_seed(seed))
    piles: dict[tuple[str, str, str], list[_Prefix]] = {}
    for prefix in prefixes:
        piles.setdefault((prefix.group, prefix.distractor, prefix.number), []).append(prefix)
    shuffled = [rng.sample(pile, len(pile)) for pile in piles.values()]
    turns = {prefix: (index + 0.5) / len(pile) for pile in shuffled for index, prefix in enumerate(pile)}
    dealt = sorted(turns, key=turns.__getitem__)
    if n + held_out > len(dealt):
        raise ClaimError(
            f"The task {name!r} has {len(dealt):,} distinct prompts, and n + held_out is {n + held_out:,}. "
            "Ask for fewer."
        )
    rows = [_row(prefix, answers) for prefix in dealt[held_out : held_out + n]]
    rows += [_row(prefix, answers) | {"split": "test"} for prefix in dealt[:held_out]]
    return Task(rows, name=name, bos=False)


def _row(prefix: _Prefix, answers: tuple[str, str]) -> dict[str, Any]:
    answer, wrong = answers if prefix.number == "singular" else answers[::-1]
    return {
        "clean": prefix.before + prefix.subject + prefix.after,
        "answer": answer,
        "wrong": wrong,
        "label": prefix.number,
        "distractor": prefix.distractor,
        "group": prefix.group,
        "positions": {"subject": len(prefix.before)},
    }
