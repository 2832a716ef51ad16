"""Writing the run's JSON file and HTML page, each with the exit status that the run really ends with."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pytest

from .._errors import ClaimError
from .._files import PAGE, RESULTS, FileType, check_output, write_beside, write_output, writing
from .._record.record import Record
from .._record.serialising import to_json
from .._report.baseline import Baseline
from .._report.outputs import same_file, save_results, stamp
from .._report.publishing import Scrubber
from .options import SETTINGS


class _Written(NamedTuple):
    path: Path
    kind: FileType
    render: Callable[[Record], str]
    status: int
    stamp: object


class ResultFiles:
    def __init__(self, config: pytest.Config, baseline: Baseline | None) -> None:
        self._settings, self._root, self._baseline = config.stash[SETTINGS], config.rootpath, baseline
        self._as_found = {path: stamp(path) for path in (self._settings.json, self._settings.html)}
        self._written: list[_Written] = []
        self._run: tuple[Record, pytest.Session] | None = None

    def save(self, record: Record, session: pytest.Session) -> list[str]:
        """Write both files, and return sentences that say where.

        If one fails, the run fails but the other is written.
        """
        self._run, said = (record, session), []
        # Write the page first. If that fails, so does the run, which changes which earlier results are kept.
        for path, save in ((self._settings.html, self._save_page), (self._settings.json, self._save_json)):
            try:
                said += [save(record, path)] if path else []
            except Exception as error:
                why = (
                    str(error)
                    if isinstance(error, ClaimError)
                    else f"Cannot write {path}: {type(error).__name__}."
                )
                record.problems.append(Scrubber(self._root).text(why))
                session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
                record.exit_status = int(session.exitstatus)
        self.correct_status()
        return said[::-1]

    def correct_status(self) -> None:
        """Rewrite any file whose recorded exit status differs from the session's, which another plugin may change."""
        if self._run is None:
            return
        record, session = self._run
        record.exit_status = int(session.exitstatus)
        for file in [file for file in self._written if file.status != record.exit_status]:
            self._written.remove(file)
            with suppress(ClaimError), writing(file.path):  # the run has failed already
                if stamp(file.path) == file.stamp:
                    write_output(file.path, file.render(record), file.kind)
                    self._note(file.path, file.kind, file.render, record)

    def _save_json(self, record: Record, path: Path) -> str:
        replaces_baseline = same_file(path, self._settings.baseline)
        covers_baseline = self._baseline and not self._baseline.unmatched(record.results)
        fit = record.is_whole and (not replaces_baseline or (record.succeeded and covers_baseline))
        with writing(path):
            written, said = save_results(record, path, keep_earlier=not fit, as_found=self._as_found[path])
            self._note(written, RESULTS, to_json, record)
        return said

    def _save_page(self, record: Record, path: Path) -> str:
        from .._report.page import render_page

        if path.exists() and not record.is_whole:
            return f"Kept the earlier {path.name}, since this run stopped early or judged nothing"
        page, kept = render_page(record), ""
        with writing(path):
            check_output(path, PAGE)
            if path.exists() and stamp(path) != self._as_found[path]:
                aside = write_beside(path, "previous", path.read_bytes(), PAGE)
                kept = f", and the one that another run wrote there meanwhile in {aside.name}"
            write_output(path, page, PAGE)
            self._note(path, PAGE, render_page, record)
        return f"The report is in {path}{kept}"

    def _note(self, path: Path, kind: FileType, render: Callable[[Record], str], record: Record) -> None:
        self._written.append(_Written(path, kind, render, record.exit_status, stamp(path)))
