"""Induction: continue a random sequence that has begun to repeat."""

from typing import Any

from .._prompts.definition import Tokenise
from .._prompts.task import Task, built_in_task
from ._words import NAMES, OTHER_NAMES, single_tokens

_FILLERS = """
river glass winter engine paper market yellow forest button silver garden window music island pocket cloud
bridge coffee stone mirror ladder thunder cotton signal valley pencil circle desert honey metal shadow wheel
"""
_TARGETS = "apple horse table ocean candle doctor castle sugar rocket flower hammer mountain"
_OTHER_FILLERS = """
summer basket copper planet letter tunnel orange jacket harbor finger carpet needle storm village bottle
feather motor salt temple wire camera field
"""
_OTHER_TARGETS = "tiger bread piano moon soldier lemon train knife"

# Each pair is the length of the sequence, and how many of its words are repeated.
_LENGTHS, _HELD_OUT_LENGTHS = ((8, 5), (9, 6), (8, 4), (9, 5)), ((10, 6), (7, 4))


def induction(*, n: int = 64, held_out: int | None = None, seed: int = 0) -> Task:
    """Induction: continue a sequence of random words that has begun to repeat.

    A prompt is 8 or 9 one-token nouns, followed by the first 4 to 6 of them again. The model should prefer the noun
    that came next to a later one. The corrupt prompt has other nouns in the first pass, so nothing repeats. The
    named position `cue` is where the prompt's last word first appeared, and `target` is the answer, just after it.
    The label is the answer. Held-out prompts have other lengths and words. The related task has first names.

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
    >>> tasks.induction(n=16)
    <Task 'induction': 16 prompts>
    """
    return built_in_task("induction", _of_nouns, n, held_out, seed, names=_of_names)


def _of_nouns(tokenise: Tokenise) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    others = {"split": "test", "words": _words(_OTHER_FILLERS, _OTHER_TARGETS, tokenise, at_least=18)}
    templates = [_template(*lengths) for lengths in _LENGTHS]
    templates += [_template(*lengths) | others for lengths in _HELD_OUT_LENGTHS]
    return templates, _words(_FILLERS, _TARGETS, tokenise, at_least=16)


def _of_names(tokenise: Tokenise) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    return [_template(7, 4), _template(7, 5)], _words(NAMES, OTHER_NAMES, tokenise, at_least=12)


def _words(fillers: str, targets: str, tokenise: Tokenise, *, at_least: int) -> dict[str, list[str]]:
    slots = ["cue", *(f"{kind}{index}" for kind in ("word", "other") for index in range(10))]
    return {
        **dict.fromkeys(slots, single_tokens(fillers, tokenise, at_least=at_least)),
        **dict.fromkeys(("target", "rival"), single_tokens(targets, tokenise, at_least=2)),
    }


def _template(length: int, repeated: int) -> dict[str, Any]:
    # The wrong answer is in the prompt too, so a model gains nothing by just favouring words that it has seen.
    sequence = [f"word{index}" for index in range(length)]
    sequence[repeated - 1 : repeated + 1] = ["cue", "target"]
    sequence[-1] = "rival"
    others = [f"other{index}" for index in range(length)]
    return {
        "clean": "".join(f" {{{slot}}}" for slot in sequence + sequence[:repeated]),
        "corrupt": "".join(f" {{{slot}}}" for slot in others + sequence[:repeated]),
        "answer": " {target}",
        "wrong": " {rival}",
        "label": "{target}",
        "group": f"{repeated} of {length}",
    }
