"""Warnings for columns that may have been meant as something else."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .rows import ID_NAMES, OTHER_NAMES, Row, normalised

# The fields whose absence is no error but changes a result, with the stems that suggest them inside a name.
_STEMS = {
    "wrong": ("wrong", "incorrect"),
    "corrupt": ("corrupt", "counterfactual"),
    "group": (),
    "split": (),
    "label": (),
}


def lookalikes(rows: Iterable[Mapping[str, Any]], task: str) -> list[str]:
    """A warning for each absent field that one of the user's own may have been meant as."""
    names = dict.fromkeys(name for row in rows for name in row)
    return [
        f"The prompts of {task} have no `{field}` field, and {alike[0]!r} is not read as one. "
        f"If it should be, rename it or give columns={{{field!r}: {alike[0]!r}}}."
        for field in _STEMS
        if field not in names and (alike := [name for name in names if _looks_like(normalised(name), field)])
    ]


def ids_read_as_text(rows: Sequence[Row], columns: Mapping[str, str], task: str) -> list[str]:
    """A warning for each column of answers whose name and digits both suggest token ids."""
    return [
        f"In the prompts of {task}, the column {columns[field]!r} is read as text, such as "
        f"{rows[0].fields[field]!r}. If it holds token ids, give columns={{{id_name!r}: {columns[field]!r}}}."
        for field, id_name in ID_NAMES.items()
        if re.search(r"(^|[_.])(ids?|idxs?|index|tok|tokens?)$", normalised(columns.get(field, "")))
        and all(is_numeral(row.fields.get(field)) for row in rows)
    ]


def is_numeral(value: object) -> bool:
    return isinstance(value, str) and re.fullmatch(r" ?[0-9]+(\.0)?", value) is not None


def _looks_like(name: str, field: str) -> bool:
    stems = _STEMS[field]
    pairs = [(name, known) for known in (field, *OTHER_NAMES[field])]
    pairs += [(word, stem) for word in name.split("_") for stem in stems]
    numbered = name[-1:].isdigit()  # label1 and label2 are not typos
    return any(stem in name for stem in stems) or (not numbered and any(_one_typo_apart(*p) for p in pairs))


def _one_typo_apart(a: str, b: str) -> bool:
    """Whether at most one letter is added, dropped, changed, or swapped with the next."""
    while a and a[0] == b[:1]:
        a, b = a[1:], b[1:]
    return b in (a[1:], a[1::-1] + a[2:]) or b[1:] in (a, a[1:])
