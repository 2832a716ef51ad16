"""Results files: reading one, checking where one will go, and saving one without losing a better one."""

from __future__ import annotations

import itertools
import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import msgspec

from .._errors import ClaimError
from .._files import MAX_RESULTS_BYTES, RESULTS, Kind, check_output, obstacle, write_output
from .record import FORMAT, Record, json_safe, to_json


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
        data = json_safe(json.loads(content))
    except (ValueError, RecursionError) as error:
        raise ClaimError(f"{path} is not JSON ({error}). {hint}") from None
    version = data.get("format") if isinstance(data, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise ClaimError(
            f"{path} has format {version}, which is newer than format {FORMAT}. Upgrade pytest-circuitlens."
        )
    try:
        return msgspec.convert(data, Record)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ClaimError(f"{path} is not a results file: {error}. {hint}") from None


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
    names = (Path(f"{path}.{ending}-{n}" if n > 1 else f"{path}.{ending}") for n in itertools.count(1))
    aside = next(p for p in names if not os.path.lexists(p) or not (p.is_symlink() or obstacle(p, RESULTS)))
    write_output(aside, content, RESULTS, like=path)
    return aside


def _worth_keeping(path: Path, record: Record, *, merged: bool) -> str | None:
    """What the file holds that the record does not make up for."""
    if record.succeeded and not merged:
        return None
    try:
        earlier = read_record(path)
    except ClaimError:
        return None
    if earlier.succeeded and not record.succeeded:
        return "those of the last run that passed"
    # In `report --json shard*.json`, the shell makes the first shard the output.
    lost = {entry.key for entry in earlier.results} - {entry.key for entry in record.results}
    return "the earlier ones, which have other tests," if merged and lost else None
