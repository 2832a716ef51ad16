"""Judging a threshold on as few of the prompts as settle it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from .._errors import Inconclusive
from .._metrics import measure
from .._spec.catalogue import Metric, shown_name
from .._spec.circuit import Circuit
from .._spec.results import Finding
from .._spec.threshold import Threshold
from .._study.looks import RISING, STEADY, is_clear
from .._study.study import Study


def settled_early(
    study: Study,
    metric: Metric,
    options: dict[str, Any],
    threshold: Threshold,
    standing_in: Callable[[Circuit], Any],
) -> Finding | None:
    """The finding of the first look, short of all prompts, whose interval is clear of the threshold."""
    name, looks, total = threshold.quantity, len(study.sample.pieces), len(study.sample.prompts)
    if name not in STEADY | RISING or not metric.built_in:
        return None
    rising = name in RISING
    for look in range(1, looks):
        with study.looking(look), suppress(Inconclusive):
            finding, used = measure(study, metric, options, standing_in), len(study.sample.prompts)
            if name not in finding.unjudged and is_clear(
                finding.quantities[name], threshold.bound, looks, rising=rising
            ):
                note = f"{shown_name(name)} was judged after {used} of the {total} prompts."
                note += " On all of them it is likely to be higher." if rising else ""
                details = {**finding.details, "prompts_used": used}
                return replace(finding, details=details, notes=[*finding.notes, note])
    return None
