"""The metrics by name, and the protocols. The decorator `metric` fills the tables as `_metrics` is imported."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from .._errors import ClaimError, plain, suggestion

HIGH, LOW, NEITHER = 1, -1, 0  # the direction in which a quantity supports a claim


@dataclass(frozen=True)
class Metric:
    name: str
    function: Callable[..., Any]  # a built-in one takes a Study and gives a Finding; a user's takes a Claim
    built_in: bool
    quantities: Mapping[str, int]  # name -> its good direction
    thresholds: tuple[str, ...]  # the defaults; none for a report-only metric
    shows: str
    does_not_show: str
    options: Mapping[str, Any]  # name -> default
    needs_behaviour: bool  # inconclusive when the model does not do the task

    def checked_options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The defaults with `given` laid over them."""
        if unknown := [name for name in given if name not in self.options]:
            hint = suggestion(unknown[0], self.options) if self.options else "It takes none."
            raise ClaimError(f"The metric {self.name} has no option {unknown[0]!r}. {hint}")
        return {**self.options, **{name: plain(value) for name, value in given.items()}}


METRICS: dict[str, Metric] = {}
METRIC_OF: dict[str, Metric] = {}  # by quantity
PROTOCOLS = {
    "D01": (
        "effect_size", "dose_response", "corrupt_restore_behavioral", "output_variants",
        "output_variants_kl", "output_variants_topk", "mean_centered_logit",
    ),
    "D02": (
        "ce_delta", "per_token_nll", "calibration", "generalization_gap", "mdl_compression",
        "normative_account", "error_boundary",
    ),
    "D03": ("subnetwork_probe", "boundary_sweep", "epistemic_gradient", "cross_task_generalization"),
    "hypothesis_tests": ("equivalence", "independence", "sufficiency", "partial_necessity", "minimality"),
}  # fmt: skip
ALIASES = {"faithfulness": "output_variants", "d": "cohens_d"}


def shown_name(name: str) -> str:
    """A metric or quantity as people read it. Test ids and the results file keep its own name."""
    return "faithfulness" if name == ALIASES["faithfulness"] else name


def metric_named(name: object) -> Metric:
    if isinstance(name, str) and name in METRICS:
        return METRICS[name]
    if str(name) in PROTOCOLS or re.match(r"[\w.]+ *[<>]", str(name)):
        kind = "protocol" if str(name) in PROTOCOLS else "threshold"
        raise ClaimError(f"{str(name)!r} is a {kind}, not a metric. Run it with claim.judge({str(name)!r}).")
    raise ClaimError(f"There is no metric {name!r}. {metric_hint(name, METRICS)}")


def metric_hint(name: object, known: Iterable[str]) -> str:
    """For a name that is not among `known`: the metric whose quantity it is, or else the nearest."""
    text = str(name).removeprefix("q.")
    owner = METRIC_OF.get(ALIASES.get(text, text))
    return f"It is a quantity of the metric {owner.name!r}." if owner else suggestion(name, known)


def quantity_named(name: object) -> str:
    """A quantity's own name, given that or another name for it."""
    own = ALIASES.get(str(name), str(name))
    if own in METRIC_OF:
        return own
    if own in METRICS:
        raise ClaimError(
            f"{own} is a metric. Name one of its quantities: {', '.join(METRICS[own].quantities)}."
        )
    raise ClaimError(f"There is no quantity {name!r}. {suggestion(name, [*METRIC_OF, 'faithfulness'])}")
