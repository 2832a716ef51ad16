"""Measurement: one metric's quantities, with what they were measured on."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn

from .._errors import ClaimError, NotANumber, UnknownKey
from .._record.record import NUMBERS, Description, Entry, Estimate, json_safe
from .._report import doubts, tables, terminal
from .._spec.catalogue import quantity_named
from .._spec.results import Finding, Quantity

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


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
        entry.flags = ["in_sample"] if finding.in_sample else []
        doubts.add_at_bars(entry)
        return entry
