"""The options with which rows that `save` wrote are read back as they were."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._prompts.columns import ID_NAMES
from .._prompts.rows import are_numbers, is_text

CHECKSUMS = "\n# Checksums, by which a later save tells what you have edited: "
# What `save` meant by a row in formats 1 and 2, where it wrote all of the user's columns beside these.
_EARLY_FIELDS = ("clean", "corrupt", "answer", "wrong", "group", "split", "label", "positions", "word_idxs")


def id_columns(rows: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """A task holds a number only as an id, which after a prompt in words has to be said."""
    return {
        id_name: field
        for field, id_name in ID_NAMES.items()
        if all(are_numbers(row.get(field)) and is_text(row.get("clean")) for row in rows)
    }


def is_as_saved(task: Any) -> bool:
    return isinstance(task, dict) and list(task)[:4] == ["prompts", "name", "score", "bos"]


def with_early_meaning(task: Any, read: Callable[[str], list[Any]]) -> Any:
    """A task's table from a file with no checksums. If `save` wrote it, its other columns stay the user's."""
    if not is_as_saved(task) or not re.fullmatch(r".+\.[\w-]+\.jsonl", str(task["prompts"])):
        return task
    rows = [row for row in read(task["prompts"]) if isinstance(row, dict)]
    fields = (*_EARLY_FIELDS, "prefill") if task.get("chat") else _EARLY_FIELDS
    if "columns" in task or not all("clean" in row and "answer" in row for row in rows):
        return task
    own = list(dict.fromkeys(name for row in rows for name in row if name not in fields))
    return {"own_columns": own, "columns": id_columns(rows), **task}
