"""Saving a results file: checking its path before the run, and never losing a better file that is already there."""

from __future__ import annotations

import os
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

from .._errors import ClaimError
from .._files import RESULTS, FileType, check_output, write_beside, write_output, writing
from .._record.reading import read_record
from .._record.record import Record
from .._record.serialising import to_json
from .matching import model_of


def check_writable(path: Path, kind: FileType | None) -> None:
    """Refuse a path that could not be written later. With no `kind`, the path is a folder. Nothing is created."""
    try:
        target = Path(os.path.realpath(path))
        if kind is None and target.exists() and not target.is_dir():
            cause = "it is not a folder"
        elif kind and target.suffix in (".py", ".toml", ".jsonl"):
            # If the user forgot the flag's value, it took the next argument, which is probably a test file.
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


def stamp(path: Path | None) -> tuple[int, ...] | None:
    """Return a value that changes whenever the file is written."""
    with suppress(OSError):
        if path:
            status = path.stat()
            return status.st_ino, status.st_mtime_ns, status.st_size
    return None


def save_results(
    record: Record, path: Path, *, keep_earlier: bool, as_found: tuple[int, ...] | None
) -> tuple[Path, str]:
    """Write the record. Returns the path that it went to, and a sentence that tells the user.

    With `keep_earlier`, an existing file stays and the record goes beside it. Otherwise the existing file is
    replaced, and is kept as `.previous` if it has results that the record lacks. `as_found` is its stamp when
    the run began.
    """
    with writing(path):
        if path.exists() and keep_earlier:
            aside = _write_beside(path, "new", to_json(record).encode(), record)
            return aside, f"Kept the earlier {path.name}. This run's results are in {aside}"
        kept = ""
        if path.is_file() and path.stat().st_size:
            check_output(path, RESULTS)
            earlier = _readable(path)
            if worth := _worth_keeping(earlier, record, is_fresh=stamp(path) != as_found):
                kept = f", and {worth} in {_write_beside(path, 'previous', path.read_bytes(), earlier).name}"
        write_output(path, to_json(record), RESULTS)
    return path, f"Results are in {path}{kept}"


def _write_beside(path: Path, ending: str, content: bytes, record: Record | None) -> Path:
    """Write a copy beside `path`. It replaces an older copy only if it has all of that one's tests."""

    def is_spare(older: Path) -> bool:
        if (
            record is None
            or (other := _readable(older)) is None
            or (other.succeeded and not record.succeeded)
        ):
            return False
        return _runs(other) <= _runs(record)

    return write_beside(path, ending, content, RESULTS, spare=is_spare)


def _readable(path: Path) -> Record | None:
    with suppress(ClaimError):
        return read_record(path)
    return None


def _runs(record: Record) -> set[tuple[str, str | None]]:
    return {(entry.key, model_of(entry)) for entry in record.results if entry.was_judged}


def _worth_keeping(earlier: Record | None, record: Record, *, is_fresh: bool) -> str | None:
    """Describe what the earlier file has that the record lacks, or return None if nothing would be lost."""
    if earlier is None:
        return "the earlier file, which this version cannot read,"
    if is_fresh:
        return "those that another run wrote there meanwhile"
    if earlier.succeeded and not record.succeeded:
        return "those of the last run that passed"
    # Count the keys, since a key has one entry for each model.
    then, now = (Counter(e.key for e in one.results if e.was_judged) for one in (earlier, record))
    return "the earlier ones, which have other tests," if then - now else None
