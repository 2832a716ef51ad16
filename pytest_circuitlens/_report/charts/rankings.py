"""The plot of a ranking's largest scores."""

from __future__ import annotations

from collections.abc import Mapping

from matplotlib.figure import Figure

from .chart import BLUE, GREY, ORANGE, WIDTH, NotebookFigure, look, short


def largest_scores(scores: Mapping[str, float], among: str) -> Figure:
    with look():
        figure = NotebookFigure(figsize=(WIDTH, 1 + 0.18 * len(scores)), layout="constrained")
        axes, rows = figure.add_subplot(), range(len(scores))
        axes.barh(rows, list(scores.values()), color=[BLUE if s > 0 else ORANGE for s in scores.values()])
        axes.set_yticks(rows, [short(name, 30) for name in scores])
        axes.axvline(0, color=GREY, linewidth=0.8)
        axes.set_title(f"The largest of {among}")
        axes.set(xlabel="estimated effect on the score", ylim=(len(scores) - 0.4, -0.6))
    return figure
