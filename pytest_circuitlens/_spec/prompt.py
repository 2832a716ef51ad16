"""Prompt: one row of a task, tokenised for a particular model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from .._digest import digest
from .._errors import brief
from .._parts.position import Position

OPTIONAL_FIELDS = ("answer", "corrupt", "wrong", "group", "split", "label", "positions")


@dataclass(frozen=True, repr=False)
class Prompt:
    """One row of a task with its tokens, as `claim.prompts` gives it.

    The row's fields can be read as attributes or by key, as in `prompt.answer` and `prompt["answer"]`.

    Attributes
    ----------
    fields : mapping
        The row as it was given.
    clean_ids : tuple of int
        The clean prompt's tokens, with the start token if the task adds one.
    corrupt_ids : tuple of int or None
        The corrupt prompt's tokens.
    answer_ids, wrong_ids : tuple of int
        The first token of each answer, and of each wrong answer. They are empty if the row has none.
    named_tokens : mapping
        The index in `clean_ids` of each named position.
    start_tokens : int
        1 if `clean_ids` begins with a start token, and otherwise 0.
    answer_phrases, wrong_phrases : tuple of tuple of int
        With `answer_tokens="all"`, every token of each answer and of each wrong answer.
    continued : int
        How many of the last tokens belong to an answer. It is 0 for a task's own prompts.
    spelt : str or None
        For a prompt that was given as token ids, the text that has those tokens.

    Examples
    --------
    >>> from pytest_circuitlens import Claim
    >>> prompt = Claim(model, task, circuit).prompts[0]
    >>> prompt.clean, prompt.answer
    ('ask Hal about golf then thank', ' Hal')
    >>> prompt.clean_ids
    (0, 26, 9, 30, 24, 32, 33)
    """

    fields: Mapping[str, Any]
    clean_ids: tuple[int, ...]
    corrupt_ids: tuple[int, ...] | None
    answer_ids: tuple[int, ...]
    wrong_ids: tuple[int, ...]
    named_tokens: Mapping[str, int]
    start_tokens: int = 0
    answer_phrases: tuple[tuple[int, ...], ...] = ()
    wrong_phrases: tuple[tuple[int, ...], ...] = ()
    continued: int = 0
    spelt: str | None = field(default=None, compare=False)

    def __getattr__(self, name: str) -> Any:
        fields = self.__dict__.get("fields", {})
        if name in fields or name in OPTIONAL_FIELDS:
            return fields.get(name)
        raise AttributeError(f"The prompt has no field {name!r}. It has: {', '.join(map(str, fields))}.")

    def __getitem__(self, name: str) -> Any:
        return self.fields[name]

    def __hash__(self) -> int:
        return hash((self.clean_ids, self.corrupt_ids, self.answer_ids))

    def __repr__(self) -> str:
        shown = (
            f"{name}={brief(self.fields[name], 200)}"
            for name in ("clean", "answer", "wrong")
            if name in self.fields
        )
        return f"Prompt({', '.join(shown)})"

    @property
    def identity(self) -> str:
        """A hash of the clean prompt that is the same in any task. Circuits use it to record what chose them."""
        clean, prefill = self.fields["clean"], self.fields.get("prefill")
        if len(clean) == 1 and isinstance(clean[0], Mapping):  # a chat of one message counts as its text
            clean = clean[0]["content"]
        return (digest(clean, prefill) if isinstance(prefill, str) and prefill else digest(clean))[:16]

    @property
    def identities(self) -> set[str]:
        """Its identity and, if it was given as token ids, the identity that it would have as text."""
        return {self.identity, digest(self.spelt)[:16]} if self.spelt else {self.identity}

    @cached_property
    def steps(self) -> tuple[Prompt, ...]:
        """The prompt followed by each prefix of an answer. A step's `answer_ids` are the tokens that may follow."""
        following: dict[tuple[int, ...], dict[int, None]] = {}
        for phrase in (*self.answer_phrases, *self.wrong_phrases):
            for length, token in enumerate(phrase):
                following.setdefault(phrase[:length], {})[token] = None
        return tuple(self._followed_by(start, tuple(tokens)) for start, tokens in following.items())

    @cached_property
    def continuations(self) -> tuple[Prompt, ...]:
        """The prompt followed by each answer of several tokens, without the last, which is only predicted."""
        phrases = (*self.answer_phrases, *self.wrong_phrases)
        return tuple(self._followed_by(phrase[:-1], phrase[-1:]) for phrase in phrases if len(phrase) > 1)

    @property
    def longest(self) -> int:
        """The length of the longest sequence that is run to score it."""
        return max(len(sequence.clean_ids) for sequence in (self, *self.continuations))

    def _followed_by(self, tokens: tuple[int, ...], following: tuple[int, ...]) -> Prompt:
        corrupt = self.corrupt_ids and self.corrupt_ids + tokens
        ids, named = self.clean_ids + tokens, self.named_tokens
        return Prompt(
            self.fields, ids, corrupt, following, (), named, self.start_tokens, continued=len(tokens)
        )


def token_index(prompt: Prompt, position: Position) -> int | None:
    """The position's index in `clean_ids`, or None if the prompt has no such position."""
    anchors = {
        **prompt.named_tokens,
        "": prompt.start_tokens,
        "end": len(prompt.clean_ids) - prompt.continued - 1,
    }
    if position.name not in anchors:
        return None
    index = anchors[position.name] + position.offset
    return index if 0 <= index < len(prompt.clean_ids) else None


@dataclass(frozen=True)
class TaskPrompts:
    """A task's prompts, tokenised by one tokenizer.

    Either every prompt has a corrupt prompt or none has, and likewise an answer and a wrong answer.
    """

    prompts: tuple[Prompt, ...]
    held_out: tuple[Prompt, ...] = ()
    dropped: int = 0  # rows left out under invalid="drop"
    notes: tuple[str, ...] = ()  # how its file was decoded, for the report
