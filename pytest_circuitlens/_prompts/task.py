"""Task: a recipe for prompts, and how the model's answer to them is scored."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from .._errors import ClaimError, brief, counted
from .._spec.method import check_choice, checked_seed, whole_number
from .columns import checked_columns, checked_own, is_read
from .digits import refuse_ids_as_text, refuse_typed_numbers
from .files import is_parquet, read_prompts
from .frames import frame_rows
from .rows import MAX_PROMPTS, Row, as_builtin, checked_rows
from .templates import Template, checked_templates, generate

DIFFERENCES = ("logit_diff", "mean_logit_diff", "prob_diff")  # the scores that need wrong answers
SCORES = (*DIFFERENCES, "prob", "top_prob")

Score = str | Callable[..., Any]
Split = Callable[[str], list[str]]  # a text -> its tokens, as text
Wording = Callable[[Split], tuple[Sequence[Mapping[str, Any]], Mapping[str, Any]]]  # -> templates, words
Templates = tuple[Template, ...] | Wording


class Recipe(NamedTuple):
    """How a task generates its rows. Built-in tasks have a wording that depends on the tokenizer."""

    templates: Templates
    n: int
    held_out: int


class Task:
    """Prompts with their answers.

    `rows` may be a pandas DataFrame or a Hugging Face Dataset.
    Each row is a mapping with `clean` and, wherever a score is read, `answer`. It may have `corrupt`, `wrong`,
    `group`, `split`, `label` and `positions`. `columns` gives the names that those fields have in the rows, with dots
    for nested ones. `own_columns` are not read as a field, whatever they are called. `add_space=True` gives each
    answer a leading space, or none where it begins a line or the assistant's turn. `name` is for reports.

    `score` is "logit_diff", "mean_logit_diff", "prob_diff", "prob", "top_prob" (that of the full model's own top
    token) or a callable `score(logits, prompts)`; by default the first, or "prob" with no wrong answers.
    `bos` begins each prompt with exactly one start token.
    `invalid="drop"` leaves out rows that cannot be used. An answer of several tokens is scored by all of them
    with `answer_tokens="all"`, or by its first with "first". `related` are tasks that the circuit should also carry.
    `chat=True` wraps each prompt in the tokenizer's chat template, after any `system` message. In place of True,
    a mapping gives the template its arguments, as in `chat={"enable_thinking": False}`.
    """

    name: str
    score: Score
    bos: bool
    chat: bool | dict[str, Any]
    system: str | None
    related: tuple[Task, ...]
    _source: str  # for messages
    _drop: bool  # leave out rows that cannot be used
    _answer_tokens: str
    _own: tuple[str, ...]  # the columns that are no field
    _rows: tuple[Row, ...] = ()
    _dropped: int = 0
    _columns: Mapping[str, str] = {}
    _add_space: bool = False
    _notes: tuple[str, ...] = ()  # on how the rows were read, for the report
    _recipe: Recipe | None = None
    _seed: int = 0

    def __init__(
        self,
        rows: Iterable[Mapping[str, Any]],
        *,
        name: str | None = None,
        score: Score | None = None,
        bos: bool = True,
        related: Iterable[Task] = (),
        invalid: str = "error",
        answer_tokens: str = "one",
        columns: Mapping[str, str] | None = None,
        add_space: bool = False,
        chat: bool | Mapping[str, Any] = False,
        system: str | None = None,
        own_columns: Iterable[str] = (),
    ) -> None:
        self._configure(name, None, score, bos, related, invalid, answer_tokens, chat, system, own_columns)
        renamed = checked_columns(columns)
        if hasattr(rows, "columns"):
            self._keep(frame_rows(rows, self._source), renamed, add_space, typed=True)
            return
        if isinstance(rows, Mapping) and rows and all(hasattr(part, "features") for part in rows.values()):
            raise ClaimError(
                f"{self._source} is given a dataset of several splits. Choose one, as in "
                f"Task(dataset[{brief(next(iter(rows)))}])."
            )
        if isinstance(rows, str | os.PathLike | Mapping) or not isinstance(rows, Iterable):
            raise ClaimError(
                f"A task is a list of rows like {{'clean': ..., 'answer': ...}}, not {brief(rows)}. "
                "For a file, use Task.load(path)."
            )
        given = ((f"row {number}", row) for number, row in enumerate(rows, 1))
        self._keep(given, renamed, add_space, typed=hasattr(rows, "features"))

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        name: str | None = None,
        score: Score | None = None,
        bos: bool = True,
        related: Iterable[Task] = (),
        invalid: str = "error",
        answer_tokens: str = "one",
        columns: Mapping[str, str] | None = None,
        add_space: bool = False,
        chat: bool | Mapping[str, Any] = False,
        system: str | None = None,
        own_columns: Iterable[str] = (),
        encoding: str | None = None,
        quoted: bool | None = None,
    ) -> Task:
        """Read the rows from the .jsonl, .json, .csv, .tsv or .parquet file at `path`. The name defaults to its stem.

        `encoding`, such as "cp1250", replaces the one that is detected. `quoted` says whether quotation marks
        around a table's cell only wrap it, or are part of its text. The other options are as for `Task`.
        """
        if not isinstance(path, str | os.PathLike):
            raise ClaimError(f"Task.load takes a file's path, not {brief(path)}. For rows, use Task(rows).")
        if not isinstance(encoding, str | None):
            raise ClaimError(f"A task's encoding is {brief(encoding)}. Give a name, like 'cp1250'.")
        task = cls.__new__(cls)
        name = Path(path).stem or None if name is None else name
        task._configure(
            name, str(path), score, bos, related, invalid, answer_tokens, chat, system, own_columns
        )
        renamed = checked_columns(columns)
        quoted = None if quoted is None else _switch("quoted", quoted)
        rows = read_prompts(path, renamed, task._note, encoding=encoding, quoted=quoted)
        task._keep(rows, renamed, add_space, typed=is_parquet(path))
        return task

    @classmethod
    def from_templates(
        cls,
        templates: Sequence[Mapping[str, Any]],
        words: Mapping[str, Any],
        *,
        n: int = 64,
        held_out: int | None = None,
        seed: int = 0,
        name: str | None = None,
        score: Score | None = None,
        bos: bool = True,
        related: Iterable[Task] = (),
        invalid: str = "error",
        answer_tokens: str = "one",
        chat: bool | Mapping[str, Any] = False,
        system: str | None = None,
        own_columns: Iterable[str] = (),
    ) -> Task:
        """Generate `n` rows from rows whose text has `{slots}`.

        `words` gives each slot a list, or the name of the slot whose word it repeats. Slots that share a
        list get different words. Templates with `"split": "test"` give `held_out` more rows, by default
        half of `n`. Each slot of `clean` names a position, and each template is a group.
        """
        task = cls.__new__(cls)
        task._configure(name, None, score, bos, related, invalid, answer_tokens, chat, system, own_columns)
        checked = checked_templates(templates, words, task._source, task._unread)
        task._plan(checked, n, held_out, seed)
        # Two rows a template show most faults now, before any model loads.
        sample = generate(checked, 2 * len(checked), 2 * len(checked), task._seed)
        task._settle_score(task._checked(sample, {})[0])
        return task

    @classmethod
    def _built_in(
        cls,
        name: str,
        wording: Wording,
        n: int,
        held_out: int | None,
        seed: int,
        score: str = "logit_diff",
        **related: Wording,
    ) -> Task:
        """A task whose wording is chosen once the tokenizer is known. `related` keys end those tasks' names."""
        others = [cls._built_in(f"{name}_{key}", other, 32, 0, seed, score) for key, other in related.items()]
        task = cls.__new__(cls)
        task._configure(name, None, score, True, others, "error", "one")
        task._plan(wording, n, held_out, seed)
        return task

    def __repr__(self) -> str:
        count = self._recipe.n if self._recipe else sum(not row.held_out for row in self._rows)
        return f"<Task {self.name!r}: {counted(count, 'prompt')}>"

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"A task cannot be changed. Build another one with the {name} that you want.")

    @property
    def _called(self) -> str:
        """The name as it reads in a sentence, also when none was given."""
        return "the task" if self.name == "task" else self.name

    @property
    def _unread(self) -> tuple[str, ...]:
        """The user's own columns. Outside a chat, "system" is one."""
        return self._own if self.chat else (*self._own, "system")

    def _reads(self, name: str) -> bool:
        """Whether this key of its prompts is one of our fields."""
        return is_read(name, self._unread)

    def _templates(self, split: Split) -> tuple[Template, ...]:
        """The templates for one tokenizer; none for a task of fixed rows."""
        if self._recipe is None:
            return ()
        if isinstance(self._recipe.templates, tuple):
            return self._recipe.templates
        return checked_templates(*self._recipe.templates(split), self._source)

    def _rows_for(self, split: Split, n: int | None) -> tuple[tuple[Row, ...], int]:
        """The rows and the number already dropped. `n` replaces the number to generate."""
        if self._recipe is None:
            return self._rows, self._dropped
        rows = generate(self._templates(split), n or self._recipe.n, self._recipe.held_out, self._seed)
        return self._checked(rows, {})

    def _checked(
        self, given: Iterable[tuple[str, Any]], columns: Mapping[str, str], add_space: bool = False
    ) -> tuple[tuple[Row, ...], int]:
        return checked_rows(
            given,
            self._source,
            columns,
            drop=self._drop,
            add_space=add_space,
            chat=bool(self.chat),
            own=self._unread,
        )

    def _with_rows(self, rows: Iterable[Mapping[str, Any]], related: Iterable[Task] = ()) -> Task:
        """The same settings on these rows, whose fields are named and spaced already."""
        task = copy.copy(self)
        vars(task).update(
            related=tuple(related), _source=f"The task {self.name!r}", _recipe=None, _seed=0, _drop=False
        )
        task._keep(((f"row {number}", row) for number, row in enumerate(rows, 1)), {}, add_space=False)
        vars(task)["_rows"] = tuple(row._replace(numbers={}) for row in task._rows)
        return task

    def _configure(
        self,
        name: str | None,
        path: str | None,
        score: Score | None,
        bos: bool,
        related: Iterable[Task],
        invalid: str,
        answer_tokens: str,
        chat: bool | Mapping[str, Any] = False,
        system: str | None = None,
        own_columns: Iterable[str] = (),
    ) -> None:
        if name is not None and not (isinstance(name, str) and name.strip()):
            raise ClaimError(f"A task's name is {brief(name)}. Give it some text, like 'ioi'.")
        if score is not None and not callable(score):
            check_choice("score", score, SCORES)
        check_choice("value for invalid", invalid, ("error", "drop"))
        check_choice("value for answer_tokens", answer_tokens, ("one", "first", "all"))
        if answer_tokens == "all" and (callable(score) or score == "top_prob"):
            raise ClaimError(
                'A score function, like top_prob, reads one token\'s logits, unlike answer_tokens="all". '
                "Use a named score of the answer, such as logit_diff."
            )
        chat = as_builtin(chat)
        if isinstance(chat, dict) and all(isinstance(key, str) for key in chat):
            chat = chat or True
        elif not isinstance(chat, bool):
            raise ClaimError(
                f"A task's chat is true, false or the template's arguments by name, not {brief(chat)}."
            )
        if not isinstance(system, str | None) or (system is not None and not chat):
            raise ClaimError("A task's system is text, and needs chat=True.")
        others = tuple(related) if isinstance(related, Iterable) else (related,)
        if not all(isinstance(other, Task) for other in others):
            raise ClaimError("related is a list of tasks, like [Task.load('other.jsonl')].")
        vars(self).update(
            name=name or "task",
            score=score,
            bos=_switch("bos", bos),
            chat=chat,
            system=system,
            related=others,
            _source=path or (f"The task {name!r}" if name else "The task"),
            _drop=invalid == "drop",
            _answer_tokens=answer_tokens,
            _own=checked_own(own_columns),
        )

    def _note(self, message: str) -> None:
        vars(self)["_notes"] = (*self._notes, message)

    def _keep(
        self,
        given: Iterable[tuple[str, Any]],
        columns: Mapping[str, str],
        add_space: bool,
        *,
        typed: bool = False,
    ) -> None:
        add_space = _switch("add_space", add_space)
        if "system" in columns and not self.chat:
            raise ClaimError(f"{self._source} has a system message, which needs chat=True.")
        vars(self)["_own"] = tuple(name for name in self._own if name not in columns)
        rows, dropped = self._checked(given, columns, add_space)
        if all(row.held_out for row in rows):
            raise ClaimError(f"{self._source}: every prompt is held out. Take split 'test' off most of them.")
        vars(self).update(_rows=rows, _dropped=dropped, _columns=columns, _add_space=add_space)
        refuse_ids_as_text(rows, columns, self._source)
        if typed:
            refuse_typed_numbers(rows, self._source)
        self._settle_score(rows)

    def _plan(self, templates: Templates, n: int, held_out: int | None, seed: int) -> None:
        n = whole_number("n", n, 1, MAX_PROMPTS)
        if held_out is None:
            held_out = min(max(2, n // 2), MAX_PROMPTS - n)
        held_out = whole_number("held_out", held_out, 0, MAX_PROMPTS - n)
        vars(self).update(_recipe=Recipe(templates, n, held_out), _seed=checked_seed(seed))

    def _settle_score(self, rows: Sequence[Row]) -> None:
        has_wrong = "wrong" in rows[0].fields
        if self.score is None:
            vars(self)["score"] = "logit_diff" if has_wrong else "prob"
        elif self.score in DIFFERENCES and not has_wrong:
            raise ClaimError(
                f"{self._source} has no wrong answers, which the score {self.score!r} needs. "
                "Give each row a 'wrong', or use score='prob'."
            )


def _switch(option: str, given: object) -> bool:
    if not isinstance(value := as_builtin(given), bool):
        raise ClaimError(f"A task's {option} is true or false, not {brief(given)}.")
    return value
