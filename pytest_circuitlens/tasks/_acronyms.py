"""Acronyms: predict the third letter of an acronym from the third word."""

import random
import string
from functools import partial
from typing import Any

from .._prompts.definition import Tokenise
from .._prompts.task import Task, built_in_task
from ._words import enough

_WORDS = """
Acorn Aisle Antler Attic Awning Badger Bison Bucket Beaver Bramble Burrow Cactus Cider Cobweb Comb Cradle
Cupboard Dahlia Ditch Dune Dagger Dimple Eel Easel Elbow Ember Fable Ferret Fennel Fiddle Flask Funnel Gable
Gander Gopher Gutter Gourd Hatchet Heron Hinge Hamper Hoof Husk Igloo Inlet Ivy Jackal Jigsaw Jumper Jute
Kettle Kiln Kayak Kennel Kite Ladle Lentil Lichen Locket Loom Lute Mallet Mantle Marmot Mitten Moth Mule
Napkin Nettle Nook Nectar Nozzle Oat Orchid Otter Oyster Oar Paddle Pebble Pewter Pigeon Pouch Puddle Raft
Radish Rake Rudder Rung Saddle Satchel Sieve Sleet Sorrel Tassel Thimble Trowel Tulip Twig Tusk Udder Urchin
Utensil Vial Vole Valise Vat Vellum Wafer Walrus Wicker Wren Wick Yarn Yoke Yam Yeast Zebra Zinc Zither
"""
_LABELS = 12  # few enough third letters that each has several prompts for a probe
_CANDIDATES = 4000


def acronyms(*, n: int = 64, held_out: int | None = None, seed: int = 0) -> Task:
    """Three-letter acronyms (García-Carrasco et al. 2024).

    After "The Kettle Gable Vial (KG", the model should prefer "V" to the other capitals. Each word's capital is a
    token, and so is each letter of the acronym. The corrupt prompt has other words and their acronym. The named
    positions `first`, `second` and `third` are the capitals, and the label is the answer. Held-out prompts have
    other words and another opening. The related task has square brackets.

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
    >>> tasks.acronyms(n=16)
    <Task 'acronyms': 16 prompts>
    """
    return built_in_task("acronyms", _wording, n, held_out, seed, brackets=partial(_wording, bracket="["))


def _wording(tokenise: Tokenise, *, bracket: str = "(") -> tuple[list[dict[str, Any]], dict[str, Any]]:
    def template(opening: str) -> dict[str, Any]:
        return {
            "clean": f"{opening} {{name.first}} {{name.second}} {{name.third}} {bracket}{{name.letters}}",
            "corrupt": f"{opening} {{name.other}} {bracket}{{name.other_letters}}",
            "answer": "{name.answer}",
            "wrong": "{name.wrong}",
            "label": "{name.answer}",
            "group": opening,
        }

    names = _names(tokenise)
    held_out = template("They founded the") | {"split": "test", "words": {"name": names[2::3]}}
    return [template("The"), held_out], {"name": [name for at, name in enumerate(names) if at % 3 != 2]}


def _names(tokenise: Tokenise) -> list[dict[str, Any]]:
    kind = "words that split into a capital and one more token"
    words = enough((w for w in _WORDS.split() if tokenise(f" {w}") == [f" {w[0]}", w[1:]]), 12, kind)
    rng = random.Random(0)  # fixed, since it builds the list that the task's seed draws from
    spelt: dict[str, bool] = {}
    by_answer: dict[str, list[list[str]]] = {}
    for _ in range(_CANDIDATES):
        name = rng.sample(words, 3)
        letters = _initials(name)
        if letters not in spelt:
            spelt[letters] = len(set(letters)) == 3 and tokenise(f"({letters}")[1:] == list(letters)
        if spelt[letters] and name not in by_answer.setdefault(letters[2], []):
            by_answer[letters[2]].append(name)
    commonest = sorted(by_answer.values(), key=len, reverse=True)[:_LABELS]
    names = [name for names in commonest for name in names[: len(commonest[-1])]]
    enough(commonest, 5, "last letters of acronyms that split into single letters")
    return [_entry(name, rng.choice([n for n in names if name[2][0] not in _initials(n)])) for name in names]


def _entry(name: list[str], other: list[str]) -> dict[str, Any]:
    return {
        **dict(zip(("first", "second", "third"), name, strict=True)),
        "letters": _initials(name)[:2],
        "answer": name[2][0],
        "wrong": [letter for letter in string.ascii_uppercase if letter != name[2][0]],
        "other": " ".join(other),
        "other_letters": _initials(other)[:2],
    }


def _initials(name: list[str]) -> str:
    return "".join(word[0] for word in name)
