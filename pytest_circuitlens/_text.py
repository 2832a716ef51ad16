"""Reading text and JSON files that may be large or malformed. Every failure is a ClaimError."""

from __future__ import annotations

import itertools
import json
import os
import re
import stat
from collections.abc import Callable
from pathlib import Path
from typing import Any

import chardet

from ._errors import ClaimError, brief, suggestion

MAX_BYTES = 100_000_000
# Parsing time and memory depend on these counts, which even a file under MAX_BYTES can far exceed.
MAX_LINES = 3_000_000
MAX_VALUES = 20_000_000
_JSON_LIMITS = (
    ("[{", 3_000_000, "lists and mappings"),
    (":", 6_000_000, "keys"),
    (",", MAX_VALUES, "values"),
)

Note = Callable[[str], None]  # receives a warning about how a file was read, for the report


def read_text(
    path: str | os.PathLike[str],
    *,
    limit: int = MAX_BYTES,
    encoding: str | None = None,
    note: Note | None = None,
) -> str:
    """Read a file in `encoding`, or in the encoding that chardet detects. Line endings become "\\n"."""
    content = read_bytes(Path(path), limit)
    # UTF-7 and HZ are written in plain ASCII, so an ordinary prompt could be mistaken for them.
    found = (
        encoding
        or chardet.detect(
            content, max_bytes=len(content) + 1, prefer_superset=True, exclude_encodings=["utf-7", "hz"]
        )["encoding"]
    )
    fix = "Save it as UTF-8 text. A file of prompts also takes its encoding, as in encoding='cp1252'."
    if found is None:
        raise ClaimError(f"{path} is not text. {fix}")
    try:
        text = content.decode(found).removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    except (LookupError, ValueError) as error:
        raise ClaimError(f"{path} cannot be read as {brief(found)}: {error}. {fix}") from None
    if not text or text.isspace():
        raise ClaimError(f"{path} is empty. Check that it was saved or downloaded whole.")
    is_guess = not encoding and not found.lower().startswith("utf")
    if note and is_guess and (foreign := re.search(r"[^\x00-\x7f]", text)):
        note(
            f"{Path(path).name} was read as {found}, where {quoted_line(text, foreign.start())}. "
            f"That is a guess, so check it. {fix}"
        )
    return text


def quoted_line(text: str, index: int, *, first: int = 1) -> str:
    """A phrase that quotes the line around the character at `index`. `first` is the number of the first line."""
    before = text[max(0, index - 80) : index].rpartition("\n")[2]
    after = text[index : index + 80].partition("\n")[0]
    number = first + text.count("\n", 0, index)
    return f"line {number} reads {before + after!r}"


def check_count(count: int, limit: int, what: str, path: object) -> None:
    if count > limit:
        raise ClaimError(f"{path} has over {limit:,} {what}, the limit. Use a smaller file.")


def check_json_size(text: str, path: object) -> None:
    """Refuse JSON or JSON Lines that would fill the memory, before any of it is parsed."""
    for marks, limit, what in _JSON_LIMITS:
        count, mark = sum(map(text.count, marks)), re.escape(marks)
        # Marks inside strings do not count.
        up_to_a_mark = rf'(?:[^"{mark}]++|"(?:[^"\\]++|\\.)*+")*+[{mark}]'
        if count > limit and re.match(f"(?:{up_to_a_mark}){{{limit + 1}}}+", text):
            check_count(count, limit, what, path)


def parse_json(text: str, path: object, *, line: int = 1) -> Any:
    """Parse JSON, and refuse repeated keys. `line` is the line of the file on which `text` begins."""
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise ClaimError(
            f"{path}, line {line + error.lineno - 1}, column {error.colno}: this is not JSON "
            f"({error.msg.removesuffix(' at')}). Correct it there."
        ) from None
    except (ValueError, RecursionError) as error:
        cause = error if isinstance(error, ClaimError) else "a number is too long, or lists nest too deeply"
        raise ClaimError(f"{path}, from line {line}: {cause}. Correct the JSON.") from None
    except MemoryError:
        raise ClaimError(f"{path} does not fit in the memory that is free. Use a smaller file.") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        keys = sorted(key for key, _ in pairs)
        repeated = next(key for key, following in itertools.pairwise(keys) if key == following)
        raise ClaimError(f"the key {brief(repeated)} comes twice, and one would be lost")
    return found


def read_bytes(path: Path, limit: int = MAX_BYTES) -> bytes:
    try:
        status = path.stat()
        # Opening a pipe or a device could wait for ever.
        if not stat.S_ISREG(status.st_mode):
            raise ClaimError(f"{path} is not a regular file. Name the file itself.")
        if status.st_size > limit:
            raise ClaimError(
                f"{path} has {status.st_size:,} bytes, and the limit is {limit:,}. Use a smaller file."
            )
        content = path.read_bytes()
        if content.startswith(b"version https://git-lfs"):
            raise ClaimError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
        return content
    except FileNotFoundError:
        beside = sorted(other.name for other in path.parent.glob("*") if other.suffix == path.suffix)
        hint = suggestion(path.name, beside) if beside else f"It was looked for at {path.absolute()}."
        raise ClaimError(f"There is no file {path}. {hint}") from None
    except ClaimError:
        raise
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ClaimError(
            f"Cannot read {brief(str(path), 300)}: {cause}. Check the path and its permissions."
        ) from None
