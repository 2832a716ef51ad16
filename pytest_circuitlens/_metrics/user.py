"""Measuring a user's metric: its values on the circuit and on each control become a Finding."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from .._deferred import np
from .._errors import ClaimError, Inconclusive, brief
from .._spec.catalogue import Metric
from .._spec.circuit import Circuit
from .._spec.results import Finding, Quantity
from .._study.bootstrap import median, quantity
from .._study.study import Study


def user_finding(study: Study, metric: Metric, claim_on: Callable[[Circuit], Any]) -> Finding:
    """`claim_on` gives the claim with a circuit in the place of its own."""
    count = len(study.sample.prompts)

    def values(circuit: Circuit) -> dict[str, np.ndarray]:
        claim, runner = claim_on(circuit), study.runner
        try:
            with study.model.users_turn(f"The metric {metric.name}"):
                return _values(metric, claim, count)
        finally:
            study.runner = runner  # its own calls have replaced it

    own, controls = values(study.circuit), []
    for control in study.circuits[1:]:
        try:
            controls.append(values(control))
        except Inconclusive:
            controls.append(dict.fromkeys(own, np.array(np.nan)))
        except Exception as error:
            error.add_note(
                f"The metric {metric.name} was running on a control, which has no roles: {control}."
            )
            raise
    study.controls_run = len(controls)  # the function may have measured other metrics

    quantities, unjudged = {}, {}
    for name, found in own.items():
        others = [control[name].mean() for control in controls]
        if not np.isfinite(found).all():
            quantities[name] = Quantity(np.nan)
            unjudged[name] = (
                f"The metric {metric.name} gave NaN or infinity for {name}. Return finite values."
            )
        elif found.ndim:
            # Exact, so that rounding cannot fail `>= 1` when every prompt has 1.
            draws = study.sample.mean(found).clip(found.min(), found.max())
            draws[0] = found.mean()
            quantities[name] = quantity(draws, others, by_prompt=found)
        else:
            quantities[name] = Quantity(float(found), control=median(others))
    # The results file keeps the explanation, so a report needs none of the user's code.
    return Finding(quantities, explanation=[metric.shows] if metric.shows else [], unjudged=unjudged)


def _values(metric: Metric, claim: Any, count: int) -> dict[str, np.ndarray]:
    """Each quantity as one number or as [prompts]."""
    returned = metric.function(claim)
    named = returned if isinstance(returned, Mapping) else {next(iter(metric.quantities)): returned}
    if set(named) != set(metric.quantities):
        raise ClaimError(
            f"The metric {metric.name} returned {brief(returned)}, and its quantities are "
            f"{', '.join(metric.quantities)}. Return a mapping with the names that quantities= declares."
        )
    values = {}
    for name in metric.quantities:
        given = named[name].tolist() if hasattr(named[name], "tolist") else named[name]  # also off a GPU
        array = np.array(given, object)
        if array.shape not in ((), (count,)) or not all(isinstance(v, Real | np.bool_) for v in array.flat):
            what = f"values of shape {array.shape}" if array.shape not in ((), (count,)) else brief(given)
            raise ClaimError(
                f"The metric {metric.name} returned {what} for {name}. Return one number, or one for each "
                f"of the {count:,} prompts."
            )
        values[name] = array.astype(float)
    return values
