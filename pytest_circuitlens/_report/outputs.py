"""Checking where results will go, and saving them without losing better ones."""

from __future__ import annotations

import itertools
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from .._errors import ClaimError
from .._files import RESULTS, Kind, check_output, obstacle, write_output
from .reading import read_record
from .record import Record, succeeded, to_json


def check_writable(path: Path, kind: Kind | None) -> None:
    """Refuse a path that could not be written later; with no kind, a folder. Leaves nothing behind."""
    try:
        target = Path(os.path.realpath(path))
        if kind is None and target.exists() and not target.is_dir():
            cause = "it is not a folder"
        elif kind and target.suffix in (".py", ".toml", ".jsonl"):
            # A flag whose value was forgotten takes the next argument, which is a test.
            cause = "that is the name of a claim or of its prompts"
        else:
            if kind:
                check_output(path, kind)
            start = target.parent if kind else target
            tempfile.TemporaryFile(dir=next(p for p in (start, *start.parents) if p.exists())).close()
            return
    except OSError as error:
        cause = str(error.strerror)
    raise ClaimError(f"Cannot write {path}: {cause}. Choose another path.")


def same_file(one: Path | None, other: Path | None) -> bool:
    if one is None or other is None:
        return False
    with suppress(OSError):
        return one.samefile(other)
    return os.path.realpath(one) == os.path.realpath(other)


def is_whole(record: Record) -> bool:
    """Whether the run reached its end and judged something, so that it may replace earlier results."""
    verdicts = {entry["verdict"] for entry in record["results"]}
    return bool(record["finished"] and verdicts - {"skipped", "error"})


def save_results(record: Record, path: Path, *, keep_earlier: bool, merged: bool = False) -> str:
    """Write the record and say where. A file that a run must not replace gets the record beside it."""
    if path.exists() and keep_earlier:
        aside = _write_beside(path, "new", to_json(record))
        return f"Kept the earlier {path.name}. This run's results are in {aside}"
    kept = ""
    if worth := _worth_keeping(path, record, merged=merged):
        kept = f", and {worth} in {_write_beside(path, 'previous', path.read_bytes()).name}"
    write_output(path, to_json(record), RESULTS)
    return f"Results are in {path}{kept}"


def _write_beside(path: Path, ending: str, content: str | bytes) -> Path:
    """The user did not choose this name, so if another file has it, it gets a number."""
    names = (path.with_name(f"{path.name}.{ending}" + f"-{n}" * (n > 1)) for n in itertools.count(1))
    aside = next(p for p in names if not os.path.lexists(p) or not (p.is_symlink() or obstacle(p, RESULTS)))
    write_output(aside, content, RESULTS, like=path)
    return aside


def _worth_keeping(path: Path, record: Record, *, merged: bool) -> str | None:
    """What the file holds that the record does not make up for."""
    if succeeded(record) and not merged:
        return None
    try:
        earlier = read_record(path)
    except ClaimError:
        return None
    if succeeded(earlier) and not succeeded(record):
        return "those of the last run that passed"
    # In `report --json shard*.json`, the shell makes the first shard the output.
    lost = {entry["key"] for entry in earlier["results"]} - {entry["key"] for entry in record["results"]}
    return "the earlier ones, which have other tests," if merged and lost else None
