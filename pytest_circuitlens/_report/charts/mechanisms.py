"""The plots of a direction's damage, of attention, of steering and of the strength curve."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ..._record.record import Entry
from .chart import BLUE, GREEN, GREY, INK, ORANGE, PALE, WIDTH, chart, floats, legend, short
from .metrics import MAX_BARS, MAX_CONTROL_CURVES, MAX_VECTOR_POINTS, bars

ONSET = 0.1


@chart(
    "direction-damage",
    "Damage against random directions",
    ("direction_controls",),
    size=lambda _: (WIDTH, 2.4),
)
def direction_damage(axes: Axes, entry: Entry) -> None:
    """The share of the score that is lost when the circuit's directions are ablated at their own positions, and
    when random ones with the covariance of the activations are.
    """
    controls, own = floats(entry.details["direction_controls"]), float(entry.details["direction_damage"])
    heights = 1 + np.linspace(-0.25, 0.25, len(controls))
    axes.plot(controls, heights, "o", color=GREY, markerfacecolor="none", markersize=4)
    axes.plot(own, 0, "o", color=BLUE, markersize=8)
    axes.annotate(f"{own:z.2f}", (own, 0), (0, 7), textcoords="offset points", ha="center", size=8)
    axes.axvline(0, color=PALE, linewidth=0.7, zorder=0)
    axes.set_yticks([0, 1], ["circuit", f"random ({len(controls)})"])
    axes.set(ylim=(1.5, -0.6), xlabel="damage")


@chart("attention", "Attention by head", ("by_head",))
def _attention(axes: Axes, entry: Entry) -> None:
    """Each head's mean weight from the query's position to the key's."""
    by_head, options = entry.details["by_head"], entry.options
    label = f"attention from {short(options.get('query'), 16)} to {short(options.get('key'), 16)}"
    if len(by_head) > MAX_BARS:
        label += f", the lowest {MAX_BARS} of {len(by_head)} heads"
        by_head = dict(sorted(by_head.items(), key=lambda item: item[1] or 0)[:MAX_BARS])
    bars(axes, by_head)
    measured = entry.estimate("attention")
    for value, dashes, name in ((measured.value, "--", "mean"), (measured.control, ":", "random heads")):
        if value is not None:
            axes.axvline(value, color=INK, linestyle=dashes, linewidth=1, label=name)
    axes.set(xlim=(0, 1.13), xlabel=label)
    legend(axes)


@chart("steering", "Steering", ("full_scores", "steered_scores"))
def _steering(axes: Axes, entry: Entry) -> None:
    """One point a prompt. On the dashed line steering changes nothing, and above it the score rises."""
    before, after = floats(entry.details["full_scores"]), floats(entry.details["steered_scores"])
    many = len(before) > MAX_VECTOR_POINTS
    axes.plot(
        before, after, "o", color=BLUE, alpha=0.6, mew=0, markersize=2.5 if many else 5, rasterized=many
    )
    for zero in (axes.axhline, axes.axvline):
        zero(0, color=PALE, linewidth=0.7, zorder=0)
    ends = [min(axes.get_xlim()[0], axes.get_ylim()[0]), max(axes.get_xlim()[1], axes.get_ylim()[1])]
    axes.plot(ends, ends, "--", color=INK, linewidth=0.9)
    strength = short(entry.options.get("strength", 1), 12)
    axes.set(xlim=ends, ylim=ends, xlabel="score unsteered", ylabel=f"score steered at strength {strength}")


@chart("strength", "Effect against strength", ("strengths", "effect", "off_target_effect"))
def _strength(axes: Axes, entry: Entry) -> None:
    """The edit's effect on the task and off target, with 95% intervals. In the shaded window the first has reached
    0.1 and the second has not.
    """
    details = entry.details
    strengths, others = floats(details["strengths"]), details.get("off_target_tasks") or []
    off_label = f"off target ({short(others[0], 18)})" if len(others) == 1 else "off target (the worst)"
    _curve(axes, strengths, details["effect"], details.get("effect_interval"), "o-", BLUE, "on the task")
    _curve(
        axes,
        strengths,
        details["off_target_effect"],
        details.get("off_target_interval"),
        "s--",
        ORANGE,
        off_label,
    )
    if controls := (details.get("control_effects") or [])[:MAX_CONTROL_CURVES]:
        # One line with gaps, so the legend names the controls once.
        x, y = floats([*strengths, None] * len(controls)), floats([v for c in controls for v in (*c, None)])
        axes.plot(x, y, color=GREY, linewidth=0.7, alpha=0.7, label=f"random circuits ({len(controls)})")
    start, end = entry.estimate("onset").value, entry.estimate("off_target_onset").value
    if start is not None and end is not None and start < end:
        axes.axvspan(start, end, color=GREEN, alpha=0.1, linewidth=0, zorder=0, label="window")
    axes.axhline(ONSET, color=INK, linestyle=":", linewidth=0.8)
    edit = "steering" if entry.options.get("edit") == "add" else "the ablation"
    axes.set(xlabel=f"strength of {edit}", ylabel="change of the score, as a share of it")
    legend(axes, columns=2)


def _curve(
    axes: Axes, strengths: np.ndarray, values: Any, ends: Any, look: str, colour: str, label: str
) -> None:
    axes.plot(
        strengths, floats(values), look, color=colour, linewidth=1.8, markersize=4, zorder=3, label=label
    )
    if ends:
        axes.fill_between(strengths, *floats(ends).T, color=colour, alpha=0.2, linewidth=0)


BY_METRIC = {"attention": _attention, "steering": _steering, "strength_response": _strength}
