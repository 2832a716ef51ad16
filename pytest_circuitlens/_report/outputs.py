"""Results files: reading one, checking where one will go, and saving one without losing a better one."""

from __future__ import annotations

import json
import math
import os
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import msgspec

from .._errors import ClaimError
from .._files import MAX_RESULTS_BYTES, RESULTS, Kind, check_output, write_beside, write_output, writing
from .._record.record import FORMAT, Record, to_json
from .._text import check_json_size
from . import doubts
from .matching import model_of


def read_record(path: Path) -> Record:
    """A results file, checked and with every optional field filled in. It may come from a stranger."""
    hint = "Give a file that --circuit-json wrote."
    try:
        if not path.is_file():
            raise ClaimError(f"There is no results file {path}. {hint}")
        if path.stat().st_size > MAX_RESULTS_BYTES:
            raise ClaimError(f"{path} is over the limit of {MAX_RESULTS_BYTES // 10**6} MB. {hint}")
        content = path.read_bytes()
    except OSError as error:
        raise ClaimError(f"Cannot read {path}: {error.strerror}. {hint}") from None
    try:
        check_json_size(text := content.decode(json.detect_encoding(content), "surrogatepass"), path)
        data = json.loads(text, parse_float=_finite, parse_constant=_finite)
    except ClaimError:
        raise
    except (ValueError, RecursionError) as error:
        raise ClaimError(f"{path} is not JSON ({error}). {hint}") from None
    version = data.get("format") if isinstance(data, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise ClaimError(
            f"{path} has format {version}, which is newer than format {FORMAT}. Upgrade pytest-circuitlens."
        )
    try:
        record = msgspec.convert(data, Record)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ClaimError(f"{path} is not a results file: {error}. {hint}") from None
    for entry in record.results if record.format < 3 else ():
        doubts.add_to_old(entry)
    return record


def _finite(text: str) -> float | None:
    return number if math.isfinite(number := float(text)) else None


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


def stamp(path: Path | None) -> tuple[int, ...] | None:
    """Changes whenever the file is written."""
    with suppress(OSError):
        if path:
            status = path.stat()
            return status.st_ino, status.st_mtime_ns, status.st_size
    return None


def save_results(
    record: Record, path: Path, *, keep_earlier: bool, as_found: tuple[int, ...] | None
) -> tuple[Path, str]:
    """Write the record, and give its path with a sentence on it. `as_found` is the file's stamp when the run began.

    A file that the run must not replace gets the record beside it. One that is replaced is kept if it had more.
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
    """An older copy gives way only if this one makes up for it."""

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
    """What the file holds that the record does not make up for."""
    if earlier is None:
        return "the earlier file, which this version cannot read,"
    if is_fresh:
        return "those that another run wrote there meanwhile"
    if earlier.succeeded and not record.succeeded:
        return "those of the last run that passed"
    # Counted, since a key has an entry for each model.
    then, now = (Counter(e.key for e in one.results if e.was_judged) for one in (earlier, record))
    return "the earlier ones, which have other tests," if then - now else None
