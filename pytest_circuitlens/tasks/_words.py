"""Choosing, from a built-in task's words, those that suit the tokenizer in use."""

from collections.abc import Iterable
from typing import TypeVar

from .._errors import ClaimError
from .._prompts.definition import Tokenise

Word = TypeVar("Word")

NAMES = "Anna Ben Clara David Emma Frank Grace Henry Julia Kevin Lucy Martin Nancy Oscar Peter Rachel"
OTHER_NAMES = "Alan Carol Daniel Eric Helen Jacob Karen Linda Maria Robert Simon Susan Thomas Victor"


def single_tokens(words: str, tokenise: Tokenise, *, at_least: int) -> list[str]:
    """Those of the words that are one token after a space."""
    listed = words.split()
    kept = [word for word in listed if tokenise(f" {word}") == [f" {word}"]]
    return enough(kept, at_least, f"words such as ' {listed[0]}' that are one token each")


def enough(words: Iterable[Word], at_least: int, kind: str) -> list[Word]:
    kept = list(words)
    if len(kept) < at_least:
        raise ClaimError(
            f"This built-in task needs {at_least} {kind}, and the model's tokenizer has {len(kept)} of its "
            "words in that form. Write the task for this tokenizer with Task.from_templates."
        )
    return kept
