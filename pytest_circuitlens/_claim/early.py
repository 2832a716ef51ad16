"""Judging a threshold on as few of the prompts as settle it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from .._errors import Inconclusive
from .._metrics import measure
from .._record.record import Description
from .._spec.catalogue import metric_named, shown_name
from .._spec.circuit import Circuit
from .._spec.threshold import Threshold
from .._study.looks import RISING, STEADY, is_clear
from .._study.study import Study
from .measurement import Measurement
from .verdicts import Verdict, verdict_on


def settled_early(
    study: Study,
    metric_name: str,
    options: dict[str, Any],
    threshold: Threshold,
    standing_in: Callable[[Circuit], Any],
    claim: Description,
) -> Verdict | None:
    """The verdict of the first look, short of all prompts, whose interval is clear of the threshold."""
    name, looks, total = threshold.quantity, len(study.sample.pieces), len(study.sample.prompts)
    if name not in STEADY | RISING or not (metric := metric_named(metric_name)).built_in:
        return None
    rising = name in RISING
    for look in range(1, looks):
        with study.looking(look), suppress(Inconclusive):
            finding, used = measure(study, metric, options, standing_in), len(study.sample.prompts)
            if name in finding.unjudged or not is_clear(
                finding.quantities[name], threshold.bound, looks, rising=rising
            ):
                continue
            note = f"{shown_name(name)} was judged after {used} of the {total} prompts."
            note += " On all of them it is likely to be higher." if rising else ""
            details = {**finding.details, "prompts_used": used}
            finding = replace(finding, details=details, notes=[*finding.notes, note])
            verdict = verdict_on(Measurement(metric_name, finding, options, claim), threshold)
            if not any(doubt.fails for doubt in verdict._doubts):  # a flag that fails needs every prompt
                return verdict
    return None
