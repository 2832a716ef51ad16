"""Judging a threshold on only as many prompts as it takes to be sure of the verdict."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from .._errors import Inconclusive
from .._metrics import measure
from .._record.record import Description
from .._spec.catalogue import facts_of, metric_named, shown_name
from .._spec.part_set import PartSet
from .._spec.threshold import Threshold
from .._study.looks import is_clear
from .._study.study import Study
from .measurement import Measurement
from .verdicts import Verdict, ruling_of, verdict_on


def settled_early(
    study: Study,
    metric_name: str,
    options: dict[str, Any],
    threshold: Threshold,
    with_control: Callable[[PartSet], Any],
    claim: Description,
) -> Verdict | None:
    """Return the verdict from the first 16, 32, 64, ... prompts on which it is clear, or None if it needs them all."""
    name, looks, total = threshold.quantity, len(study.sample.stages), len(study.sample.prompts)
    if not (on_few_prompts := facts_of(name).on_few_prompts):
        return None
    metric, rising = metric_named(metric_name), on_few_prompts == "underestimated"
    for look in range(1, looks):
        with study.on_first_stages(look), suppress(Inconclusive):
            finding, used = measure(study, metric, options, with_control), len(study.sample.prompts)
            if name in finding.unjudged or not is_clear(
                finding.quantities[name], threshold.bound, looks, rising=rising
            ):
                continue
            note = f"{shown_name(name)} was judged after {used} of the {total} prompts."
            note += " On all of them it is likely to be higher." if rising else ""
            details = {**finding.details, "prompts_used": used}
            finding = replace(finding, details=details, notes=[*finding.notes, note])
            verdict = verdict_on(Measurement(metric_name, finding, options, claim), threshold)
            # a flag may fail a test only on all of the prompts
            if not any(doubt.fails for doubt in ruling_of(verdict).doubts):
                return verdict
    return None
