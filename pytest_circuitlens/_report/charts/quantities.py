"""The plot of a metric that has none of its own: each quantity's value, interval, control and threshold."""

from __future__ import annotations

from functools import partial

import numpy as np
from matplotlib.axes import Axes

from ..._record.record import Entry, Estimate
from ..._spec.results import OF_THE_MODEL
from ..terminal import estimate
from .chart import BLUE, GREY, ORANGE, PALE, WIDTH, Chart, floats, legend, short


def of_quantities(entry: Entry) -> Chart:
    size = WIDTH + 1, 1.2 + 0.45 * max(1, len(_own_quantities(entry)))
    return Chart("quantities", short(entry.metric, 40), "", partial(_draw, entry), lambda: size)


def _draw(entry: Entry, axes: Axes) -> None:
    quantities = _own_quantities(entry)
    if not quantities:
        axes.set_axis_off()
        axes.text(0.5, 0.5, "Nothing was measured.", ha="center", transform=axes.transAxes)
        return
    rows = np.arange(len(quantities))
    value, low, high, control = (
        floats([getattr(quantity, field) for quantity in quantities.values()])
        for field in ("value", "low", "high", "control")
    )
    axes.plot(value, rows, "o", color=BLUE, markersize=7, zorder=3, label="value")
    if np.isfinite(low).any():
        axes.hlines(rows, low, high, color=BLUE, linewidth=2, label="95% interval")
    if np.isfinite(control).any():
        axes.plot(control, rows, "D", color=GREY, markerfacecolor="white", label="control")
    row_of = {name: row for row, name in enumerate(quantities)}
    if bounds := [(t.bound, row_of[t.quantity]) for t in entry.thresholds if t.quantity in row_of]:
        axes.plot(*zip(*bounds, strict=True), "|", color=ORANGE, markersize=14, mew=2, label="threshold")
    axes.axvline(0, color=PALE, linewidth=0.7, zorder=0)
    axes.set_yticks(rows, [f"{short(name, 28)}\n{estimate(q)}" for name, q in quantities.items()])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    legend(axes, columns=4)


def _own_quantities(entry: Entry) -> dict[str, Estimate]:
    """Leave out the full model's figures, which have another scale, unless there is nothing else."""
    quantities = entry.quantities
    return {name: q for name, q in quantities.items() if name not in OF_THE_MODEL} or quantities
