"""Saving over an existing claim file: keep a copy if the user edited it, and delete data files that are now unused."""

from __future__ import annotations

import json
import re
import tomllib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash

from .._files import CLAIM_FILE, check_output, remove, write_beside
from .reading import SUFFIX
from .saved_rows import CHECKSUMS, looks_saved

_MARK = CHECKSUMS.encode()
_SIGNATURE = re.compile(re.escape(_MARK) + rb"([0-9a-f ]+)\n")


def signed(text: bytes, companions: Iterable[bytes]) -> bytes:
    """Append the checksums of the file and of its data files, so that a later save can tell what was edited."""
    return text + _MARK + b" ".join(map(_checksum, (text, *companions))) + b"\n"


@contextmanager
def replacing(path: Path, text: bytes, companions: Collection[Path]) -> Iterator[list[str]]:
    """Wrap the writing of `text` to `path`. Yield a list that collects warnings for the user."""
    check_output(path, CLAIM_FILE)
    old, messages, copy = path.read_bytes() if path.exists() else b"", [], None
    if old and old != text and _has_user_content(old, text):
        copy = write_beside(path, "previous", old, CLAIM_FILE)
        messages.append(
            f"The earlier {path.name} had content that this one lacks, so it is kept as {copy.name}."
        )
    yield messages
    # Another claim file may use the same data, so keep any file whose name appears in one.
    others = [other for other in path.parent.glob(f"*{SUFFIX}") if other != path and other.is_file()]
    for companion in set(_unedited_companions(path, old)) - set(companions):
        with suppress(OSError):
            if not any(companion.name.encode() in other.read_bytes() for other in others):
                remove(companion)
                if copy:
                    messages[0] += f" Its {companion.name}, which `save` wrote, is deleted."


def _has_user_content(old: bytes, text: bytes) -> bool:
    """Whether the old file was written or edited by hand, or has a known failure or skip that the new one lacks."""
    found = _SIGNATURE.search(old := _unix_newlines(old))
    if not found or found.end() < len(old) or found[1].split()[0] != _checksum(old[: found.start()]):
        return True
    then, now = _parsed(old), _parsed(text)
    return any(
        not then.get(key, {}).items() <= now.get(key, {}).items() for key in ("known_failures", "skip")
    )


def _unedited_companions(path: Path, old: bytes) -> Iterator[Path]:
    """The data files of the old claim that `save` wrote and that nobody has edited since."""
    stem, signature = re.escape(path.name.removesuffix(SUFFIX)), _SIGNATURE.search(_unix_newlines(old))
    for name in _strings_in(_parsed(old)):
        file = path.parent / name
        if not re.fullmatch(rf"{stem}\.[\w-]+\.(jsonl|json|safetensors)", name) or file.is_symlink():
            continue
        with suppress(OSError, ValueError):
            data = file.read_bytes()
            if _checksum(data) in signature[1].split() if signature else _looks_like_saved_rows(data, old):
                yield file


def _looks_like_saved_rows(data: bytes, claim: bytes) -> bool:
    """Whether `save` wrote these rows, for a claim file in format 1 or 2 that has no checksums."""
    if not looks_saved(_parsed(claim).get("task")):
        return False
    lines = _unix_newlines(data).decode().removesuffix("\n").split("\n")
    return all(json.dumps(json.loads(line), ensure_ascii=False) == line for line in lines)


def _strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _strings_in(inner)
    elif isinstance(value, str):
        yield value


def _parsed(text: bytes) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        return tomllib.loads(text.decode("utf-8-sig"))
    return {}


def _unix_newlines(data: bytes) -> bytes:
    """Normalise line endings, since git may change them and that is not an edit."""
    return data.replace(b"\r\n", b"\n")


def _checksum(data: bytes) -> bytes:
    return xxhash.xxh3_64_hexdigest(_unix_newlines(data))[:12].encode()
