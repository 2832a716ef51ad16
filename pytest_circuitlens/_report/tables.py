"""The results as a table of numbers: a line for each quantity of a claim, and a cell for each model it ran on.

DataFrames, CSV, LaTeX and the comparison of checkpoints are all drawn from it.
"""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._deferred import for_tables
from .._spec.catalogue import shown_name
from .record import NUMBERS, Description, Entry, Estimate, JudgedThreshold, Record, by_claim, grouped
from .terminal import _shared_test, printable

_OF_EVERY_METRIC = ("full_score", "unexplained_variance")
_NAMES = ("claim", "test", "task", "metric", "quantity", "threshold", "options")
_FIGURES = (*NUMBERS, "verdict", "flags")
_SETTING = ("ablation", "prompts", "prompts_hash")


class Line(NamedTuple):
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


class Cell(NamedTuple):
    estimate: Estimate
    verdict: str = ""  # none for a quantity that only accompanies a tested one
    flags: tuple[str, ...] = ()

    @property
    def cautions(self) -> list[str]:
        """What sets it apart from a plain pass."""
        return [word for word in (self.verdict, *self.flags) if word not in ("", "passed", "met", "reported")]

    @property
    def figures(self) -> list[Any]:
        """In the order of `_FIGURES`."""
        return [*map(self.estimate.numbers.get, NUMBERS), self.verdict, " ".join(self.flags)]


@dataclass
class Table:
    """One claim, on each model in the order given."""

    file: str
    entries: list[Entry]  # on the first model
    models: dict[str, Description] = field(default_factory=dict)
    lines: dict[Line, dict[str, Cell]] = field(default_factory=dict)

    @property
    def claim(self) -> Description:
        return next(iter(self.models.values()))

    @property
    def title(self) -> str:
        return self.claim.title or self.claim.task

    @property
    def place(self) -> str:
        """The file, and what the names of the claim's tests share."""
        return "::".join(filter(None, [self.file, _shared_test(self.entries)]))

    @property
    def same_prompts(self) -> bool:
        return len({claim.prompts_hash for claim in self.models.values()}) == 1

    @property
    def labels(self) -> list[str]:
        """The models' names, less the folder or repository that they share."""
        first = next(iter(self.models))
        starts = [first[: found.end()] for found in re.finditer(r"[/\\@]", first[:1000])]
        common = (s for s in starts if all(model[:-1].startswith(s) for model in self.models))
        shared = max(common, key=len, default="")
        return [model.removeprefix(shared) for model in self.models]

    def chosen(self, *, reported: bool) -> dict[str, tuple[Line, list[Cell | None]]]:
        """The tested quantities, those of report-only metrics if asked or if none is tested, and the score.

        Each comes under a name that tells it from the others, with a cell or None for every model.
        """
        reported = reported or not any(line.threshold for line in self.lines)
        lines = [
            line
            for line, cells in self.lines.items()
            if line.threshold or line.quantity == "full_score" or (reported and _is_reported(cells.values()))
        ]
        options = grouped((line.quantity, line.options) for line in lines)
        found = {}
        for line in lines:
            name = f"{line.name} ({line.options})" if len(options[line.quantity]) > 1 else line.name
            while name in found:  # one quantity with two thresholds
                name += " "
            found[name] = line, [self.lines[line].get(model) for model in self.models]
        return found

    def _takes(self, model: str, claim: Description, file: str) -> bool:
        return model not in self.models and (file, *_stated(claim)) == (self.file, *_stated(self.claim))


def tables(record: Record) -> list[Table]:
    """A claim that ran twice on one model with different results gets two tables, so that neither is lost."""
    claims = by_claim(record.results)
    revisions = grouped((claim.model, claim.revision) for claim, _ in claims)
    found: list[Table] = []
    for claim, entries in claims:
        model, file = claim.model, entries[0].file
        if claim.revision and len(revisions[model]) > 1:
            model += f"@{claim.revision[:8]}"
        for cells in _without_clashes(entries):
            table = next((table for table in found if table._takes(model, claim, file)), None)
            if table is None:
                found.append(table := Table(file, entries))
            table.models[model] = claim
            for line, cell in cells.items():
                table.lines.setdefault(line, {})[model] = cell
    for table in found:
        table.lines = dict(sorted(table.lines.items(), key=lambda item: item[0].metric in _OF_EVERY_METRIC))
    return found


def to_frame(entries: Sequence[Entry], *, judged: bool) -> Any:
    """One claim's lines as a pandas DataFrame. Without `judged`, it has no columns for verdicts."""
    rows = [
        [line.metric, line.quantity, line.threshold, *cell.figures]
        for cells in _without_clashes(entries)
        for line, cell in sorted(cells.items(), key=lambda item: item[0].metric in _OF_EVERY_METRIC)
    ]
    frame = for_tables("pandas", "to_frame()").DataFrame(
        rows, columns=["metric", "quantity", "threshold", *_FIGURES]
    )
    shown = [*NUMBERS, "threshold", "verdict", "flags"] if judged else NUMBERS
    return frame.astype(dict.fromkeys(NUMBERS, float))[["metric", "quantity", *shown]]


def render_csv(record: Record) -> str:
    """Every figure in full. If any claim ran on several models, each model has its own columns."""
    found, fields = tables(record), (*_FIGURES, *_SETTING)
    side_by_side = any(len(table.models) > 1 for table in found)
    models = list(dict.fromkeys(model for table in found for model in table.models))
    by_model = [*models, *(f"{model} {name}" for model in models for name in fields[1:])]
    rows: list[list[Any]] = [[*_NAMES, *(by_model if side_by_side else ("model", *fields))]]
    for table in found:
        for line, cells in table.lines.items():
            row = [table.title, table.place, table.claim.task]
            row += [line.metric, line.quantity, line.threshold, line.options]
            own = {model: [*cell.figures, *_setting(table.models[model])] for model, cell in cells.items()}
            if side_by_side:
                every = [own.get(model, [None] * len(fields)) for model in models]
                row += [figures[0] for figures in every] + [one for figures in every for one in figures[1:]]
            else:
                row += [one for model, figures in own.items() for one in (model, *figures)]
            rows.append(row)
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_inert, row) for row in rows)
    return text.getvalue()


def _inert(cell: Any) -> Any:
    """A spreadsheet runs text that looks like a formula, unless an apostrophe comes first."""
    if not isinstance(cell, str):
        return cell
    return re.sub(r"\A(?=\s*[-=+@＝＋－＠])", "'", printable(cell))


def _setting(claim: Description) -> tuple[Any, ...]:
    return claim.method.ablation, claim.prompts, claim.prompts_hash


def _stated(claim: Description) -> tuple[Any, ...]:
    """What makes it the same claim on another model, whose tokenizer may give other prompts."""
    method = claim.method.ablation, claim.method.seed, claim.controls_setting
    return claim.title, claim.task, claim.score, claim.prompts, claim.circuit, claim.parts, method


def _is_reported(cells: Iterable[Cell]) -> bool:
    return any(cell.verdict for cell in cells)


def _without_clashes(entries: Sequence[Entry]) -> list[dict[Line, Cell]]:
    """The entries' cells. One that disagrees with an earlier one of its line goes on a further sheet."""
    tested = {(t.quantity, _options(entry)) for entry in entries for t in entry.thresholds}
    sheets: list[dict[Line, Cell]] = []
    for entry in entries:
        for line, cell in _cells(entry):
            if not (line.threshold or cell.verdict) and (line.quantity, _options(entry)) in tested:
                continue
            sheet = next((s for s in sheets if line not in s or _agree(s[line], cell)), None)
            if sheet is None:
                sheets.append(sheet := {})
            if line not in sheet or cell.verdict:
                sheet[line] = cell
    return sheets


def _agree(one: Cell, other: Cell) -> bool:
    verdicts = {one.verdict, other.verdict} - {""}
    return one.estimate.value == other.estimate.value and len(verdicts) < 2


def _options(entry: Entry) -> str:
    return ", ".join(f"{name}={value}" for name, value in entry.options.items() if value is not None)


def _cells(entry: Entry) -> Iterator[tuple[Line, Cell]]:
    metric, options = entry.metric or "", _options(entry)
    for threshold in entry.thresholds:
        line = Line(metric, threshold.quantity, threshold.comparison, threshold.bound, options)
        yield line, Cell(entry.estimate(line.quantity), _verdict(threshold, entry), tuple(threshold.flags))
    own = (
        Cell(Estimate(None)) if entry.thresholds else Cell(Estimate(None), entry.verdict, tuple(entry.flags))
    )
    worse = entry.regressed or ()
    if worse and own.verdict:
        own = own._replace(verdict="reported")
    for name, estimate in entry.quantities.items():
        mark = "regressed" if name in worse else ""
        if name in _OF_EVERY_METRIC and name != metric:
            yield Line(name, name), Cell(estimate, mark)
        elif all(name != threshold.quantity for threshold in entry.thresholds):
            yield Line(metric, name, options=options), Cell(estimate, mark or own.verdict, own.flags)
    if not entry.thresholds and entry.quantities.keys() <= {*_OF_EVERY_METRIC} - {metric}:
        yield Line(metric, metric or entry.test, options=options), own._replace(verdict=entry.shown_verdict)


def _verdict(threshold: JudgedThreshold, entry: Entry) -> str:
    """The entry's, unless another of its quantities is the one that failed or regressed."""
    if entry.regressed and threshold.quantity not in entry.regressed:
        return "met" if threshold.met else "failed"
    missed_one = entry.verdict in ("failed", "known_failure") and not all(t.met for t in entry.thresholds)
    return "met" if threshold.met and missed_one else entry.verdict
