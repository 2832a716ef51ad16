"""The results of the whole run: gathered from the tests' reports, saved, and shown."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from itertools import combinations
from typing import TYPE_CHECKING, Any

import pytest

from .._errors import ClaimError
from .machine import to_worker
from .options import SETTINGS, Settings
from .selection import LEFT_OUT

if TYPE_CHECKING:
    from .._report.baseline import Baseline
    from .._report.record import Entry, Record


def check_files(settings: Settings) -> Baseline | None:
    """Refuse bad paths before any model runs, and give the baseline."""
    files = {"json": settings.json, "html": settings.html, "baseline": settings.baseline}
    if not (any(files.values()) or settings.cache):
        return None
    from .._files import PAGE, RESULTS
    from .._report.baseline import Baseline
    from .._report.outputs import check_writable, read_record, same_file
    from .._report.terminal import printable

    for one, other in combinations(files, 2):
        if "html" in (one, other) and same_file(files[one], files[other]):
            raise pytest.UsageError(
                f"--circuit-{one} and --circuit-{other} name one file. Give each its own."
            )
    try:
        for name, kind in (("json", RESULTS), ("html", PAGE), ("cache", None)):
            if path := getattr(settings, name):
                check_writable(path, kind)
        name = "baseline"
        return Baseline(read_record(settings.baseline), settings.tolerance) if settings.baseline else None
    except ClaimError as error:
        raise pytest.UsageError(f"--circuit-{name}: {printable(error)}") from None


def sent_baseline(told: dict[str, Any]) -> Baseline | None:
    """The baseline in an xdist worker."""
    if "baseline" not in told:
        return None
    from .._report.baseline import Baseline
    from .._report.record import Record, from_json

    return Baseline(from_json(told["baseline"], Record), told["tolerance"])


class Results:
    """Lives in the controller, so a run with xdist is reported as a serial one is."""

    def __init__(self, config: pytest.Config, baseline: Baseline | None) -> None:
        self._config = config
        self._settings = config.stash[SETTINGS]
        self._baseline = baseline
        self._entries: list[tuple[int, Entry]] = []
        self._unavailable: set[str] = set()
        self._cut_short = False
        self._collected: Sequence[str] = ()  # by xdist's workers
        self._crashed: list[str] = []
        self._summary = ""

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        # A remote worker does not have the file.
        if self._baseline:
            from .._report.record import to_json

            to_worker(node)["baseline"] = to_json(self._baseline.record, indent=None)
            to_worker(node)["tolerance"] = self._baseline.tolerance

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._cut_short |= report.failed

    def pytest_keyboard_interrupt(self) -> None:
        self._cut_short = True

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._collected = ids

    @pytest.hookimpl(optionalhook=True, wrapper=True)
    def pytest_handlecrashitem(self, report: pytest.TestReport) -> Generator[None, object, object]:
        answer = yield  # another plugin may have the test run again
        self._cut_short = True
        if report.failed:
            self._crashed.append(report.nodeid)
        return answer

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        sent = getattr(report, "circuitlens", None)
        if not sent or str(report.outcome) == "rerun":
            return
        from .._report.record import Entry, from_json

        # pytest keeps every report, and an edge circuit's entries are large.
        for entry in from_json(sent.pop("entries", "[]"), list[Entry]):
            if self._entries and entry.claim == self._entries[-1][1].claim:
                entry.claim = self._entries[-1][1].claim
            self._entries.append((sent["place"], entry))
        if sent["unavailable"] in self._unavailable:
            path, line, _ = report.location
            report.outcome = "skipped"
            report.longrepr = (path, (line or 0) + 1, "its model is unavailable: see the error")
        elif sent["unavailable"]:
            self._unavailable.add(sent["unavailable"])

    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, Any] | None:
        sent = getattr(report, "circuitlens", None)
        if not sent or report.when != "call" or not report.passed or hasattr(report, "wasxfail"):
            return None
        if type(report) is not pytest.TestReport:  # a subtest
            return None
        if sent["reported"]:
            return "reported", "r", ("REPORTED", {"cyan": True})
        if sent["flags"]:
            return "passed", ".", (f"PASSED ({', '.join(sent['flags'])})", {"yellow": True})
        return None

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        settings, option = self._settings, self._config.option
        wanted = self._entries or settings.json or settings.html or settings.baseline
        if not wanted or any(getattr(option, name, False) for name in _NO_TESTS_RUN):
            return
        from .._report import across
        from .._report.record import make_record
        from .._report.terminal import printable, summary
        from .crashes import crash_entry
        from .rerun import rerun_command

        crashes = [crash_entry(self._config, nodeid, self._collected) for nodeid in self._crashed]
        entries = [entry for _, entry in sorted(self._entries + crashes, key=lambda placed: placed[0])]
        stopped = self._cut_short or session.shouldstop or session.shouldfail
        finished = not stopped and session.exitstatus in _ORDINARY_ENDS
        problems = list(self._problems(entries)) if finished else []
        if problems and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        record = make_record(
            entries,
            command=rerun_command(self._config),
            finished=finished,
            exit_status=int(session.exitstatus),
            problems=problems,
        )
        if self._baseline:
            record.baseline = self._baseline.overview(entries, self._config.stash.get(LEFT_OUT, []))
        saved: list[str] = []
        try:
            saved.extend(self._save(record))
        except ClaimError as error:
            record.problems.append(str(error))
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
        for entry in entries:
            if entry.verdict == "error" and any(
                why.startswith(entry.reason or "") for why in self._unavailable
            ):
                entry.reason = (
                    "the model is unavailable"  # the file has the cause, and the error has shown it
                )
        sections = [summary(record), *across.summaries(record), "\n".join(map(printable, saved))]
        self._summary = "\n\n".join(filter(None, sections))

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._summary:
            terminalreporter.write_sep("=", "circuit claims")
            for line in self._summary.split("\n"):
                terminalreporter.write_line(line)

    def _problems(self, entries: list[Entry]) -> Iterator[str]:
        """Ways to fail that belong to no one test."""
        verdicts = {entry.verdict for entry in entries}
        if verdicts == {"skipped"}:
            yield "Every claim was skipped, so nothing was judged and the run fails."
        elif self._baseline and "error" not in verdicts and not any(e.compared_with for e in entries):
            yield (
                "The baseline matches no test of this run, so nothing was compared and the run fails. "
                "Give the results of these claims, or make a new baseline with --circuit-json."
            )

    def _save(self, record: Record) -> Iterator[str]:
        from .._files import PAGE, write_output
        from .._report.outputs import same_file, save_results

        settings = self._settings
        if settings.adaptive and (settings.json or settings.baseline):
            yield "--circuit-adaptive had no effect: a run that writes or reads a baseline uses every prompt"
        if settings.json:
            replaces_baseline = same_file(settings.json, settings.baseline)
            covers_baseline = self._baseline and not self._baseline.unmatched(record.results)
            fit = record.is_whole and (not replaces_baseline or (record.succeeded and covers_baseline))
            yield save_results(record, settings.json, keep_earlier=not fit)
        if settings.html and settings.html.exists() and not record.is_whole:
            yield f"Kept the earlier {settings.html.name}, since this run stopped early or judged nothing"
        elif settings.html:
            from .._report.page import render_page

            write_output(settings.html, render_page(record), PAGE)
            yield f"The report is in {settings.html}"


_NO_TESTS_RUN = ("collectonly", "setuponly", "showfixtures", "show_fixtures_per_test", "cacheshow")
_ORDINARY_ENDS = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)
