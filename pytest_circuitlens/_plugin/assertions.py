"""The assertion helpers. They judge the running test's claim, or `claim=` anywhere."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pytest

from .._claim.running import running_claim
from .._claim.verdicts import ruling_of
from .._errors import ClaimError, ClaimFailed, Inconclusive, brief
from .._report.terminal import explain, printable, printable_lines
from .._spec.catalogue import METRIC_OF, METRICS
from .._spec.protocol import Check
from .._spec.results import OF_THE_MODEL
from .._spec.threshold import Threshold, as_threshold, name_as_written
from .running import running_test

if TYPE_CHECKING:
    from .._claim.claim import Claim
    from .._claim.measurement import Measurement
    from .._claim.verdicts import Verdict

__tracebackhide__ = True


def assert_effect_size(*thresholds: Threshold | str, claim: Claim | None = None) -> Measurement:
    """The circuit's heads matter more than the others. The default is `d > 0.8`."""
    return _assert_metric("assert_effect_size", "effect_size", thresholds, claim)


def assert_dose_response(*thresholds: Threshold | str, claim: Claim | None = None) -> Measurement:
    """The behaviour fades with the dose. The defaults are `monotonicity >= 0.8` and `selectivity > 2`."""
    return _assert_metric("assert_dose_response", "dose_response", thresholds, claim)


def assert_computes(
    variable: str, *thresholds: Threshold | str, claim: Claim | None = None, **options: Any
) -> Measurement:
    """The claim's block computes `variable`, a field of the prompts. `options` are circuit_probe's.

    The defaults are `q.knn_accuracy > 0.9` and `q.ablation_drop > 0.03`.
    """
    if not isinstance(variable, str) or {"<", ">"} & set(variable):
        raise ClaimError(
            f"assert_computes first takes the name of a field of the prompts, not {brief(variable)}. "
            "Write assert_computes('label', q.knn_accuracy > 0.9)."
        )
    return _assert_metric("assert_computes", "circuit_probe", thresholds, claim, variable=variable, **options)


def assert_attends(
    heads: Any,
    *thresholds: Threshold | str,
    query: str | int = "end",
    key: str | int,
    claim: Claim | None = None,
) -> Measurement:
    """These heads attend from the position `query` to the position `key`, in the claim's model and task."""
    if isinstance(heads, Threshold) or not thresholds:
        raise ClaimError(
            "assert_attends takes heads and then a threshold, as in "
            "assert_attends(['9.9'], q.attention > 0.4, query='end', key='IO')."
        )
    test = running_test()
    about = test.claim_about(heads) if test and claim is None else running_claim(claim).replace(circuit=heads)
    if not any(part.kind in ("head", "attn") for part in about.circuit._components):
        raise ClaimError(f"assert_attends first takes heads, such as ['9.9'], and {brief(heads)} has none.")
    return _assert_metric("assert_attends", "attention", thresholds, about, query=query, key=key)


def assert_therapeutic_window(
    *thresholds: Threshold | str, claim: Claim | None = None, **options: Any
) -> Measurement:
    """Some strengths change the task and little else. `options` are strength_response's.

    The defaults are `q.max_effect > 0.5`, `q.therapeutic_ratio > 2` and `q.selectivity_index > 10`.
    """
    return _assert_metric("assert_therapeutic_window", "strength_response", thresholds, claim, **options)


def assert_holds(*thresholds: Threshold | str, claim: Claim | None = None, **options: Any) -> None:
    """Every threshold is met, whichever metrics they belong to."""
    if not thresholds:
        raise ClaimError("assert_holds needs a threshold, as in assert_holds(q.faithfulness > 0.7).")
    chosen = [as_threshold(threshold) for threshold in thresholds]
    _judge(running_claim(claim), [_asserted(METRIC_OF[one.quantity].name, one) for one in chosen], **options)


def assert_no_counterexample(*, claim: Claim | None = None, **options: Any) -> None:
    """A search finds no prompt that the full model gets right and the circuit alone gets wrong."""
    from .._claim.counterexample import find_counterexample

    claim = running_claim(claim)
    if test := running_test():
        test.claim_in_use, test.searched = claim, True
    found = find_counterexample(claim, **options)
    if found is not None:
        raise ClaimFailed(printable_lines(str(found)))


def assert_check(check: Check) -> None:
    """One test of a protocol or of a claim file."""
    _judge(running_claim(), [check])


def _assert_metric(
    helper: str, metric: str, given: Sequence[object], claim: Claim | None, /, **options: Any
) -> Measurement:
    thresholds = [as_threshold(threshold) for threshold in given or METRICS[metric].thresholds]
    for threshold in thresholds:
        if threshold.quantity not in (*METRICS[metric].quantities, *OF_THE_MODEL):
            raise ClaimError(
                f"{helper} judges {', '.join(METRICS[metric].quantities)}, and {name_as_written(threshold)} belongs "
                f"to the metric {METRIC_OF[threshold.quantity].name}. Write assert_holds(q.{threshold})."
            )
    verdicts = _judge(running_claim(claim), [_asserted(metric, one) for one in thresholds], **options)
    assert verdicts[0].measurement is not None
    return verdicts[0].measurement


def _asserted(metric: str, threshold: Threshold) -> Check:
    """To skip an assertion that cannot apply would also skip the rest of its test."""
    return Check(threshold.quantity, metric, threshold, required=True)


def _judge(claim: Claim, checks: Sequence[Check], /, **options: Any) -> list[Verdict]:
    """Judge them all before raising, so that the report has every value."""
    if test := running_test():
        claim = test.claim_in_use = test.stopping_as_asked(claim)
    chosen = _options_by_metric([check.metric for check in checks], options)
    verdicts = [claim._verdict(check, **chosen[check.metric]) for check in dict.fromkeys(checks)]
    if test:
        test.record(claim, verdicts)

    # Inconclusive comes first. Otherwise an expected failure of another threshold would hide it.
    rulings = list(map(ruling_of, verdicts))
    if faults := [ruling for outcome in _ERRORS for ruling in rulings if ruling.outcome == outcome]:
        message = "\n".join(explain(ruling.entry()) for ruling in faults)
        raise _ERRORS[faults[0].outcome](message, faults[0].verdict.measurement)
    if skipped := next((ruling.verdict for ruling in rulings if ruling.outcome == "skipped"), None):
        pytest.skip(printable(f"{skipped.quantity} does not apply. {skipped.reason}"))
    return verdicts


def _options_by_metric(names: Sequence[str], options: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Give each metric the options that it has. One that none of them has is an error."""
    metrics = [METRICS[name] for name in names]
    if unknown := {name: v for name, v in options.items() if all(name not in m.options for m in metrics)}:
        max(metrics, key=lambda metric: len(metric.options)).checked_options(unknown)
    return {m.name: {name: v for name, v in options.items() if name in m.options} for m in metrics}


_ERRORS = {"inconclusive": Inconclusive, "failed": ClaimFailed}
