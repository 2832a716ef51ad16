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

# (the words in the sequence, how many of them come again)
_LENGTHS, _HELD_OUT_LENGTHS = ((8, 5), (9, 6), (8, 4), (9, 5)), ((10, 6), (7, 4))


def induction(*, n: int = 64, held_out: int | None = None, seed: int = 0) -> Task:
    """Random one-token words, then their beginning again: the word that came next, against a later one.

    The position `cue` is where the prompt's last word first stood, and `target` is the answer after it,
    which is also the label. The corrupt prompt has other words in the first pass, so nothing repeats.
    Held-out prompts have other lengths and words; the related task has first names.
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
    # The rival is in the prompt too, so that merely favouring words already seen scores nothing.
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
