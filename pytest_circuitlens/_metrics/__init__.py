"""The metrics. Each is a function of a Study, found by the name that it has in the catalogue."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING, Any

from .._errors import Inconclusive
from .._spec.catalogue import Metric
from .._spec.results import Finding

if TYPE_CHECKING:
    from .._study.study import Study

FAMILIES = ("faithfulness", "effect", "generalization", "stability", "hypotheses", "decoding", "probing")


def measure(study: Study, metric: Metric, options: Mapping[str, Any]) -> Finding:
    """The metric's finding, with the model's own score. Inconclusive carries that score as its measurement."""
    own = Finding({}, notes=study.field_warnings)
    with study.collecting_cautions() as cautions:
        try:
            study.sample.require_enough_prompts()
            own = replace(own, quantities={"full_score": study.sample.full_score})
            if metric.needs_behaviour:
                study.sample.require_behaviour()
                own = replace(own, notes=[*own.notes, *study.sample.origin_notes])
            finding = _function(metric.name)(study, **options)
            study.review_ablation()
        except Inconclusive as error:
            raise Inconclusive(str(error), own) from None
    quantities = {**finding.quantities, **own.quantities}
    notes = [*own.notes, *finding.notes, *cautions]
    return replace(finding, quantities=quantities, notes=notes, controls=study.controls_run)


def _function(name: str) -> Callable[..., Finding]:
    modules = (import_module(f".{family}", __name__) for family in FAMILIES)
    function: Callable[..., Finding] = next(
        getattr(module, name) for module in modules if hasattr(module, name)
    )
    return function
