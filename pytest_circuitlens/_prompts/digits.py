"""Catching answers whose numbers would be misread: numerals taken for token ids, or ids taken for text.

Each check looks at a whole column, since one row seldom shows what the user meant.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from itertools import islice

from .._errors import ClaimError, brief, first_few
from .columns import ID_NAMES, normalised
from .encoder import Encoder
from .rows import TaskRow, as_list

_TO_DECODE = 100  # this many distinct values are enough to tell what a column holds
_LARGEST_NUMERAL = 9999  # a column that has a larger number is taken to hold token ids


def is_numeral(value: object) -> bool:
    return isinstance(value, str) and re.fullmatch(r" ?[0-9]+(\.0)?", value) is not None


def refuse_ids_as_text(rows: Sequence[TaskRow], columns: Mapping[str, str], source: str) -> None:
    """Refuse a column of digits that would be read as text, although its name suggests token ids."""
    for field, id_name in ID_NAMES.items():
        is_named_so = re.search(
            r"(^|[_.])(ids?|idxs?|index|tok|tokens?)$", normalised(columns.get(field, ""))
        )
        if is_named_so and all(is_numeral(row.fields.get(field)) for row in rows):
            raise ClaimError(
                f"{source}: the column {columns[field]!r} would be read as text, such as {rows[0].fields[field]!r}, "
                f"but its name suggests token ids. For ids, give columns={{{id_name!r}: {columns[field]!r}}}. "
                f"For text, rename it {field!r}."
            )


def refuse_typed_numbers(rows: Sequence[TaskRow], source: str) -> None:
    """Refuse numbers from a typed table, since pandas and datasets parse a CSV's answer "40" as the number 40."""
    for row in rows:
        for field in row.numbers:
            if type(row.fields[field]) is int:
                raise _ambiguous_number_error(row, field, row.fields[field], source, "a token id")


def refuse_unlikely_ids(rows: Sequence[TaskRow], encoder: Encoder, source: str, *, are_phrases: bool) -> None:
    """Refuse small numbers whose tokens are not words. A vocabulary's first ids are bytes and fragments."""
    for field in ID_NAMES:
        if not all(field in row.numbers for row in rows):
            continue
        numbers = {number: row for row in rows for number in as_list(row.fields[field])}
        if max(numbers, default=0) > _LARGEST_NUMERAL:
            continue
        pieces = {number: encoder.pieces([number])[0] for number in islice(numbers, _TO_DECODE)}
        # An id below 100 that decodes to one digit proves nothing, since a numeral would often do the same.
        odd = [
            n
            for n, piece in pieces.items()
            if not re.fullmatch(r" \S+|[0-9]{2,}" + "|[0-9]" * (n > 99), piece)
        ]
        # Be lenient with lists: an alternative may lack its space, and a phrase may be all fragments.
        has_lists = any(isinstance(row.fields[field], list) for row in rows)
        if len(odd) > (len(pieces) / 2 if has_lists else 0) and not (has_lists and are_phrases):
            raise _ambiguous_number_error(
                numbers[odd[0]], field, odd[0], source, f"the token {pieces[odd[0]]!r}"
            )


def _ambiguous_number_error(row: TaskRow, field: str, number: int, source: str, meaning: str) -> ClaimError:
    column = row.numbers[field]
    return ClaimError(
        f"{source}, {row.place}: {column!r} holds the number {number}, which would be read as {meaning}. "
        f"If it is text, give it as text, as read_csv(..., dtype=str) does. If it is an id, give "
        f"columns={{{ID_NAMES[field]!r}: {column!r}}}."
    )


def refuse_phrases(rows: Sequence[TaskRow], encoder: Encoder, start: int | None, source: str) -> None:
    """Refuse lists of ids that spell one phrase, since a list is read as alternative answers."""
    for field in ID_NAMES:
        given = (as_list(row.fields.get(field, [])) for row in rows)
        several = (tuple(ids) for ids in given if len(ids) > 1 and all(type(token) is int for token in ids))
        lists = list(islice(dict.fromkeys(several), _TO_DECODE))
        phrases = [ids for ids in lists if ids[0] == start or encoder.spells_one_text(ids)]
        if 2 * len(phrases) > len(lists):
            pieces = encoder.pieces(phrases[0])
            raise ClaimError(
                f"{source}: the ids under `{field}` spell one phrase, {brief(''.join(pieces))}, but a list means "
                f"any one of its tokens: {first_few([repr(piece) for piece in pieces], separator=' or ')}. For a "
                'phrase, give the task answer_tokens="all". For alternatives, give each as text, or as a list of its '
                f"own: {brief([[token] for token in phrases[0]])}. If they are numerals, give them as text."
            )
