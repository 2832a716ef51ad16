"""Prompt: one row of a task, as a particular model runs it."""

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
    """A row's fields, which read as attributes or by key, and its tokens."""

    fields: Mapping[str, Any]
    clean_ids: tuple[int, ...]  # with the start token, if the task has one
    corrupt_ids: tuple[int, ...] | None
    answer_ids: tuple[int, ...]  # empty in a task with no answers
    wrong_ids: tuple[int, ...]  # empty with no wrong answer
    named_tokens: Mapping[str, int]  # a position's name -> its index in clean_ids
    start_tokens: int = 0  # 1 with a start token
    # With answer_tokens="all", every token of each answer. The ids above are then their first tokens.
    answer_phrases: tuple[tuple[int, ...], ...] = ()
    wrong_phrases: tuple[tuple[int, ...], ...] = ()
    continued: int = 0  # in one of `steps`, how many of the last tokens are an answer's
    spelt: str | None = field(default=None, compare=False)  # if it was given as ids, the text that has them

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
        """The same for one prompt in any task, so that what was fitted on it can remember it."""
        clean, prefill = self.fields["clean"], self.fields.get("prefill")
        if len(clean) == 1 and isinstance(clean[0], Mapping):  # a lone message is its text
            clean = clean[0]["content"]
        return (digest(clean, prefill) if isinstance(prefill, str) and prefill else digest(clean))[:16]

    @property
    def identities(self) -> set[str]:
        """With that of its text, so that a prompt is known again when it comes as ids."""
        return {self.identity, digest(self.spelt)[:16]} if self.spelt else {self.identity}

    @cached_property
    def steps(self) -> tuple[Prompt, ...]:
        """The prompt followed by each beginning of an answer. A step's `answer_ids` are the tokens that may follow."""
        following: dict[tuple[int, ...], dict[int, None]] = {}
        for phrase in (*self.answer_phrases, *self.wrong_phrases):
            for length, token in enumerate(phrase):
                following.setdefault(phrase[:length], {})[token] = None
        return tuple(self._followed_by(start, tuple(tokens)) for start, tokens in following.items())

    @cached_property
    def continuations(self) -> tuple[Prompt, ...]:
        """The prompt followed by each longer answer, less its last token, which no position reads."""
        phrases = (*self.answer_phrases, *self.wrong_phrases)
        return tuple(self._followed_by(phrase[:-1], phrase[-1:]) for phrase in phrases if len(phrase) > 1)

    @property
    def longest(self) -> int:
        """The most tokens that are run for it."""
        return max(len(sequence.clean_ids) for sequence in (self, *self.continuations))

    def _followed_by(self, tokens: tuple[int, ...], following: tuple[int, ...]) -> Prompt:
        corrupt = self.corrupt_ids and self.corrupt_ids + tokens
        ids, named = self.clean_ids + tokens, self.named_tokens
        return Prompt(
            self.fields, ids, corrupt, following, (), named, self.start_tokens, continued=len(tokens)
        )

    def _token_at(self, position: Position) -> int | None:
        """The index in `clean_ids`, or None if this prompt has no such position."""
        anchors = {
            **self.named_tokens,
            "": self.start_tokens,
            "end": len(self.clean_ids) - self.continued - 1,
        }
        if position.name not in anchors:
            return None
        index = anchors[position.name] + position.offset
        return index if 0 <= index < len(self.clean_ids) else None


@dataclass(frozen=True)
class TaskPrompts:
    """A task resolved against one tokenizer.

    Either every prompt has a corrupt prompt or none has, and likewise an answer and a wrong answer.
    """

    prompts: tuple[Prompt, ...]
    held_out: tuple[Prompt, ...] = ()
    dropped: int = 0  # rows left out under invalid="drop"
    notes: tuple[str, ...] = ()  # how its file was decoded, for the report
