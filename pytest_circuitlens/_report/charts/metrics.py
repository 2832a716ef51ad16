"""The plots of curves and per-prompt results, and the plot of any metric's quantities."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ..._record.record import Entry, Estimate
from ..._spec.results import OF_THE_MODEL
from ..terminal import estimate, number
from .chart import BLUE, FILL, GREY, INK, ORANGE, PALE, WIDTH, chart, floats, legend, short

MAX_CONTROL_CURVES = 30
MAX_VECTOR_POINTS = 600  # more points become one picture, which keeps the file small
MAX_BARS = 16
NAMED_PROMPTS = 3


@chart("dose-response", "Dose response", ("fractions", "faithfulness_at_fraction"))
def _dose_response(axes: Axes, entry: Entry) -> None:
    """The circuit is ablated in growing doses, the most damaging components first or all at a growing
    strength. Its curve should fall while those of the random circuits stay level.
    """
    details = entry.details
    curves = details.get("control_curves") or []
    shown = curves[:MAX_CONTROL_CURVES]
    # One line with gaps, so the legend names the controls once.
    doses, recoveries = ([v for c in shown for v in (*c[key], None)] for key in ("fractions", "recovery"))
    axes.plot(
        floats(details["fractions"]),
        floats(details["faithfulness_at_fraction"]),
        "o-",
        color=BLUE,
        linewidth=2,
        zorder=3,
        label="circuit",
    )
    if shown:
        count = f"{len(shown)} of {len(curves)}" if len(shown) < len(curves) else len(shown)
        label = f"random circuits ({count})"
        axes.plot(floats(doses), floats(recoveries), color=GREY, linewidth=0.7, alpha=0.7, label=label)
    _level(axes, details.get("floor"), "empty circuit")
    axes.update_datalim([(0, 0), (1, 1)])
    dose = "strength of the ablation" if details.get("by") == "strength" else "share of the circuit ablated"
    axes.set(xlabel=dose, ylabel="share of the score left")
    axes.set_xticks(np.linspace(0, 1, 5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    legend(axes)


@chart("prompts", "The circuit alone against the full model", ("full_scores", "only_scores"))
def _prompt_by_prompt(axes: Axes, entry: Entry) -> None:
    """One point a prompt. On the dashed line the circuit alone scores as the full model does. The prompts
    furthest from it are numbered.
    """
    details = entry.details
    full, only = floats(details["full_scores"]), floats(details["only_scores"])
    many = len(full) > MAX_VECTOR_POINTS
    axes.plot(full, only, "o", color=BLUE, alpha=0.6, mew=0, markersize=2.5 if many else 5, rasterized=many)
    ends = [min(axes.get_xlim()[0], axes.get_ylim()[0]), max(axes.get_xlim()[1], axes.get_ylim()[1])]
    axes.plot(ends, ends, "--", color=INK, linewidth=0.9)
    for zero in (axes.axhline, axes.axvline):
        zero(0, color=PALE, linewidth=0.7, zorder=0)
    axes.set(xlim=ends, ylim=ends, xlabel="score in the full model", ylabel="score with only the circuit")
    if entry.claim and len(full) < (total := entry.claim.prompts):
        axes.set_xlabel(f"{axes.get_xlabel()} ({len(full):,} of {total:,} prompts)")
    gaps, texts = np.nan_to_num(abs(only - full)), details.get("prompts") or []
    furthest = [i for i in np.argsort(-gaps, kind="stable")[:NAMED_PROMPTS] if texts and gaps[i] > 0]
    for rank, i in enumerate(furthest, 1):
        axes.plot(full[i], only[i], "o", color=BLUE, markersize=9.5, markerfacecolor="white")
        axes.text(full[i], only[i], str(rank), ha="center", va="center_baseline", size=7, weight="bold")
    if furthest:
        key = "\n".join(f"{rank}: {short(texts[i], 76)}" for rank, i in enumerate(furthest, 1))
        axes.figure.supxlabel(key, x=0.015, ha="left", fontsize=7.5, linespacing=1.4)


@chart("calibration", "Confidence", ("bins",))
def _calibration(axes: Axes, entry: Entry) -> None:
    """Prompts in bins of equal size. The metric is the mean gap between the two curves."""
    bins = entry.details["bins"]
    places = np.arange(1, len(bins) + 1)
    only, full = (floats([group[run] for group in bins]) for run in ("only", "full"))
    axes.vlines(places, only, full, color=PALE, linewidth=3)
    axes.plot(places, only, "o-", color=BLUE, label="only the circuit")
    axes.plot(places, full, "s--", color=INK, fillstyle="none", markersize=7, linewidth=1, label="full model")
    axes.set_xticks(places, [f"n = {number(group['count'])}" for group in bins])
    axes.set(ylim=(-0.03, 1.03), xlabel="prompts, from the circuit's least sure to its surest")
    axes.set_ylabel("mean probability of the answer")
    legend(axes)


@chart("tokens", "Harm to the prompt's own tokens", ("rise_by_token",))
def _rise_by_token(axes: Axes, entry: Entry) -> None:
    """A circuit that serves only the task leaves the model's other predictions alone."""
    rise = floats(entry.details["rise_by_token"])
    axes.stairs(np.nan_to_num(rise), np.arange(len(rise) + 1) + 0.5, fill=True, fc=FILL, ec=BLUE, lw=0.8)
    axes.axhline(0, color=GREY, linewidth=0.8)
    _level(axes, entry.details.get("rise_on_answer"), "the rise on the answer")
    axes.use_sticky_edges = False
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="token of the prompt", ylabel="rise in −log P without the circuit (nats)")
    legend(axes)


@chart("ablations", "Faithfulness under each ablation", ("faithfulness",))
def _robustness(axes: Axes, entry: Entry) -> None:
    """The same circuit and prompts. Only the value written in place of an ablated component differs."""
    bars(axes, entry.details["faithfulness"])
    axes.axvline(1, color=INK, linestyle="--", linewidth=0.9, zorder=0, label="full model")
    axes.set_xlabel("faithfulness")
    legend(axes)


@chart("probe-by-share", "Probe accuracy by share of the circuit", ("shares", "accuracy"))
def _probe_by_share(axes: Axes, entry: Entry) -> None:
    """The probe reads more and more of the circuit, the most damaging components first."""
    _probe_curve(axes, entry.details["shares"], entry.details)
    axes.set(xlim=(0, 1.03), xlabel="share of the circuit that the probe reads")
    axes.xaxis.set_major_formatter(PercentFormatter(1))


@chart("probe-by-layer", "Probe accuracy by depth", ("layers", "accuracy"))
def _probe_by_layer(axes: Axes, entry: Entry) -> None:
    """The probe reads the circuit's components up to each layer."""
    _probe_curve(axes, entry.details["layers"], entry.details)
    axes.set_xlabel("last layer that the probe reads")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _probe_curve(axes: Axes, places: Sequence[float], details: Mapping[str, Any]) -> None:
    axes.plot(floats(places), floats(details["accuracy"]), "o-", color=BLUE, linewidth=2, label="circuit")
    _level(axes, details.get("chance"), "chance")
    axes.set(ylim=(0, 1.03), ylabel="balanced accuracy")
    legend(axes)


@chart("labels", "Circuit probe accuracy", ("accuracy_by_label",))
def _accuracy_by_label(axes: Axes, entry: Entry) -> None:
    """How well the masked block's output sorts the prompts of each label."""
    details = entry.details
    by_label = details["accuracy_by_label"]
    xlabel = "accuracy"
    if len(by_label) > MAX_BARS:
        xlabel += f", the lowest {MAX_BARS} of {len(by_label)} labels"
        by_label = dict(sorted(by_label.items(), key=lambda item: item[1] or 0)[:MAX_BARS])
    bars(axes, by_label)
    for key, dashes, label in (("chance", ":", "chance"), ("unmasked_accuracy", "--", "with no mask")):
        if details.get(key) is not None:
            axes.axvline(float(details[key]), color=INK, linestyle=dashes, linewidth=1, label=label)
    axes.set(xlim=(0, 1.13), xlabel=xlabel)
    legend(axes)


@chart("quantities", "", size=lambda entry: (WIDTH + 1, 1.2 + 0.45 * max(1, len(_own_quantities(entry)))))
def all_quantities(axes: Axes, entry: Entry) -> None:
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
    """Less the full model's score, which has another scale, unless it is all there is."""
    quantities = entry.quantities
    return {name: q for name, q in quantities.items() if name not in OF_THE_MODEL} or quantities


def bars(axes: Axes, values: Mapping[str, Any], fills: Any = FILL) -> None:
    """One labelled bar a value, from the top down."""
    lengths, rows = floats(list(values.values())), np.arange(len(values))
    drawn = axes.barh(rows, np.nan_to_num(lengths), 0.62, color=fills, edgecolor=BLUE, linewidth=0.8)
    labels = ["n/a" if np.isnan(length) else f"{length:z.2f}".replace("-", "−") for length in lengths]
    axes.bar_label(drawn, labels, padding=3, fontsize=8, bbox={"color": "white", "pad": 0.5})
    axes.axvline(0, color=GREY, linewidth=0.8)
    axes.set_yticks(rows, [short(name, 22) for name in values])
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.use_sticky_edges = bool(np.nan_to_num(lengths).min() >= 0)
    axes.margins(x=0.17)


def _level(axes: Axes, height: float | None, label: str) -> None:
    if height is not None:
        axes.axhline(float(height), color=INK, linestyle="--", linewidth=0.9, label=label)


BY_METRIC = {
    "dose_response": _dose_response,
    "output_variants": _prompt_by_prompt,
    "calibration": _calibration,
    "per_token_nll": _rise_by_token,
    "robustness": _robustness,
    "boundary_sweep": _probe_by_share,
    "epistemic_gradient": _probe_by_layer,
    "circuit_probe": _accuracy_by_label,
    "residual_probe": replace(
        _accuracy_by_label,
        name="residual-labels",
        title="Residual probe accuracy",
        caption="How well a probe reads each label from the residual stream after the block.",
    ),
}
