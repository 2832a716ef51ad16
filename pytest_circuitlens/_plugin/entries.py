"""Turning what a test judged, and how the test ended, into its outcome and its entries in the record."""

from __future__ import annotations

import json
import traceback
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import pytest
from msgspec.structs import replace

from .._errors import ClaimError, ClaimFailed, Inconclusive, ModelUnavailable
from .._report import terminal
from .._report.baseline import Baseline, Damage, damage_in
from .._report.record import Entry, JudgedThreshold, Outcome, json_safe
from .._spec.results import listed
from .._study.predictions import quoted
from . import sources
from .running import RunningTest

if TYPE_CHECKING:
    from .._claim.claim import Claim

_WORST_FIRST = ("inconclusive", "failed", "skipped", "passed", "reported")
_UNJUDGED = "Only the test's own assertions, if any, were checked. To list a threshold, use assert_holds."


class Ending:
    """One phase of a claim test. `settle` corrects pytest's report and gives the entries."""

    def __init__(self, test: RunningTest, report: pytest.TestReport, error: BaseException | None) -> None:
        self._test, self._report, self._error = test, report, error
        self._judged = _merged(test.judged)
        self._entries = [entry for _, entry in self._judged]
        self._check = sources.parameters(test.item).get(sources.CHECK)

    def settle(self, test_key: str, baseline: Baseline | None) -> list[Entry]:
        self._refuse_false_expectation()
        if self._report.failed and isinstance(self._error, ClaimError | ClaimFailed | Inconclusive):
            self._drop_traceback(self._error)
        self._read_outcome()
        for entry in self._entries:
            key = f"{test_key}::{entry.metric}" if entry.metric else test_key
            repeats = self._test.keys.count(key)
            self._test.keys.append(key)
            entry.key, entry.nodeid = f"{key}#{repeats + 1}" if repeats else key, self._report.nodeid
        if baseline:
            self._compare(baseline)
        return self._entries

    def _refuse_false_expectation(self) -> None:
        """An xfail marker covers a missed threshold or a failed assertion, and what its `raises` names."""
        error = self._error
        if not hasattr(self._report, "wasxfail") or error is None or _is_failed_assertion(error):
            return
        if not any(marker.kwargs.get("raises") for marker in self._test.item.iter_markers("xfail")):
            self._fail()

    def _drop_traceback(self, error: BaseException) -> None:
        """Our errors explain themselves, so the user's line is all that the traceback has to add."""
        item = self._test.item
        if item.config.getoption("fulltrace"):
            return
        lines = [str(error), *getattr(error, "__notes__", ())]
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(item.path)]
        if frames and not isinstance(error, ModelUnavailable):
            lines += [
                "",
                f"{item.location[0]}:{frames[-1].lineno}: {type(error).__name__}",
                f"    {frames[-1].line}",
            ]
        self._report.longrepr = terminal.printable_lines("\n".join(lines))

    def _read_outcome(self) -> None:
        report, entries = self._report, self._entries
        expected = report.skipped and hasattr(report, "wasxfail")
        if report.failed and self._error is None and str(report.longrepr).startswith("[XPASS(strict)]"):
            self._unexpected_pass(str(report.longrepr).removeprefix("[XPASS(strict)]").strip())
        elif report.failed or expected:
            if not any(entry.is_failure for entry in entries) or not isinstance(self._error, _JUDGED):
                entries.append(self._entry_for_error())
        elif report.skipped:
            why = report.longrepr[2] if isinstance(report.longrepr, tuple) else ""
            if not any(entry.verdict == "skipped" for entry in entries):
                entries.append(self._blank("skipped", why.removeprefix("Skipped").removeprefix(": ") or None))
        elif report.when == "call" and not entries and not self._test.keys:
            entries.append(self._blank("passed", None if self._test.searched else _UNJUDGED))

        if not report.failed:
            # Whatever failed here was caught by the test or covered by its marker.
            reason = getattr(report, "wasxfail", "") or "The test expects this failure."
            for entry in entries:
                if entry.verdict == "failed":
                    entry.verdict, entry.reason = "known_failure", str(reason)
                elif entry.is_failure:
                    entry.expected = True
        if expected and (missed := self._headlines("known_failure")):
            report.wasxfail = "; ".join(filter(None, [report.wasxfail, missed]))

    def _unexpected_pass(self, why: str) -> None:
        reason = f"It is listed as a known failure ({why}), but it passes. Take it off the list."
        self._entries[:] = self._entries or [self._blank("passed", None)]
        for entry in self._entries:
            entry.verdict, entry.reason = "failed", reason
        self._report.longrepr = "\n".join(
            ["[XPASS(strict)] " + terminal.printable(reason), self._headlines("failed")]
        )

    def _compare(self, baseline: Baseline) -> None:
        report, claims = self._report, {id(entry): claim for claim, entry in self._judged}
        self._entries = [
            baseline.compare(e, partial(_damage, claims.get(id(e))), partial(_prompts, claims.get(id(e))))
            for e in self._entries
        ]
        if faults := [entry for entry in self._entries if entry.failed_baseline]:
            texts = [
                terminal.printable(e.reason) if e.comparable is False else terminal.explain(e) for e in faults
            ]
            # A regression's explanation has the missed threshold in it already.
            ours = self._error is None or isinstance(self._error, _JUDGED)  # None: a known failure passed
            told = ours and all(entry.failed_baseline for entry in self._entries if entry.is_failure)
            if report.failed and not told:
                texts.append(str(report.longrepr))
            self._fail()
            report.longrepr = "\n".join(dict.fromkeys(texts))

    def _fail(self) -> None:
        self._report.outcome = "failed"
        vars(self._report).pop("wasxfail", None)

    def _headlines(self, verdict: str) -> str:
        lines = (line for e in self._entries if e.verdict == verdict for line in terminal.headline(e))
        return terminal.printable("; ".join(lines))

    def _entry_for_error(self) -> Entry:
        """For a test that ended on something other than a helper's verdict."""
        error = self._error
        if isinstance(error, pytest.xfail.Exception):
            return self._blank("skipped", self._report.wasxfail)
        if isinstance(error, Inconclusive):
            return self._blank("inconclusive", str(error))
        first, *rest = (str(error or self._report.longrepr).strip() or type(error).__name__).split("\n")
        if error is None or _is_failed_assertion(error):
            # A first line that ends in a colon says little without the next.
            first += f" {' '.join(rest[0].split())}" if first.endswith(":") and rest else ""
            return replace(self._blank("failed", first), explanation=rest[:20])
        named = first if isinstance(error, ClaimError) else f"{type(error).__name__}: {first}"
        return self._blank("error", named)

    def _blank(self, verdict: Outcome, reason: str | None) -> Entry:
        metric = self._check.metric if self._check and not self._entries else None
        entry = Entry.blank(metric, verdict, reason)
        if metric and self._check and (threshold := self._check.threshold) is not None:
            entry.thresholds = [JudgedThreshold.of(threshold)]
        if (claim := self._test.claim_in_use) and verdict not in ("skipped", "error"):
            # The test may never have run its claim, which then need not be one that can run.
            with suppress(Exception), claim._opened() as study:
                entry.claim = claim._description(study)
        return entry


_JUDGED = (ClaimFailed, Inconclusive)


def properties(entries: Iterable[Entry]) -> list[tuple[str, object]]:
    """The values for JUnit XML, as numbers and text."""
    found: list[tuple[str, object]] = []
    for entry in entries:
        for name, quantity in entry.quantities.items():
            found += [
                (name if field == "value" else f"{name}.{field}", value)
                for field, value in quantity.numbers.items()
            ]
        prefix = f"{entry.metric}." if entry.metric else ""
        found.append((f"{prefix}verdict", entry.verdict))
        if entry.flags:
            found.append((f"{prefix}flags", ",".join(entry.flags)))
        if entry.claim:
            found.append(("model", terminal.printable(entry.claim.model)))
    return list(dict.fromkeys(found))


def _merged(judged: Iterable[tuple[Claim, Entry]]) -> list[tuple[Claim, Entry]]:
    """One entry for all the thresholds on one measurement."""
    merged: dict[str, tuple[Claim, Entry]] = {}
    for claim, entry in judged:
        measurement = json.dumps(json_safe([entry.metric, entry.claim, entry.options, entry.quantities]))
        first = merged.setdefault(measurement, (claim, entry))[1]
        if _WORST_FIRST.index(entry.verdict) < _WORST_FIRST.index(first.verdict):
            first.verdict, first.reason = entry.verdict, entry.reason
        first.thresholds += [threshold for threshold in entry.thresholds if threshold not in first.thresholds]
        first.flags += [flag for flag in entry.flags if flag not in first.flags]
    return list(merged.values())


def _is_failed_assertion(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):  # Hypothesis found several failures
        return all(map(_is_failed_assertion, error.exceptions))
    return isinstance(error, AssertionError | pytest.fail.Exception)


def _prompts(claim: Claim | None) -> list[str]:
    with suppress(Exception):  # as in _damage
        if claim:
            return [quoted(prompt) for prompt in claim.prompts[listed(len(claim.prompts))]]
    return []


def _damage(claim: Any) -> Damage:
    try:
        return damage_in(claim.measure("effect_size")._entry())
    except Exception:  # it only adds to an explanation, and an error in a report hook would end the session
        return {}
