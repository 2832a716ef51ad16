"""Verdict: how a measurement stands against a threshold, and whether a flag takes the evidence away."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from msgspec import structs

from .._errors import ClaimError, first_few
from .._models.workspace import current_workspace
from .._record.record import Doubt, Entry, JudgedThreshold
from .._report import doubts, tables, terminal
from .._spec.catalogue import HIGH, LOW, METRIC_OF, METRICS
from .._spec.threshold import Threshold, meets
from .measurement import Measurement
from .watching import watcher

if TYPE_CHECKING:
    from pandas import DataFrame

Outcome = Literal["passed", "failed", "inconclusive", "reported", "skipped"]


@dataclass(frozen=True, repr=False)
class Verdict:
    """The outcome of one threshold, or of a report-only metric. It is true if it passed or was reported."""

    metric: str
    threshold: Threshold | None
    _outcome: Outcome
    flags: tuple[str, ...] = ()  # of FLAGS
    reason: str | None = (
        None  # why it could not be judged or computed, or why a value that is met still fails
    )
    measurement: Measurement | None = None
    _doubts: tuple[Doubt, ...] = ()  # only a value that meets its threshold has any

    @property
    def outcome(self) -> Outcome:
        """Unlike the verdict's truth, this tells a miss from what could not be judged."""
        if test := watcher():
            test.examined(self)
        return self._outcome

    @property
    def quantity(self) -> str:
        return self.metric if self.threshold is None else self.threshold.quantity

    @property
    def passed(self) -> bool:
        return _answered([self], self._is_true)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return repr(Verdicts([self]))

    def to_frame(self) -> DataFrame:
        return Verdicts([self]).to_frame()

    @property
    def _is_true(self) -> bool:
        return self._outcome in ("passed", "reported")

    def _entry(self) -> Entry:
        entry = Entry.blank(self.metric) if self.measurement is None else self.measurement._entry()
        entry.verdict, entry.flags, entry.reason = self._outcome, list(self.flags), self.reason
        if self.threshold is not None:
            is_judged = self._outcome in ("passed", "failed")
            met = (self._outcome == "passed" or bool(self._doubts)) if is_judged else None
            entry.thresholds = [JudgedThreshold.of(self.threshold, met, self.flags)]
            entry.thresholds[0].doubts = list(self._doubts)
        return entry


class Verdicts(tuple[Verdict, ...]):
    """What `Claim.judge` gives. It is true only if every verdict is, so `assert claim.judge(...)` can fail.

    With no threshold among them it could not, so asking for its truth is then an error. Skipped verdicts do not
    count, and if every threshold was skipped it is false.
    """

    @property
    def passed(self) -> bool:
        if all(verdict.threshold is None for verdict in self):
            metrics = list(dict.fromkeys(verdict.metric for verdict in self))
            name, direction = next(iter(METRICS[metrics[0]].quantities.items()))
            raise ClaimError(
                f"With no threshold, {first_few(metrics)} can neither pass nor fail. Give one, as in "
                f"claim.judge(q.{name} {'<' if direction == LOW else '>'} 0.5)."
            )
        judged = [verdict for verdict in self if verdict._outcome != "skipped"]
        return _answered(
            self, all(v._is_true for v in judged) and any(v.threshold is not None for v in judged)
        )

    def __bool__(self) -> bool:
        return self.passed

    def to_frame(self) -> DataFrame:
        """A row for each threshold, with its verdict and flags, and one for each other quantity."""
        return tables.to_frame([verdict._entry() for verdict in self], judged=True)

    def __repr__(self) -> str:
        several = len({verdict.metric for verdict in self}) > 1
        return terminal.table([verdict._entry() for verdict in self], summarised=several)


def verdict_on(measurement: Measurement, threshold: Threshold | None) -> Verdict:
    metric, finding = measurement.metric, measurement._finding
    seen = ("in_sample",) if finding.in_sample else ()
    if threshold is None:
        return Verdict(metric, None, "reported", seen, measurement=measurement)
    name, comparison, bound = threshold.quantity, threshold.comparison, threshold.bound
    if reason := finding.unjudged.get(name):
        return Verdict(metric, threshold, "inconclusive", reason=reason, measurement=measurement)
    met = meets(measurement[name].value, threshold)
    if (reason := finding.lower_bounds.get(name)) and met != (comparison[0] == ">"):
        return Verdict(metric, threshold, "inconclusive", reason=reason, measurement=measurement)
    if not met:
        return Verdict(metric, threshold, "failed", seen, measurement=measurement)
    positive = METRIC_OF[name].quantities[name] == (HIGH if comparison[0] == ">" else LOW)
    effect, allow = current_workspace().strictness.effect, measurement._claim.allow or ()
    found = tuple(
        structs.replace(doubt, effect=effect(str(doubt.flag), name, comparison, bound, allow))
        for doubt in doubts.of_pass(measurement._entry(), name, comparison, bound, positive=positive)
    )
    flags, reason = tuple(str(doubt.flag) for doubt in found), refusal(found)
    return Verdict(metric, threshold, "failed" if reason else "passed", flags, reason, measurement, found)


def refusal(found: Sequence[Doubt]) -> str | None:
    """Why a value that meets its threshold fails, if it does."""
    failing = {str(doubt.flag): doubt.effect for doubt in found if doubt.fails}
    if not failing:
        return None
    flags = " and ".join(failing)
    if options := [effect for effect in failing.values() if effect != "default"]:
        return f"The value meets the threshold, but {options[0]} fails a pass that is {flags}."
    return (
        f"The value meets the threshold, but a pass that is {flags} is no evidence for the circuit. Correct the "
        f"claim, list this test as a known failure, or accept the flag with allow={list(failing)!r}."
    )


def _answered(verdicts: Sequence[Verdict], answer: bool) -> bool:
    if test := watcher():
        test.asked(verdicts, answer)
    return answer
