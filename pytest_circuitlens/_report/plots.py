"""Which plots an entry has, as figures for a notebook and as SVG for the page and for files."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from matplotlib.figure import Figure

from .._errors import ClaimError
from .._files import PLOT, check_output, write_output
from .._record.record import Description, Entry, Record, by_claim
from . import across
from .charts import circuits as circuit_charts
from .charts import mechanisms as mechanism_charts
from .charts import metrics as metric_charts
from .charts import rankings as ranking_charts
from .charts.chart import Chart, Plot, look, short, to_svg
from .charts.models import across_models
from .tables import Table

_BY_METRIC = metric_charts.BY_METRIC | mechanism_charts.BY_METRIC | ranking_charts.BY_METRIC


def figure(entry: Entry) -> Figure:
    """The entry's own plots, or else one of its quantities. An edge's damage comes with the graph."""
    own = _charts_of(entry)
    if own and entry.metric == "effect_size" and entry.claim:
        own = [*circuit_charts.of_circuit(entry.claim)[:1], *own]
    return _draw(own or [replace(metric_charts.all_quantities, title=short(entry.metric, 40))], entry)


def svg(chart: Chart, entry: Entry, prefix: str = "") -> str:
    return to_svg(_draw([chart], entry), prefix)


def of_claim(claim: Description, entries: Sequence[Entry], place: int) -> Iterator[tuple[str, Chart, Entry]]:
    """The plots of the report's claim number `place`, each once, with a name that is safe for a file."""
    found = {(chart.name, ""): (chart, entries[0]) for chart in circuit_charts.of_circuit(claim)}
    for entry in entries:
        for chart in _charts_of(entry):
            found.setdefault((chart.name, repr(entry.options)), (chart, entry))
    names: list[str] = []
    for chart, entry in found.values():
        names.append(chart.name)
        repeat = names.count(chart.name)
        name = f"{chart.name}-{repeat}" if repeat > 1 else chart.name
        yield f"{place}-{_safe(claim.task)}-{name}", chart, entry


def across_svgs(record: Record) -> Iterator[tuple[str, Table, str]]:
    """For each claim that ran on several models: a name that is safe for a file, its table and its plot."""
    for place, table in enumerate(across.compared(record), 1):
        name = f"across-{place}-{_safe(table.claim.task)}"
        yield name, table, to_svg(across_models(table), f"f{name}-")


def save_plots(record: Record, folder: str | os.PathLike[str]) -> list[Path]:
    """Write each plot of the page as an SVG file, and give their paths."""
    plots = {
        Path(folder, f"{name}.svg"): (chart, entry)
        for place, (claim, entries) in enumerate(by_claim(record.results), 1)
        for name, chart, entry in of_claim(claim, entries, place)
    }
    compared = {Path(folder, f"{name}.svg"): drawn for name, _, drawn in across_svgs(record)}
    for path in (*plots, *compared):
        check_output(path, PLOT)
    for path, (chart, entry) in plots.items():
        write_output(path, svg(chart, entry), PLOT)
    for path, drawn in compared.items():
        write_output(path, drawn, PLOT)
    return [*plots, *compared]


def _safe(task: str) -> str:
    return "-".join(re.findall("[a-z0-9]+", task.lower()))[:40] or "claim"


def _charts_of(entry: Entry) -> list[Chart]:
    charts = [_BY_METRIC[entry.metric]] if entry.metric in _BY_METRIC else []
    if entry.metric == "effect_size" and entry.claim:
        charts = circuit_charts.of_damage(entry)
    charts = [chart for chart in charts if all(entry.details.get(key) for key in chart.needs)]
    if variable := entry.options.get("variable"):
        return [replace(chart, title=f"{chart.title}: {short(variable, 18)}") for chart in charts]
    return charts


def _draw(charts: Sequence[Chart], entry: Entry) -> Figure:
    """The charts side by side."""
    try:
        with look():
            widths, heights = zip(*(chart.size(entry) for chart in charts), strict=True)
            drawn = Plot(figsize=(sum(widths), max(heights)), layout="constrained")
            panels = [drawn] if len(charts) == 1 else drawn.subfigures(1, len(charts), squeeze=False)[0]
            for chart, panel in zip(charts, panels, strict=True):
                axes = panel.add_subplot()
                axes.set_title(chart.title)
                chart.draw(axes, entry)
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        # Details are free-form, so reading a results file does not check them.
        raise ClaimError(
            f"Cannot draw {charts[-1].title!r}: the details of {short(entry.metric, 40)} are malformed "
            f"({short(repr(error), 120)}). Run the claim again for a fresh results file."
        ) from error
    return drawn
