"""Choosing the words of a built-in task that suit the model's tokenizer."""

from collections.abc import Iterable
from typing import TypeVar

from .._errors import ClaimError
from .._prompts.definition import Tokenise

Word = TypeVar("Word")

NAMES = "Anna Ben Clara David Emma Frank Grace Henry Julia Kevin Lucy Martin Nancy Oscar Peter Rachel"
OTHER_NAMES = "Alan Carol Daniel Eric Helen Jacob Karen Linda Maria Robert Simon Susan Thomas Victor"


def single_tokens(words: str, tokenise: Tokenise, *, at_least: int) -> list[str]:
    """The words that are one token when they follow a space."""
    listed = words.split()
    kept = [word for word in listed if tokenise(f" {word}") == [f" {word}"]]
    return enough(kept, at_least, f"words such as ' {listed[0]}' that are one token each")


def enough(words: Iterable[Word], at_least: int, kind: str) -> list[Word]:
    """The words as a list. If there are too few, the error describes them as `kind`."""
    kept = list(words)
    if len(kept) < at_least:
        raise ClaimError(
            f"This built-in task needs {at_least} {kind}, and the model's tokenizer has {len(kept)} of its "
            "words in that form. Write the task for this tokenizer with Task.from_templates."
        )
    return kept
