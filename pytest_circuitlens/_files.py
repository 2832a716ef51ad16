"""Writing output files safely: atomically, with their permissions kept, and only over a file of the same type.

To add an output, define a `FileType` below. `write_output` writes one, and `check_output` checks its path
beforehand.
"""

from __future__ import annotations

import itertools
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ._errors import ClaimError

MAX_RESULTS_BYTES = 256 * 10**6
PLOT_MARKER = "data-generator", "pytest-circuitlens"  # an attribute of the <svg> element of each plot
# How many bytes to read to recognise a file. A page's heading comes after its title, which can be very long.
_HEAD = 2 * 10**6
_LOCK = ".circuitlens.lock"
_DRAFT = re.compile(r"\.[0-9a-f]{32}\.tmp")
_PATIENCE = 120  # seconds that one writer waits for another


class FileType(NamedTuple):
    """A type of output file. It is recognised by its content, as any release wrote it, and never by its name."""

    noun: str
    start: bytes  # a pattern that the file begins with
    # recognises a file that another tool has reformatted
    rearranged: Callable[[Path], bool] = lambda _: False

    def recognises(self, path: Path) -> bool:
        with path.open("rb") as file:
            head = file.read(_HEAD).removeprefix(b"\xef\xbb\xbf")
        return bool(re.match(self.start, head, re.DOTALL)) or self.rearranged(path)


def _holds_results(path: Path) -> bool:
    try:
        data = json.loads(path.read_bytes()) if path.stat().st_size <= MAX_RESULTS_BYTES else {}
        verdicts = [entry["verdict"] for entry in data["results"]]
        return isinstance(data["format"], int) and bool(verdicts or "exit_status" in data)
    except (LookupError, RecursionError, TypeError, ValueError):
        return False


RESULTS = FileType("a results file", rb'\{\s*"format": \d+,\s*"command": ', _holds_results)
PAGE = FileType("a report page", rb'\s*<!doctype html>.*?<h1>Circuit claims <span class="verdict ')
MARKDOWN = FileType("a Markdown report", rb"## Circuit claims: (passed|failed)\r?\n")
CSV = FileType("a CSV table of results", rb"claim,test,task,metric,quantity,threshold,options,")
LATEX = FileType("a LaTeX table of results", rb"% Circuit claims, written by pytest-circuitlens\.")
PLOT = FileType(
    "a plot of a report",
    rb'<svg [^>]*%b="%b"' % tuple(map(str.encode, PLOT_MARKER))
    # Plots from before the marker start like this. matplotlib's own have a prolog, line breaks and ids.
    + rb'|<svg [^>]*><defs><style type="text/css">\*\{stroke-linejoin: [^<]*</style></defs><g><g>',
)
CLAIM_FILE = FileType("a claim file", rb"""(.*?\n)?[ \t]*["']?format["']?[ \t]*=[ \t]*\d""")
MASK = FileType("a mask file", rb'.{8}\{"__metadata__":\{"circuitlens_mask":')
DIRECTION = FileType("a direction file", rb'.{8}\{"__metadata__":\{"circuitlens_direction":')


def obstacle(path: str | os.PathLike[str], kind: FileType) -> str | None:
    """Say why `path` must not be overwritten, or return None if it may be. An empty file always may be."""
    target = Path(os.path.realpath(path))
    try:
        if not target.exists():
            return None
        if not target.is_file():
            return "it is not a regular file"
        if not os.access(target, os.W_OK):
            return "it is read-only"
        if target.stat().st_size and not kind.recognises(target):
            return f"it exists and does not look like {kind.noun}, so its content would be lost"
    except OSError as error:
        return str(error.strerror)
    return None


def check_output(path: str | os.PathLike[str], kind: FileType) -> None:
    if cause := obstacle(path, kind):
        raise ClaimError(f"Cannot write {path}: {cause}. Choose another path, or move it away.")


def write_output(
    path: str | os.PathLike[str], content: str | bytes, kind: FileType, *, like: Path | None = None
) -> None:
    """Write to a path that the user chose, unless that would replace a file of another type."""
    with writing(path):
        check_output(path, kind)
        write_atomically(path, content, like=like)


@contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[None]:
    """Lock the file's folder against other runs, and delete the temporary files that killed runs left there."""
    from filelock import FileLock, Timeout

    folder = Path(os.path.realpath(path)).parent
    with ExitStack() as held:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock = FileLock(folder / _LOCK, timeout=_PATIENCE, is_singleton=True)
            is_outermost = not lock.is_locked
            held.enter_context(lock)
        except Timeout:
            raise ClaimError(
                f"Cannot write {path}: another run has been writing to that folder for {_PATIENCE} seconds. "
                "Resume or stop that run."
            ) from None
        except OSError as error:
            raise _unwritable(path, error) from None
        if is_outermost:
            held.callback(remove, folder / _LOCK)
            for draft in folder.glob(".*.tmp"):
                if _DRAFT.fullmatch(draft.name):
                    remove(draft)
        yield


def write_beside(
    path: Path,
    ending: str,
    content: bytes,
    kind: FileType,
    *,
    spare: Callable[[Path], bool] = lambda _: False,
) -> Path:
    """Write `content` to `path.ending`, and return where it went.

    An earlier file there is overwritten only if `spare` accepts it, and is otherwise moved to a numbered
    name. The user did not choose these names, so a file of another type stays where it is and ours takes the
    next number.
    """

    def is_ours(other: Path) -> bool:
        return not os.path.lexists(other) or not (other.is_symlink() or obstacle(other, kind))

    def is_free(other: Path) -> bool:
        return not other.exists() or other.read_bytes() == content or spare(other)

    names = (Path(f"{path}.{ending}-{n}" if n > 1 else f"{path}.{ending}") for n in itertools.count(1))
    with writing(Path(f"{path}.{ending}")):
        first = next(ours := filter(is_ours, names))
        if not is_free(first):
            write_atomically(next(filter(is_free, ours)), first.read_bytes(), like=first)
        write_atomically(first, content, like=path)
    return first


def remove(path: Path) -> None:
    """Delete a file that is no longer needed, and ignore any failure."""
    with suppress(OSError):
        path.unlink()


def write_atomically(path: str | os.PathLike[str], content: str | bytes, *, like: Path | None = None) -> None:
    """Replace `path` in one step, creating its folder if necessary. A new file gets the permissions of `like`."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        earlier = next((p for p in (target, like) if p and p.exists()), None)
        try:
            # Start private, so that a private file's new content is never readable by others.
            draft.touch(0o600 if earlier else 0o666, exist_ok=False)
            draft.write_bytes(content.encode() if isinstance(content, str) else content)
            if earlier:
                _copy_access(earlier, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise _unwritable(path, error) from None


def _unwritable(path: str | os.PathLike[str], error: OSError) -> ClaimError:
    return ClaimError(f"Cannot write {path}: {error.strerror}. Choose a path that can be written.")


def _copy_access(source: Path, draft: Path) -> None:
    """Copy the group, owner and mode, as far as this user and this file system allow."""
    with suppress(OSError, AttributeError):  # Windows has no chown
        os.chown(draft, -1, source.stat().st_gid)
        os.chown(draft, source.stat().st_uid, -1)
    with suppress(OSError):
        shutil.copymode(source, draft)
