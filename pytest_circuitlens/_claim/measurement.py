"""Measurement and Verdict: a metric's quantities, and how they stand against a threshold."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from .._errors import ClaimError, NotANumber, UnknownKey, first_few
from .._report import tables, terminal
from .._report.record import NUMBERS, Description, Entry, Estimate, JudgedThreshold, json_safe
from .._spec.catalogue import LOW, METRICS, quantity_named
from .._spec.results import Finding, Quantity
from .._spec.threshold import Threshold, flags_of_pass, meets

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

Outcome = Literal["passed", "failed", "inconclusive", "reported", "skipped"]


class Measurement(Mapping[str, Quantity]):
    """One metric's quantities by name, each with its `value`, intervals and `control`."""

    def __init__(self, metric: str, finding: Finding, options: Mapping[str, Any], claim: Description) -> None:
        self.metric = metric
        self.details = finding.details
        self.notes = tuple(finding.notes)
        self._finding = finding
        self._options = options
        self._claim = claim

    def __getitem__(self, name: str) -> Quantity:
        try:
            found = self._finding.quantities[quantity_named(name)]
        except (ClaimError, KeyError):
            raise UnknownKey(f"{self.metric} has no quantity {name!r}. It has: {', '.join(self)}.") from None
        return Quantity(*(getattr(found, number) for number in NUMBERS))

    def __iter__(self) -> Iterator[str]:
        return iter(self._finding.quantities)

    def __len__(self) -> int:
        return len(self._finding.quantities)

    def __repr__(self) -> str:
        return terminal.table([self._entry()])

    def _not_a_number(self, *_: object) -> NoReturn:
        name = next(iter(self), self.metric)
        raise NotANumber(
            f"A measurement of {self.metric} is not a number. For one, add [{name!r}].value. To test it and "
            f"have it reported, write a threshold, as in assert_holds(q.{name} > 0.7)."
        )

    __lt__ = __le__ = __gt__ = __ge__ = __float__ = _not_a_number

    def __bool__(self) -> NoReturn:
        name = next(iter(self), self.metric)
        raise NotANumber(
            f"A measurement of {self.metric} is neither true nor false. Judge a threshold, as in "
            f"assert_holds(q.{name} > 0.7) or assert claim.judge(q.{name} > 0.7)."
        )

    def plot(self) -> Figure:
        """The plot that the HTML report shows for this metric."""
        from .._report import plots

        return plots.figure(self._entry())

    def to_frame(self) -> DataFrame:
        """A row for each quantity, with its value, intervals and control."""
        return tables.to_frame([self._entry()], judged=False)

    def _explained_by(self, sentences: list[str]) -> Measurement:
        finding = replace(self._finding, explanation=[*self._finding.explanation, *sentences])
        return Measurement(self.metric, finding, self._options, self._claim)

    def _entry(self) -> Entry:
        """As the results record holds it, before any threshold is judged."""
        finding, entry = self._finding, Entry.blank(self.metric)
        entry.claim = self._claim.with_controls(finding.controls)
        entry.quantities = {name: Estimate.of(quantity) for name, quantity in finding.quantities.items()}
        entry.details, entry.options = json_safe(finding.details), json_safe(self._options)
        entry.explanation, entry.notes = (
            list(finding.explanation),
            [*finding.notes, *finding.unjudged.values(), *finding.lower_bounds.values()],
        )
        return entry


@dataclass(frozen=True, repr=False)
class Verdict:
    """The outcome of one threshold, or of a report-only metric. It is true if it passed or was reported."""

    metric: str
    threshold: Threshold | None
    outcome: Outcome
    flags: tuple[str, ...] = ()  # of FLAGS
    reason: str | None = None  # why it could not be judged or computed
    measurement: Measurement | None = None

    @property
    def quantity(self) -> str:
        return self.metric if self.threshold is None else self.threshold.quantity

    @property
    def passed(self) -> bool:
        return self.outcome in ("passed", "reported")

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return repr(Verdicts([self]))

    def to_frame(self) -> DataFrame:
        return Verdicts([self]).to_frame()

    def _entry(self) -> Entry:
        entry = Entry.blank(self.metric) if self.measurement is None else self.measurement._entry()
        entry.verdict, entry.flags, entry.reason = self.outcome, list(self.flags), self.reason
        if self.threshold is not None:
            met = None if self.outcome in ("inconclusive", "skipped") else self.outcome == "passed"
            entry.thresholds = [JudgedThreshold.of(self.threshold, met, self.flags)]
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
        judged = [verdict for verdict in self if verdict.outcome != "skipped"]
        return all(judged) and any(verdict.threshold is not None for verdict in judged)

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
    name = threshold.quantity
    if reason := finding.unjudged.get(name):
        return Verdict(metric, threshold, "inconclusive", reason=reason, measurement=measurement)
    met = meets(measurement[name].value, threshold)
    if (reason := finding.lower_bounds.get(name)) and met != (threshold.comparison[0] == ">"):
        return Verdict(metric, threshold, "inconclusive", reason=reason, measurement=measurement)
    if not met:
        return Verdict(metric, threshold, "failed", seen, measurement=measurement)
    superiority = measurement["superiority"].value if "superiority" in finding.quantities else None
    flags = flags_of_pass(
        measurement[name], threshold, uninformative=name in finding.uninformative, superiority=superiority
    )
    return Verdict(metric, threshold, "passed", flags + seen, measurement=measurement)
