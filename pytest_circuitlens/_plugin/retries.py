"""Plugins such as pytest-rerunfailures retry a failed test. A retry may fix a crash, but must not undo a verdict."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .._record.record import Entry

_NOTE = "An earlier attempt at this test ended so. A retry can cure a crash, but not a verdict."


class Retries:
    """Remembers one test's misses and regressions across all of its attempts."""

    def __init__(self) -> None:
        self.attempt = 0
        # By key, the faults of earlier attempts that have not recurred in this one, each with its phase.
        self.earlier: dict[str, tuple[Entry, str]] = {}
        self._faults: dict[str, tuple[Entry, str]] = {}
        self._passed: set[str] = set()

    def begin(self) -> None:
        self.attempt += 1
        self.earlier, self._passed = dict(self._faults), set()

    def settle(self, entries: Sequence[Entry], phase: str, *, can_fail: bool) -> list[Entry]:
        """Record one phase's entries.

        If its report `can_fail`, return the earlier faults that this attempt would hide.
        """
        for entry in entries:
            if entry.failed_baseline or (entry.verdict == "failed" and entry.thresholds):
                self._faults.setdefault(entry.key, (entry, phase))
                self.earlier.pop(entry.key, None)
            elif entry.verdict == "passed":
                self._passed.add(entry.key)
        due = [key for key, (_, then) in self.earlier.items() if then != "teardown" or phase == "teardown"]
        found = [self.earlier.pop(key)[0] for key in due] if can_fail else []
        hidden = [entry for entry in found if entry.failed_baseline or entry.key in self._passed]
        for entry in hidden:
            entry.notes = list(dict.fromkeys([*entry.notes, _NOTE]))
        return hidden
