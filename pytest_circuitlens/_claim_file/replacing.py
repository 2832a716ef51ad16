"""Saving over a claim file: the user's edits of it are kept, and the data that `save` wrote for it goes."""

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
from .saved_rows import CHECKSUMS, is_as_saved

_MARK = CHECKSUMS.encode()
_SIGNATURE = re.compile(re.escape(_MARK) + rb"([0-9a-f ]+)\n")


def signed(text: bytes, companions: Iterable[bytes]) -> bytes:
    return text + _MARK + b" ".join(map(_checksum, (text, *companions))) + b"\n"


@contextmanager
def replacing(path: Path, text: bytes, companions: Collection[Path]) -> Iterator[list[str]]:
    """Around the writing of `text` to `path`. Gives what the user must be told."""
    check_output(path, CLAIM_FILE)
    old, said, copy = path.read_bytes() if path.exists() else b"", [], None
    if old and old != text and _has_more(old, text):
        copy = write_beside(path, "previous", old, CLAIM_FILE)
        said.append(f"The earlier {path.name} had content that this one lacks, so it is kept as {copy.name}.")
    yield said
    # Another claim may name the same data. A mention anywhere in its file is enough to keep it.
    others = [other for other in path.parent.glob(f"*{SUFFIX}") if other != path and other.is_file()]
    for companion in set(_saved_with(path, old)) - set(companions):
        with suppress(OSError):
            if not any(companion.name.encode() in other.read_bytes() for other in others):
                remove(companion)
                if copy:
                    said[0] += f" Its {companion.name}, which `save` wrote, is deleted."


def _has_more(old: bytes, text: bytes) -> bool:
    """Whether it was written or edited by hand, or gives a reason for a test that the new one does not."""
    found = _SIGNATURE.search(old := _plain(old))
    if not found or found.end() < len(old) or found[1].split()[0] != _checksum(old[: found.start()]):
        return True
    then, now = _parsed(old), _parsed(text)
    return any(
        not then.get(key, {}).items() <= now.get(key, {}).items() for key in ("known_failures", "skip")
    )


def _saved_with(path: Path, old: bytes) -> Iterator[Path]:
    """The files that the earlier claim names, if `save` wrote them and nobody has edited them."""
    stem, signature = re.escape(path.name.removesuffix(SUFFIX)), _SIGNATURE.search(_plain(old))
    for name in _texts(_parsed(old)):
        file = path.parent / name
        if not re.fullmatch(rf"{stem}\.[\w-]+\.(jsonl|json|safetensors)", name) or file.is_symlink():
            continue
        with suppress(OSError, ValueError):
            data = file.read_bytes()
            if _checksum(data) in signature[1].split() if signature else _is_as_we_write_rows(data, old):
                yield file


def _is_as_we_write_rows(data: bytes, claim: bytes) -> bool:
    """A claim file of format 1 or 2 may have no checksums, and its rows may hold every column of the user's table."""
    if not is_as_saved(_parsed(claim).get("task")):
        return False
    lines = _plain(data).decode().removesuffix("\n").split("\n")
    return all(json.dumps(json.loads(line), ensure_ascii=False) == line for line in lines)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _texts(inner)
    elif isinstance(value, str):
        yield value


def _parsed(text: bytes) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        return tomllib.loads(text.decode("utf-8-sig"))
    return {}


def _plain(data: bytes) -> bytes:
    """git may change the line ends, which is no edit."""
    return data.replace(b"\r\n", b"\n")


def _checksum(data: bytes) -> bytes:
    return xxhash.xxh3_64_hexdigest(_plain(data))[:12].encode()
