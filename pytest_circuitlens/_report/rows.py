"""One claim's results as rows, each with its own verdict. Every table, in every format, is drawn from these."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .._record.record import Entry, Estimate, JudgedThreshold
from .._spec.catalogue import shown_name
from .._spec.results import OF_THE_MODEL

# The quantities that come with every metric, each with the metric that it belongs to.
OF_EVERY_METRIC = dict.fromkeys(OF_THE_MODEL, "full_score") | {"unexplained_variance": "unexplained_variance"}


class Line(NamedTuple):
    """What a row is about. The same claim on another model has the same lines."""

    metric: str
    quantity: str
    comparison: str = ""
    bound: float | None = None
    options: str = ""

    @property
    def threshold(self) -> str:
        return "" if self.bound is None else f"{self.comparison} {self.bound:.10g}"

    @property
    def name(self) -> str:
        return shown_name(self.quantity)

    @property
    def comes_last(self) -> bool:
        return self.metric in OF_EVERY_METRIC.values()


class Cell(NamedTuple):
    """What was found there."""

    estimate: Estimate
    verdict: str = ""  # none for a quantity that only accompanies a tested one
    flags: tuple[str, ...] = ()
    alias: str = ""  # the user's own name for the quantity
    is_measured: bool = True  # false where the row only says how a test ended

    @property
    def cautions(self) -> list[str]:
        """What sets it apart from a plain pass."""
        return [word for word in (self.verdict, *self.flags) if word not in ("", "passed", "met", "reported")]


def rows(entries: Sequence[Entry]) -> list[tuple[Line, Cell]]:
    """A row for each threshold and each other quantity, with the model's own figures last."""
    return sorted(
        (row for sheet in sheets(entries) for row in sheet.items()), key=lambda row: row[0].comes_last
    )


def sheets(entries: Sequence[Entry]) -> list[dict[Line, Cell]]:
    """The entries' rows. One that disagrees with an earlier one of its line goes on a further sheet."""
    tested = {(t.quantity, _options(entry, t.quantity)) for entry in entries for t in entry.thresholds}
    fullest = max((entry.prompts_used or math.inf for entry in entries if entry.quantities), default=math.inf)
    found: list[dict[Line, Cell]] = []
    for entry in entries:
        stopped_sooner = (entry.prompts_used or math.inf) < fullest
        for line, cell in _rows_of(entry):
            is_told_elsewhere = (line.quantity, line.options) in tested or (
                stopped_sooner and line.comes_last
            )
            if is_told_elsewhere and not (line.threshold or cell.verdict):
                continue
            sheet = next((s for s in found if line not in s or _agree(s[line], cell)), None)
            if sheet is None:
                found.append(sheet := {})
            if line not in sheet or cell.verdict:
                sheet[line] = cell
    return found


def _agree(one: Cell, other: Cell) -> bool:
    verdicts = {one.verdict, other.verdict} - {""}
    return one.estimate.value == other.estimate.value and len(verdicts) < 2


def _options(entry: Entry, quantity: str = "") -> str:
    given = {} if quantity in OF_EVERY_METRIC else entry.options
    return ", ".join(f"{name}={value}" for name, value in given.items() if value is not None)


def _rows_of(entry: Entry) -> Iterator[tuple[Line, Cell]]:
    metric, worse, flags = entry.metric or "", entry.regressed or (), tuple(entry.flags)
    for threshold in entry.thresholds:
        name = threshold.quantity
        line = Line(
            OF_EVERY_METRIC.get(name, metric),
            name,
            threshold.comparison,
            threshold.bound,
            _options(entry, name),
        )
        yield (
            line,
            Cell(entry.estimate(name), _verdict(threshold, entry), tuple(threshold.flags), threshold.name),
        )
    # With no threshold, the entry's verdict stands on its metric's own quantities.
    verdict = "" if entry.thresholds else "reported" if worse else entry.verdict
    own = [name for name in entry.quantities if name == metric or name not in OF_EVERY_METRIC]
    if not entry.thresholds and not own:
        ending = verdict if worse and metric else "ran" if worse else entry.shown_verdict
        line = Line(metric, metric or entry.test, options=_options(entry))
        yield line, Cell(Estimate(None), ending, flags, is_measured=False)
    for name, estimate in entry.quantities.items():
        if all(name != threshold.quantity for threshold in entry.thresholds):
            cell = Cell(estimate, verdict, flags) if verdict and name in own else Cell(estimate)
            line = Line(OF_EVERY_METRIC.get(name, metric), name, options=_options(entry, name))
            yield line, cell._replace(verdict="regressed") if name in worse else cell


def _verdict(threshold: JudgedThreshold, entry: Entry) -> str:
    """The entry's, unless another of its quantities is the one that failed or regressed."""
    if entry.regressed and threshold.quantity not in entry.regressed:
        return "met" if threshold.holds else "inconclusive" if threshold.met is None else "failed"
    missed_one = entry.verdict in ("failed", "known_failure") and not all(t.holds for t in entry.thresholds)
    return "met" if threshold.holds and missed_one else entry.verdict
