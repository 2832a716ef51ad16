"""A plugin may run a failed test again. That can cure a crash, but a verdict that changes has only been tuned."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .._record.record import Entry

_NOTE = "An earlier attempt at this test ended so. A retry can cure a crash, but not a verdict."


class Retries:
    """One test's misses and regressions, through all its attempts."""

    def __init__(self) -> None:
        self.attempt = 0
        self.earlier: dict[
            str, tuple[Entry, str]
        ] = {}  # by key, with its phase: those that have not recurred yet
        self._faults: dict[str, tuple[Entry, str]] = {}
        self._passed: set[str] = set()

    def begin(self) -> None:
        self.attempt += 1
        self.earlier, self._passed = dict(self._faults), set()

    def settle(self, entries: Sequence[Entry], phase: str, *, can_fail: bool) -> list[Entry]:
        """Note one phase's entries. Gives the earlier faults that this attempt would hide, if its report `can_fail`."""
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
