"""A row's answers and wrong answers, as the tokens that are scored."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from .._errors import brief
from .columns import ID_NAMES, SIDES, RowFault
from .definition import TaskDefinition
from .digits import is_numeral
from .encoder import Encoder, NoLeadingSpace
from .rows import as_list

Scored = dict[tuple[int, ...], Any]  # the scored tokens of each distinct answer -> the answer as it was given


@dataclass(frozen=True)
class Answers:
    task: TaskDefinition
    tokenizer: Any
    encoder: Encoder
    start: int | None
    pads: Collection[Any]

    def openings(self, fields: Mapping[str, Any]) -> list[str | int]:
        """How each answer and wrong answer begins: its text, or its first id."""
        return [as_list(answer)[0] for field in ID_NAMES for answer in self._listed(fields, field)]

    def scored(self, fields: Mapping[str, Any], opens_turn: bool) -> tuple[Scored, Scored]:
        """The answers, and the wrong ones."""
        prompt, is_whole = (
            fields["clean"] if isinstance(fields["clean"], str) else "",
            self.task.options["answer_tokens"] == "all",
        )
        answers, wrong = (
            {self._ids(prompt, answer, field, opens_turn): answer for answer in self._listed(fields, field)}
            for field in ID_NAMES
        )
        if shared := answers.keys() & wrong.keys():
            phrase = shared.pop()
            if answers[phrase] == wrong[phrase] or is_whole:
                cause, hint = "is also a wrong answer", "Change one."
            else:
                cause = f"and the wrong answer {wrong[phrase]!r} begin with the same token"
                hint = 'Change one, or give the task answer_tokens="all".'
            raise RowFault(
                f"the answer {answers[phrase]!r} {cause}, so the score cannot tell them apart. {hint}"
            )
        return _disjoint(answers, wrong) if is_whole else (answers, wrong)

    def opening_reply(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """The fields that change where the answer begins the assistant's reply.

        The template decides whether a space comes before it, and the tokenizer whose that space is.
        """
        openings = self.openings(fields)
        if fields["clean"][-1:].isalnum():  # a template that ends in a word leaves the space to the reply
            return {}
        if not fields["clean"].endswith(" "):
            if spaced := [text for text in openings if isinstance(text, str) and text.startswith(" ")]:
                option = (
                    "" if self.task.recipe else ", or give the task add_space=True, which takes it off here"
                )
                raise RowFault(
                    f"the answer {brief(spaced[0])} begins the assistant's turn, where this template has no space. "
                    f"Write {brief(spaced[0].lstrip())}{option}."
                )
            return {}
        texts = [_bare(one) if isinstance(one, str) else self.encoder.pieces([one])[0] for one in openings]
        stays = texts and all(
            text[:1] != " " and self.encoder.keeps_apart(fields["clean"], text) for text in texts
        )
        space = "" if stays else " "
        changed = {side: fields[side].removesuffix(space) for side in SIDES if side in fields}
        for field in ID_NAMES.keys() & fields.keys():
            changed[field] = [
                space + _bare(one) if isinstance(one, str) else one for one in as_list(fields[field])
            ]
        return changed

    def _listed(self, fields: Mapping[str, Any], field: str) -> list[Any]:
        """Each answer is text, an id or a phrase of ids."""
        listed = as_list(fields.get(field, []))
        is_phrase = (
            listed
            and self.task.options["answer_tokens"] == "all"
            and all(type(item) is int for item in listed)
        )
        return [listed] if is_phrase else listed  # as a tokenizer returns a phrase

    def _ids(self, prompt: str, answer: Any, field: str, opens_turn: bool) -> tuple[int, ...]:
        wanted, is_text = self.task.options["answer_tokens"], isinstance(answer, str)
        ids = self._of_text(prompt, answer, field, opens_turn) if is_text else tuple(as_list(answer))
        if len(ids) > 1 and wanted == "one":
            raise RowFault(
                f'its {field} holds the list {brief(answer)}. For a phrase of ids, use answer_tokens="all".'
            )
        # A toy model with no tokenizer and bos=False may use that id as any other.
        has_start = ids[0] == self.start and (self.task.options["bos"] or self.tokenizer is not None)
        if has_start and len(self.encoder.ids(answer) if is_text else ids) > 1:
            raise RowFault(
                f"its {field} {brief(answer)} begins with the start token, which would be scored too. Tokenise it "
                "with add_special_tokens=False, or give its text alone."
            )
        # One end token may close an answer.
        if (
            ids[1:]
            and ids[-1] in self.pads
            and (ids[-2] in self.pads or ids[-1] != self.tokenizer.eos_token_id)
        ):
            raise RowFault(f"its {field} {brief(answer)} ends in padding. Tokenise it with padding=False.")
        return ids if wanted == "all" else ids[:1]

    def _of_text(self, prompt: str, answer: str, field: str, opens_turn: bool) -> tuple[int, ...]:
        try:
            return self.encoder.answer_ids(
                prompt, answer, self.task.options["answer_tokens"], opens_turn=opens_turn
            )
        except RowFault as fault:
            if self.task.recipe:  # templates take neither option
                raise
            if is_numeral(answer):
                column = self.task.columns.get(field, field)
                raise RowFault(
                    f"{answer!r} is read as text. If it is a token id, give columns="
                    f"{{{ID_NAMES[field]!r}: {column!r}}}. As text, {fault}"
                ) from None
            if isinstance(fault, NoLeadingSpace):
                raise RowFault(
                    f"{fault} To put a space before every answer, give the task add_space=True."
                ) from None
            raise


def _bare(answer: str) -> str:
    return answer.removeprefix(" ") or answer


def _disjoint(answers: Scored, wrong: Scored) -> tuple[Scored, Scored]:
    """A phrase's probability already holds that of every phrase that extends it."""

    def beginning(phrase: tuple[int, ...], among: Mapping[Any, Any]) -> Any:
        return next((phrase[:length] for length in range(1, len(phrase)) if phrase[:length] in among), None)

    for own, other in ((answers, wrong), (wrong, answers)):
        for phrase, text in own.items():
            if start := beginning(phrase, other):
                raise RowFault(
                    f"{text!r} begins with {other[start]!r}, which is on the other side and so always the likelier. "
                    "End both with a full stop."
                )
    first, second = (
        {p: text for p, text in side.items() if not beginning(p, side)} for side in (answers, wrong)
    )
    return first, second
