"""Indirect object identification: name the one of two people who has not been named twice."""

from typing import Any

from .._prompts.definition import Tokenise
from .._prompts.task import Task, built_in_task
from ._words import NAMES, OTHER_NAMES, single_tokens

_PLACES = "park school beach hotel airport farm theater cafe"
_THINGS = "book letter ticket map ring bottle coat ball"
_JOBS = "farmer lawyer pilot artist soldier judge student banker sailor clerk"

# <1> and <2> are the two people, and <3> is the one who acts.
_SENTENCES = {
    "got to": "When <1> and <2> got to the {place}, <3> gave a {thing} to",
    "walked": "As <1> and <2> walked through the {place}, <3> passed a {thing} to",
    "stopped": "After <1> and <2> stopped at the {place}, <3> offered a {thing} to",
    "sat": "While <1> and <2> sat in the {place}, <3> showed a {thing} to",
}
_HELD_OUT = {
    "visited": "Before <1> and <2> visited the {place}, <3> sent a {thing} to",
    "worked": "Since <1> and <2> worked at the {place}, <3> lent a {thing} to",
}
_WITH_JOBS = {
    "got to": "When the <1> and the <2> got to the {place}, the <3> gave a {thing} to the",
    "left": "As the <1> and the <2> left the {place}, the <3> passed a {thing} to the",
}


def ioi(*, n: int = 64, held_out: int | None = None, seed: int = 0) -> Task:
    """Indirect object identification (Wang et al. 2022).

    After "When Anna and Ben got to the park, Ben gave a book to", the model should prefer " Anna" to " Ben". The
    corrupt prompt has three other names. The named positions are `IO`, `S1` and `S2`, and the label is the answer's
    name. Held-out prompts have other sentences and names. The related task has jobs in place of names.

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
    >>> tasks.ioi(n=16)
    <Task 'ioi': 16 prompts>
    """
    return built_in_task("ioi", _with_names, n, held_out, seed, jobs=_with_jobs)


def copy_suppression(*, n: int = 64, held_out: int | None = None, seed: int = 0) -> Task:
    """The prompts of `ioi`, for claims about copy suppression (McDougall et al. 2023).

    A head that suppresses copying works against the answer on these prompts, so ablating it raises the score.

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
    >>> tasks.copy_suppression(n=16)
    <Task 'copy_suppression': 16 prompts>
    """
    return built_in_task("copy_suppression", _with_names, n, held_out, seed, jobs=_with_jobs)


def _with_names(tokenise: Tokenise) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    others = {"split": "test", "words": _people(OTHER_NAMES, tokenise)}
    held_out = [template | others for template in _templates(_HELD_OUT)]
    return _templates(_SENTENCES) + held_out, _people(NAMES, tokenise) | _setting(tokenise)


def _with_jobs(tokenise: Tokenise) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    return _templates(_WITH_JOBS), _people(_JOBS, tokenise) | _setting(tokenise)


def _people(words: str, tokenise: Tokenise) -> dict[str, Any]:
    return dict.fromkeys(("IO", "S1", "A", "B", "C"), single_tokens(words, tokenise, at_least=5)) | {
        "S2": "S1"
    }


def _setting(tokenise: Tokenise) -> dict[str, Any]:
    return {
        "place": single_tokens(_PLACES, tokenise, at_least=1),
        "thing": single_tokens(_THINGS, tokenise, at_least=1),
    }


def _templates(sentences: dict[str, str]) -> list[dict[str, Any]]:
    return [
        {
            "clean": _cast(sentence, *pair, "S2"),
            "corrupt": _cast(sentence, "A", "B", "C"),
            "answer": " {IO}",
            "wrong": " {S1}",
            "label": "{IO}",
            "group": f"{name}, {order}",
        }
        for name, sentence in sentences.items()
        for order, pair in (("ABBA", ("IO", "S1")), ("BABA", ("S1", "IO")))
    ]


def _cast(sentence: str, *slots: str) -> str:
    for number, slot in enumerate(slots, 1):
        sentence = sentence.replace(f"<{number}>", f"{{{slot}}}")
    return sentence
