"""Resolving a task against one model's vocabulary: rows in, prompts with their tokens out."""

from __future__ import annotations

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from .._errors import ClaimError, brief, counted, first_few
from .._spec.method import whole_number
from .._spec.prompt import Prompt, TaskPrompts
from .chat import Chat
from .encoder import Encoder, NoLeadingSpace
from .lookalikes import is_numeral
from .rows import (
    ID_NAMES,
    MAX_PROMPTS,
    TOKEN_FIELDS,
    Row,
    RowFault,
    as_list,
    checked_rows,
    is_conversation,
    refusal,
)
from .task import DIFFERENCES, Task
from .templates import Template

_LISTS_TO_DECODE = 100  # enough to tell a task of phrases from one of alternatives


@dataclass(frozen=True)
class Vocabulary:
    """What tokenising needs to know of a model. A model that reads only token ids has no tokenizer."""

    tokenizer: Any
    size: int
    context: int | None
    start_id: int | None
    model: str


def resolve_task(task: Task, vocabulary: Vocabulary, *, n: int | None = None) -> TaskPrompts:
    """The task's prompts. `n` is how many to generate, or to sample from its rows; held-out ones stay."""
    if n is not None:
        whole_number("The number of prompts", n, 1, MAX_PROMPTS)
    resolver = _Resolver(task, vocabulary)
    rows, dropped = task._rows_for(resolver.split, n)
    resolved, faults = resolver.resolve(rows)
    prompts = [prompt for prompt in resolved if prompt.split != "test"]
    if faults and (not task._drop or not prompts):
        raise refusal(f"{task._source}, on {vocabulary.model}", faults, len(rows), droppable=bool(prompts))
    if not prompts:
        raise ClaimError(f"{task._source}: only held-out prompts are left. Correct the dropped rows.")
    if n is not None and n < len(prompts):
        prompts = _sample(prompts, n, task._seed)
    held_out = tuple(prompt for prompt in resolved if prompt.split == "test")
    notes = (*task._notes, *_phrases(resolved, task, vocabulary))
    return TaskPrompts(tuple(prompts), held_out, dropped + len(faults), notes)


def resolve_rows(rows: Iterable[Any], task: Task, vocabulary: Vocabulary) -> tuple[Prompt, ...]:
    """Other prompts, read as the task reads its own. None is dropped, so scores line up with `rows`."""
    if isinstance(rows, str | Mapping | Prompt) or not isinstance(rows, Iterable):
        raise ClaimError(
            f"prompts is a list of rows or of a claim's prompts, not {brief(rows)}. Put it in [ ]."
        )
    given = (
        (f"row {number}", row.fields if isinstance(row, Prompt) else row)
        for number, row in enumerate(rows, 1)
    )
    checked, _ = checked_rows(given, "The list of prompts", {}, add_space=task._add_space)
    prompts, faults = _Resolver(task, vocabulary).resolve(checked)
    if faults:
        raise refusal(f"The list of prompts, on {vocabulary.model}", faults, len(checked), droppable=False)
    if task.score in DIFFERENCES and not prompts[0].wrong_ids:
        raise ClaimError(f"The prompts have no wrong answer, which {task.score} needs. Give each a 'wrong'.")
    return tuple(prompts)


def templates_of(task: Task, vocabulary: Vocabulary) -> tuple[Template, ...]:
    """The task's templates with the words that suit this tokenizer; none for a task of fixed rows."""
    return task._templates(_Resolver(task, vocabulary).split)


def _phrases(prompts: Sequence[Prompt], task: Task, vocabulary: Vocabulary) -> Iterator[str]:
    """A warning where the lists of ids are what a tokenizer returns for a phrase, and so no alternatives."""
    if vocabulary.tokenizer is None or task._answer_tokens == "all":
        return
    encoder = Encoder(vocabulary.tokenizer)
    for field in ID_NAMES:
        given = (as_list(prompt.fields.get(field, [])) for prompt in prompts)
        several = (tuple(ids) for ids in given if len(ids) > 1 and all(type(token) is int for token in ids))
        lists = list(dict.fromkeys(islice(several, _LISTS_TO_DECODE)))
        if lists and all(ids[0] == vocabulary.start_id or encoder.spells_one_text(ids) for ids in lists):
            pieces = encoder.pieces(lists[0])
            yield (
                f"In the prompts of {task._called}, the ids under `{field}` spell one phrase, "
                f"{brief(''.join(pieces))}, but a list means any one of its tokens: "
                f"{first_few([repr(piece) for piece in pieces], separator=' or ')}. For a phrase, give its text "
                'and answer_tokens="all". If they are alternatives, give each as text.'
            )


def _disjoint(answers: dict[Any, Any], wrong: dict[Any, Any]) -> tuple[dict[Any, Any], dict[Any, Any]]:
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


def _sample(prompts: list[Prompt], n: int, seed: int) -> list[Prompt]:
    """A seeded sample in the rows' order, drawn in pairs from one group so that means stay means."""
    rng = random.Random(seed)
    groups: dict[tuple[Any, int], list[int]] = {}
    for index in rng.sample(range(len(prompts)), len(prompts)):
        groups.setdefault((prompts[index].group, len(prompts[index].clean_ids)), []).append(index)
    pairs = [group[at : at + 2] for group in groups.values() for at in range(0, len(group), 2)]
    rng.shuffle(pairs)
    chosen = {index for pair in [pair for pair in pairs if len(pair) == 2][: n // 2] for index in pair}
    rest = sorted(groups.values(), key=chosen.isdisjoint)  # first the groups that are already in
    spare = [index for group in rest for index in group if index not in chosen]
    return [prompts[index] for index in sorted([*chosen, *spare[: n - len(chosen)]])]


class _Resolver:
    def __init__(self, task: Task, vocabulary: Vocabulary) -> None:
        self._task = task
        self._vocabulary = vocabulary
        self._encoder = Encoder(vocabulary.tokenizer)
        self._chat = Chat(vocabulary.tokenizer, task.system) if task.chat else None
        # Small models often keep a default start id that lies outside their vocabulary.
        start = vocabulary.start_id
        self._start = start if start is not None and 0 <= start < vocabulary.size else None

    def resolve(self, rows: Sequence[Row]) -> tuple[list[Prompt], list[str]]:
        """The prompts of the usable rows, and a fault for each of the others."""
        self._prepare(rows)
        prompts, faults = [], []
        for row in rows:
            try:
                prompts.append(self._prompt(row.fields))
            except RowFault as fault:
                faults.append(f"{row.place}: {fault}")
        return prompts, faults

    def split(self, text: str) -> list[str]:
        self._require_tokenizer()
        return self._encoder.pieces(self._encoder.ids(text))

    def _require_tokenizer(self) -> None:
        if self._vocabulary.tokenizer is None:
            raise ClaimError(
                f"{self._task._source} has text, and {self._vocabulary.model} has no tokenizer. Give prompts and "
                "answers as token ids, or load the model with load_model(model, tokenizer=...)."
            )

    def _prepare(self, rows: Sequence[Row]) -> None:
        """Tokenise all text at once, and refuse what no dropping of rows can mend."""
        texts: list[str] = []
        foreign = []
        for row in rows:
            items = [item for field in TOKEN_FIELDS for item in as_list(row.fields.get(field, []))]
            items = [part for item in items for part in as_list(item) if not isinstance(part, dict)]
            texts += [item for item in items if isinstance(item, str)]
            highest = max((item for item in items if not isinstance(item, str)), default=-1)
            if highest >= self._vocabulary.size:
                foreign.append(f"{row.place} ({highest})")
        if foreign:
            raise ClaimError(
                f"{self._task._source} has token ids that {self._vocabulary.model} does not have, since its "
                f"ids end at {self._vocabulary.size - 1}: {first_few(foreign, 3)}. They come from another "
                "tokenizer, so even the ids in range name the wrong tokens. Give the text instead of ids, "
                "or run the model that they were made for."
            )
        if texts or self._task.chat:
            self._require_tokenizer()
        if self._task.chat and not self._vocabulary.tokenizer.chat_template:
            raise ClaimError(
                f"{self._task._source} has chat=True, and the tokenizer of {self._vocabulary.model} has no chat "
                "template. Use an instruction-tuned model, or leave chat out."
            )
        located = (row.fields["clean"] for row in rows if "positions" in row.fields)
        self._encoder.prepare((text for text in located if isinstance(text, str)), offsets=True)
        self._encoder.prepare(texts)

    def _prompt(self, given: Mapping[str, Any]) -> Prompt:
        fields = self._in_template(given)
        ids, starts, shift = self._tokens(fields["clean"])
        answers, wrong = self._answers(fields, "answer"), self._answers(fields, "wrong")
        if shared := answers.keys() & wrong.keys():
            phrase = shared.pop()
            if answers[phrase] == wrong[phrase] or self._task._answer_tokens == "all":
                cause, hint = "is also a wrong answer", "Change one."
            else:
                cause = f"and the wrong answer {wrong[phrase]!r} begin with the same token"
                hint = 'Change one, or give the task answer_tokens="all".'
            raise RowFault(
                f"the answer {answers[phrase]!r} {cause}, so the score cannot tell them apart. {hint}"
            )
        if self._task._answer_tokens == "all":
            answers, wrong = _disjoint(answers, wrong)
        corrupt = None
        if "corrupt" in fields:
            corrupt = self._tokens(fields["corrupt"])[0]
            self._check_pair(fields, ids, corrupt)
        named = self._named_tokens(fields, len(ids), starts, shift)
        firsts = (tuple(dict.fromkeys(phrase[0] for phrase in side)) for side in (answers, wrong))
        prompt = Prompt(dict(given), ids, corrupt, next(firsts), next(firsts), named, starts)
        if self._task._answer_tokens == "all":
            prompt = replace(prompt, answer_phrases=tuple(answers), wrong_phrases=tuple(wrong))
        if (context := self._vocabulary.context) and prompt.longest > context:
            raise RowFault(
                f"with its answer the prompt is {prompt.longest:,} tokens, and the model's context holds "
                f"{context:,}. Shorten it."
            )
        return prompt

    def _in_template(self, fields: Mapping[str, Any]) -> Mapping[str, Any]:
        """The row with its prompts, and so its positions, as a chat model reads them."""
        sides = [side for side in ("clean", "corrupt") if side in fields]
        if self._chat is None:
            if any(is_conversation(fields[side]) for side in sides):
                raise RowFault("its prompt is a list of messages. Give the task chat=True.")
            return fields
        prefill = fields.get("prefill")
        prefill = "" if prefill is None or prefill != prefill else prefill  # pandas has NaN for an empty cell
        wrapped: dict[str, Any] = {side: self._chat.text(fields[side], prefill) for side in sides}
        if "positions" in fields:
            offset = self._chat.offset(fields["clean"])
            wrapped["positions"] = {name: index + offset for name, index in fields["positions"].items()}
            self._encoder.prepare([wrapped["clean"]], offsets=True)
        return {**fields, **wrapped}

    def _tokens(self, prompt: str | list[int]) -> tuple[tuple[int, ...], int, int]:
        """The ids to run, how many start tokens lead them, and how far that moved the prompt's own."""
        is_text = isinstance(prompt, str)
        given = self._encoder.ids(prompt) if isinstance(prompt, str) else tuple(prompt)
        own_starts = 0
        if self._task.bos or is_text:
            own_starts = next((at for at, token in enumerate(given) if token != self._start), len(given))
        if own_starts == len(given):
            raise RowFault("the prompt has no token besides the start token. Give it some.")
        start = (
            (self._start,)
            if self._start is not None and (own_starts or (self._task.bos and not self._chat))
            else ()
        )
        if self._chat:  # its template decides the start tokens
            own_starts = len(start)
        ids = start + given[own_starts:]
        context = self._vocabulary.context
        if context and len(ids) > context:
            size = f"{len(ids):,} tokens with its start token" if start else f"{len(ids):,} tokens"
            raise RowFault(f"the prompt is {size}, and the model's context holds {context:,}. Shorten it.")
        self._check_known(ids)
        return ids, len(start), len(start) - own_starts

    def _check_known(self, ids: Sequence[int]) -> None:
        if max(ids) >= self._vocabulary.size:
            raise ClaimError(
                f"The tokenizer gives the id {max(ids)}, and the ids of {self._vocabulary.model} end at "
                f"{self._vocabulary.size - 1}. Load the model with the tokenizer that it was trained with."
            )

    def _answers(self, fields: Mapping[str, Any], field: str) -> dict[tuple[int, ...], Any]:
        """The scored tokens of each distinct answer, with the answer that gave them."""
        clean, listed = fields["clean"], as_list(fields.get(field, []))
        if not listed:
            return {}
        if self._task._answer_tokens == "all" and all(type(item) is int for item in listed):
            listed = [listed]  # as a tokenizer returns a phrase
        prompt = clean if isinstance(clean, str) else ""
        self._encoder.check_ending(prompt, as_list(listed[0])[0])
        found = {self._answer_ids(prompt, answer, field): answer for answer in listed}
        self._check_known([token for phrase in found for token in phrase])
        return found

    def _answer_ids(self, prompt: str, answer: Any, field: str) -> tuple[int, ...]:
        if isinstance(answer, list) and (self._task._answer_tokens != "all" or is_conversation(answer)):
            raise RowFault(
                f'its {field} holds the list {brief(answer)}. For a phrase of ids, use answer_tokens="all".'
            )
        if not isinstance(answer, str):
            return tuple(as_list(answer))
        try:
            return self._encoder.answer_ids(prompt, answer, self._task._answer_tokens)
        except RowFault as fault:
            if self._task._recipe:  # templates take neither option
                raise
            if is_numeral(answer):
                column = self._task._columns.get(field, field)
                raise RowFault(
                    f"{answer!r} is read as text. If it is a token id, give columns="
                    f"{{{ID_NAMES[field]!r}: {column!r}}}. As text, {fault}"
                ) from None
            if isinstance(fault, NoLeadingSpace):
                raise RowFault(
                    f"{fault} To put a space before every answer, give the task add_space=True."
                ) from None
            raise

    def _check_pair(self, fields: Mapping[str, Any], clean: Sequence[int], corrupt: Sequence[int]) -> None:
        if len(clean) != len(corrupt):
            is_text = isinstance(fields["clean"], str)
            show = self._encoder.shown if is_text else lambda ids: str(list(ids))[:300]
            raise RowFault(
                f"the clean prompt is {counted(len(clean), 'token')} and the corrupt one {len(corrupt)}. "
                "Values are swapped token by token, so choose words that make them equal.\n"
                f"    clean:   {show(clean)}\n    corrupt: {show(corrupt)}"
            )
        texts = [text for text in (fields["clean"], fields["corrupt"]) if isinstance(text, str)]
        if len(texts) == 2 and texts[1].endswith(" ") and not texts[0].endswith(" "):
            raise RowFault("the corrupt prompt ends in a space, and the clean one does not. Remove it.")

    def _named_tokens(
        self, fields: Mapping[str, Any], length: int, starts: int, shift: int
    ) -> dict[str, int]:
        clean = fields["clean"]
        named = {name: index + starts for name, index in fields.get("word_idxs", {}).items()}
        for name, index in fields.get("positions", {}).items():
            token = self._encoder.token_holding(clean, index) if isinstance(clean, str) else index
            named[name] = max(token + shift, 0)
        for name, token in named.items():
            if token >= length:
                raise RowFault(
                    f"word_idxs puts {name!r} at token {token - starts}, of {length - starts} in all. "
                    "Count from 0 without the start token, with this model's tokenizer."
                )
            if name == "end" and token != length - 1:
                raise RowFault("the position 'end' is always the last token. Give this one another name.")
        return named
