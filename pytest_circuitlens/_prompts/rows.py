"""A task's rows: the names that their fields go by, and the checks that need no tokenizer."""

from __future__ import annotations

import copy
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .._errors import ClaimError, brief, counted, first_few, suggestion

MAX_PROMPTS = 100_000
MAX_PROMPT_LENGTH = 200_000  # characters or ids
MAX_FIELDS = 10_000

OTHER_NAMES = {
    "clean": ("prompt", "clean_prefix", "sentence"),
    "corrupt": ("corrupted", "patch_prefix"),
    "answer": ("answers", "clean_answer"),
    "wrong": ("wrong_answers", "patch_answer"),
    "group": ("template",),
    "split": (),
    "label": ("labels",),
    "positions": (),
    "word_idxs": (),
}
TOKEN_FIELDS = ("clean", "corrupt", "answer", "wrong")
ID_NAMES = {"answer": "correct_idx", "wrong": "incorrect_idx"}
_FIELD_NAMES = (*OTHER_NAMES, *ID_NAMES.values())
# These are read together, in rows that have no other prompt.
BLIMP_NAMES = {"clean": "one_prefix_prefix", "answer": "one_prefix_word_good", "wrong": "one_prefix_word_bad"}


class Row(NamedTuple):
    place: str  # "line 4", for messages
    fields: Mapping[str, Any]

    @property
    def held_out(self) -> bool:
        return self.fields.get("split") == "test"


class RowFault(Exception):
    """One row cannot be used. The message gives the cause and the hint; the caller adds the place."""


def refusal(source: str, faults: Sequence[str], total: int, *, droppable: bool = True) -> ClaimError:
    count = "its prompt" if total == 1 else f"{len(faults):,} of its {total:,} prompts"
    listed = first_few(faults, 3, "\n  ")
    hint = (
        '\nTo leave such rows out, give the task invalid="drop".' if droppable and len(faults) < total else ""
    )
    return ClaimError(f"{source}: {count} cannot be used.\n  {listed}{hint}")


def normalised(name: object) -> str:
    """A column's name without the case and spacing that people vary."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().lower())


def split_named(value: object) -> str:
    """A split's name. A row that was meant to be held out must not slip in among the others."""
    name = unicodedata.normalize("NFKC", str(value)).lower().strip(" \t.")
    if name != "test" and re.fullmatch(r"test(s|ing|_?set)|h[eo]ld_?out", normalised(name)):
        raise RowFault(f"its split is {value!r}, and only 'test' marks a held-out prompt. Write that.")
    return name


def checked_columns(columns: object) -> dict[str, str]:
    if columns is None:
        return {}
    if not isinstance(columns, Mapping) or not all(isinstance(name, str) for name in columns.values()):
        raise ClaimError(
            "columns maps each field to the name that it has in the rows, like {'clean': 'text'}."
        )
    for field in columns:
        if field not in _FIELD_NAMES:
            raise ClaimError(
                f"columns names the field {field!r}, which tasks do not have. {suggestion(field, _FIELD_NAMES)} "
                "The field comes first, as in {'clean': 'text'}."
            )
    return dict(columns)


def field_names(keys: Sequence[Any], columns: Mapping[str, str]) -> list[tuple[str, Any]]:
    """Each field with the key that holds it. Keys that are no field of ours stay the user's."""
    by_name: dict[str, list[Any]] = {}
    for key in keys:
        by_name.setdefault(normalised(key), []).append(key)
    claimed = {normalised(name) for name in columns.values()}
    chosen: dict[str, Any] = {}
    for field, others in OTHER_NAMES.items():
        id_name = ID_NAMES.get(field, field)
        if given := next((name for name in (field, id_name) if name in columns), None):
            tiers = [(given, by_name.get(normalised(columns[given]), []))]
        else:
            tiers = [
                (read_as, [key for name in names if name not in claimed for key in by_name.get(name, [])])
                for read_as, names in ((field, [field]), (field, others), (id_name, [id_name]))
            ]
        read_as, found = next((tier for tier in tiers if tier[1]), (field, []))
        if exact := [key for key in found if key == columns.get(read_as, read_as)]:
            found = exact
        if len(found) > 1:
            raise RowFault(
                f"both {found[0]!r} and {found[1]!r} could be its {field}. "
                f"Choose one with columns={{{field!r}: {found[0]!r}}}."
            )
        if found:
            chosen[read_as] = found[0]
    if "clean" not in {*chosen, *columns} and set(BLIMP_NAMES.values()) <= by_name.keys():
        return field_names(keys, {**BLIMP_NAMES, **columns})
    rest = [(str(key).strip(), key) for key in keys if key not in chosen.values()]
    return [*chosen.items(), *((name, key) for name, key in rest if name not in _FIELD_NAMES)]


def checked_rows(
    given: Iterable[tuple[str, Any]],
    source: str,
    columns: Mapping[str, str],
    *,
    drop: bool = False,
    add_space: bool = False,
) -> tuple[tuple[Row, ...], int]:
    """The usable rows, with their fields under our names, and the number dropped."""
    rows: list[Row] = []
    faults: list[str] = []
    names_of: dict[tuple[Any, ...], list[tuple[str, Any]]] = {}
    paths = [name for name in columns.values() if "." in name]
    first: Mapping[Any, Any] = {}
    for place, raw in given:
        if len(rows) + len(faults) >= MAX_PROMPTS:
            raise ClaimError(f"{source} has over {MAX_PROMPTS:,} prompts, the limit. Take a sample of them.")
        try:
            if not isinstance(raw, Mapping):
                raise RowFault(f"{brief(raw)} is not a row. Write {{'clean': ..., 'answer': ...}}.")
            if len(raw) > MAX_FIELDS:
                raise RowFault(
                    f"it has over {MAX_FIELDS:,} fields, the limit. Give each prompt a row of its own."
                )
            first = first or raw
            raw = _with_nested(raw, paths)
            keys = tuple(raw)
            if keys not in names_of:
                names_of[keys] = field_names(keys, columns)
            rows.append(Row(place, _fields(raw, names_of[keys], add_space)))
        except RowFault as fault:
            faults.append(f"{place}: {fault}")
    total = len(rows) + len(faults)
    if not total:
        raise ClaimError(f"{source} has no prompts. Give rows with at least a 'clean' and an 'answer'.")
    present = sorted({str(key) for keys in names_of for key in keys})
    for name in columns.values():
        if first and normalised(name) not in map(normalised, present):
            hint = suggestion(name, [*present, *_paths(first)])
            raise ClaimError(f"{source} has no column {name!r}. {hint}")
    for field in ("corrupt", "wrong"):
        if any(field in row.fields for row in rows):
            cause = f"it has no {field!r}, and other rows have. Give every row one, or none."
            faults += [f"{row.place}: {cause}" for row in rows if field not in row.fields]
            rows = [row for row in rows if field in row.fields]
    if faults and not (drop and rows):
        raise refusal(source, faults, total)
    return tuple(rows), len(faults)


def _with_nested(raw: Mapping[Any, Any], paths: Sequence[str]) -> Mapping[Any, Any]:
    """The row, with a key for each dotted path that leads to a value in it. A key with a dot comes first."""
    if not paths:
        return raw
    found = dict(raw)
    for path in paths:
        value: Any = raw
        for step in path.split("."):
            inner = _entries(value)
            if step not in inner:
                inner, step = {normalised(key): item for key, item in inner.items()}, normalised(step)
            value = inner.get(step)
        if value is not None:
            found.setdefault(path, value)
    return found


def _entries(value: Any) -> Mapping[Any, Any]:
    """What a mapping holds by key, or a list by its index from 0."""
    if isinstance(value, Mapping):
        return value
    items = value.tolist() if hasattr(value, "tolist") else value
    return {str(index): item for index, item in enumerate(items)} if isinstance(items, list | tuple) else {}


def _paths(row: Mapping[Any, Any]) -> list[str]:
    return [f"{key}.{inner}" for key, value in row.items() if isinstance(value, Mapping) for inner in value]


def as_builtin(value: Any) -> Any:
    """A copy as built-in types, so that arrays work and later changes to the original do not show."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if hasattr(value, "tolist"):
        # pandas holds a list of lists as an array of arrays.
        return as_builtin(value.tolist()) if getattr(value, "dtype", None) == "O" else value.tolist()
    if isinstance(value, list | tuple | range):
        return [item if type(item) in (str, int) else as_builtin(item) for item in value]
    if isinstance(value, Mapping):
        return {key: as_builtin(item) for key, item in value.items()}
    return copy.copy(value)


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _fields(raw: Mapping[Any, Any], names: list[tuple[str, Any]], add_space: bool) -> dict[str, Any]:
    try:
        fields = {field: as_builtin(raw[key]) for field, key in names}
    except RecursionError:
        raise RowFault("its values are nested too deeply. Flatten them.") from None
    for field, id_name in ID_NAMES.items():
        if id_name in fields:
            fields[field] = _ids(id_name, fields.pop(id_name))
    fields = {
        name: value for name, value in fields.items() if name not in OTHER_NAMES or not _is_blank(value)
    }

    for field in ("clean", "answer"):
        if field not in fields:
            present = first_few([brief(name, 40) for name in fields], 8) or "blanks"
            as_id = ", or with {'correct_idx': 'its name'} if it is a token id" if field == "answer" else ""
            raise RowFault(
                f"it has no {field!r}, only {present}. "
                f"Add one, or say which column holds it with columns={{{field!r}: 'its name'}}{as_id}."
            )
    for field, check in _CHECKS.items():
        if field not in fields:
            continue
        if check is not _check_name:
            fields[field] = _whole(fields[field])
        if check is not _check_indices and isinstance(fields[field], dict):
            path = f"{dict(names).get(field, field)}.{next(iter(fields[field]), 'key')}"
            raise RowFault(
                f"its {field} is {brief(fields[field])}. Name one of its values, as in "
                f"columns={{{field!r}: {brief(path)}}}."
            )
        check(field, fields[field])
        if add_space and field in ID_NAMES:
            fields[field] = _spaced(fields[field])
    if "split" in fields:
        fields["split"] = split_named(fields["split"])
    for field in ("group", "label"):
        if isinstance(fields.get(field), str):
            fields[field] = unicodedata.normalize("NFC", fields[field])
    for name, index in fields.get("positions", {}).items():
        if index >= len(own := own_text(fields["clean"])):
            size = counted(len(own), "character" if isinstance(own, str) else "id")
            raise RowFault(f"the position {name!r} is {index}, and the prompt has {size}. Count them from 0.")
    return fields


def is_conversation(prompt: Any) -> bool:
    return isinstance(prompt, list) and bool(prompt) and all(isinstance(message, dict) for message in prompt)


def own_text(prompt: Any) -> Any:
    """What positions count in: the prompt, or of a conversation, the user's last message."""
    if not is_conversation(prompt):
        return prompt
    return next((m for m in reversed(prompt) if m["role"] == "user"), prompt[-1])["content"]


def _whole(value: Any) -> Any:
    """Ids and indices as they were before pandas, which writes 24.0 for 24 and fills gaps in mappings."""
    if isinstance(value, dict):
        return {key: _integer(item) for key, item in value.items() if not _is_blank(item)}
    if isinstance(value, list) and float in map(type, value):
        return [_integer(item) for item in value]
    return _integer(value)


def _integer(value: Any) -> Any:
    return int(value) if type(value) is float and value.is_integer() else value


def _spaced(answer: Any) -> Any:
    if isinstance(answer, list):
        return [_spaced(item) for item in answer]
    return f" {answer}" if isinstance(answer, str) and not answer[0].isspace() else answer


def _is_blank(value: Any) -> bool:
    # pandas writes NaN for an empty cell.
    return value is None or value in ("", [], {}) or (type(value) is float and math.isnan(value))


def _ids(name: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_ids(name, item) for item in value]
    if _is_blank(value):
        return None
    # A spreadsheet may write 12 as 12.0, but 12,000 is not 12.
    if match := re.fullmatch(r"\s*([0-9]{1,12})(?:[.,]00?)?\s*", str(value)):
        return int(match[1])
    raise RowFault(f"its {name} is {brief(value)}, which is no token id. Give a whole number, digits only.")


def _check_text(field: str, text: str) -> None:
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise RowFault(f"its {field} holds half of a Unicode surrogate pair. Remove that character.")


def _check_prompt(field: str, value: Any) -> None:
    if isinstance(value, str):
        _check_text(field, value)
    elif is_conversation(value):
        for message in value:
            if not all(isinstance(message.get(key), str) for key in ("role", "content")):
                raise RowFault(
                    f"its {field} has the message {brief(message)}. Give each a role and content as text."
                )
            _check_prompt(field, message["content"])
    elif not isinstance(value, list) or set(map(type, value)) != {int} or min(value) < 0:
        raise RowFault(f"its {field} is {brief(value)}. Give text, or a list of token ids from 0 up.")
    if len(value) > MAX_PROMPT_LENGTH:
        raise RowFault(f"its {field} is {len(value):,} long, and the limit is {MAX_PROMPT_LENGTH:,}. Cut it.")


def _check_answers(field: str, value: Any) -> None:
    for item in as_list(value):
        if isinstance(item, str) and 0 < len(item) <= 1000:
            _check_text(field, item)
        elif isinstance(item, list) and item:
            _check_prompt(field, item)
        elif type(item) is not int or item < 0:
            raise RowFault(f"its {field} holds {brief(item)}. Give a token's text or id, or a list of those.")


def _check_name(field: str, value: Any) -> None:
    if not isinstance(value, str | int | float):
        raise RowFault(f"its {field} is {brief(value)}. Give a name or a number.")


def _check_indices(field: str, value: Any) -> None:
    if not isinstance(value, dict) or not all(
        isinstance(name, str) and type(index) is int and index >= 0 for name, index in value.items()
    ):
        raise RowFault(f"its {field} is {brief(value)}. Map each name to an index from 0, like {{'S2': 39}}.")


_CHECKS = {
    "clean": _check_prompt,
    "corrupt": _check_prompt,
    "answer": _check_answers,
    "wrong": _check_answers,
    "group": _check_name,
    "split": _check_name,
    "positions": _check_indices,
    "word_idxs": _check_indices,
}
