"""The plots of a ranking: its largest scores, and the faithfulness of its prefixes."""

from __future__ import annotations

from collections.abc import Mapping

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..._record.record import Entry
from .chart import BLUE, GREY, ORANGE, WIDTH, Plot, chart, floats, legend, look, short


def largest_scores(scores: Mapping[str, float], among: str) -> Figure:
    with look():
        figure = Plot(figsize=(WIDTH, 1 + 0.18 * len(scores)), layout="constrained")
        axes, rows = figure.add_subplot(), range(len(scores))
        axes.barh(rows, list(scores.values()), color=[BLUE if s > 0 else ORANGE for s in scores.values()])
        axes.set_yticks(rows, [short(name, 30) for name in scores])
        axes.axvline(0, color=GREY, linewidth=0.8)
        axes.set_title(f"The largest of {among}")
        axes.set(xlabel="estimated effect on the score", ylim=(len(scores) - 0.4, -0.6))
    return figure


@chart(
    "ranking-curve", "Faithfulness of the top of the ranking", ("shares", "by_signed_score", "by_magnitude")
)
def _curve(axes: Axes, entry: Entry) -> None:
    """The best-scored parts alone, in growing shares. On the dotted line they score as the full model does. By
    signed score the parts that oppose the answer come last, so that curve can rise above it.
    """
    shares = floats(entry.details["shares"])
    axes.plot(shares, floats(entry.details["by_magnitude"]), "o-", color=BLUE, label="by magnitude")
    axes.plot(shares, floats(entry.details["by_signed_score"]), "s--", color=ORANGE, label="by signed score")
    axes.axhline(1, color=GREY, linewidth=0.8, linestyle=":")
    axes.set(xscale="log", xlabel="share of the parts kept", ylabel="faithfulness")
    axes.xaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    legend(axes)


BY_METRIC = {"ranking_curve": _curve}
