"""Every metric and protocol. A metric's entry here puts it in `q`, the reports and claim files."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .._errors import ClaimError, suggestion

HIGH, LOW, NEITHER = 1, -1, 0  # the direction in which a quantity supports a claim


@dataclass(frozen=True)
class Metric:
    name: str
    quantities: Mapping[str, int]  # name -> its good direction
    thresholds: tuple[str, ...]  # the defaults; none for a report-only metric
    shows: str
    does_not_show: str
    options: Mapping[str, Any] = field(default_factory=dict)  # name -> default
    needs_behaviour: bool = True  # inconclusive when the model does not do the task

    def checked_options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The defaults with `given` laid over them."""
        for name in given.keys() - self.options.keys():
            hint = suggestion(name, self.options) if self.options else "It takes none."
            raise ClaimError(f"The metric {self.name} has no option {name!r}. {hint}")
        return {**self.options, **given}


def _single(name: str, direction: int, threshold: str, shows: str, does_not_show: str) -> Metric:
    """A metric with one quantity, which has its name."""
    return Metric(
        name, {name: direction}, (f"{name} {threshold}",) if threshold else (), shows, does_not_show
    )


_D01 = (
    Metric(
        "effect_size",
        {"cohens_d": HIGH, "glass_delta": HIGH, "hedges_g": HIGH},
        ("cohens_d > 0.8",),
        "Ablated one at a time, the circuit's components change the score more than the others do.",
        "That they work together, that they are enough, or that their positions are right.",
    ),
    Metric(
        "dose_response",
        {"monotonicity": HIGH, "selectivity": HIGH},
        ("monotonicity >= 0.8", "selectivity > 2"),
        "The behaviour fades as more of the circuit is ablated, and faster than for random circuits.",
        "That every component matters: one dominant head can give the same curve.",
    ),
    _single(
        "corrupt_restore_behavioral",
        HIGH,
        "> 0.5",
        "The circuit's clean outputs bring the behaviour back on the corrupt prompts.",
        "That the circuit computes the answer: late heads that only carry it pass too.",
    ),
    _single(
        "output_variants",
        HIGH,
        "> 0.7",
        "Faithfulness: the share of the behaviour that the circuit keeps when all else in scope is ablated.",
        "That it works as the model does. A mean can hide prompts that err in opposite directions.",
    ),
    _single(
        "output_variants_kl",
        LOW,
        "< 1",
        "The circuit alone predicts nearly the same distribution over the vocabulary as the full model.",
        "That the answer is right: most of the distribution is about other tokens.",
    ),
    _single(
        "output_variants_topk",
        HIGH,
        "> 0.7",
        "The circuit alone keeps the full model's five likeliest tokens.",
        "That it ranks them in the same order.",
    ),
    _single(
        "mean_centered_logit",
        HIGH,
        "",
        "Faithfulness on the answer's logit against the whole vocabulary, with no wrong answer involved.",
        "Whether the answer beats its nearest rival.",
    ),
)
_D02 = (
    _single(
        "ce_delta",
        HIGH,
        "> 0.5",
        "Without the circuit, the model gives the answer less probability.",
        "That the harm is specific to this task.",
    ),
    _single(
        "per_token_nll",
        HIGH,
        "",
        "How much more the ablation hurts the answer than the prompt's own tokens.",
        "What the ablation does to other text.",
    ),
    _single(
        "calibration",
        LOW,
        "< 0.1",
        "The circuit alone is as confident as the full model, from the hard prompts to the easy ones.",
        "That either is calibrated against the truth.",
    ),
    _single(
        "generalization_gap",
        LOW,
        "< 0.2",
        "The circuit is as faithful on held-out prompts as on the others.",
        "That it is faithful on prompts unlike either set.",
    ),
    _single(
        "mdl_compression",
        HIGH,
        "> 0.5",
        "A small share of the components explains a large share of the output distribution.",
        "A code length: the measure only follows the spirit of minimum description length.",
    ),
    _single(
        "normative_account",
        HIGH,
        "",
        "How often the circuit alone prefers the right answer.",
        "That it errs where the model errs. The details count the shared mistakes.",
    ),
    _single(
        "error_boundary",
        HIGH,
        "",
        "The circuit alone finds the same prompts easy and hard as the full model.",
        "That their scores are close: only the ranks are compared.",
    ),
)
_D03 = (
    _single(
        "subnetwork_probe",
        HIGH,
        "> 0.7",
        "A linear probe can read the label from the circuit's outputs at the last token.",
        "That the model uses that information. Random heads often hold it too, so read the control.",
    ),
    _single(
        "boundary_sweep",
        NEITHER,
        "",
        "The smallest share of the circuit from which the probe still reads the label.",
        "That the rest of the circuit is idle.",
    ),
    _single(
        "epistemic_gradient",
        NEITHER,
        "",
        "How fast the label becomes readable from the circuit as depth grows.",
        "Where the label is computed: it may only be moved to the last token there.",
    ),
    _single(
        "cross_task_generalization",
        HIGH,
        "> 0.5",
        "The circuit is faithful on every related task.",
        "That it serves no unrelated task just as well.",
    ),
)
_HYPOTHESIS_TESTS = (
    Metric(
        "equivalence",
        {"win_rate_gap": LOW},
        ("win_rate_gap < 0.1",),
        "The circuit alone outscores the full model about as often as it falls short.",
        "That the differences are small: it reads only their signs.",
    ),
    Metric(
        "independence",
        {"independence_p": HIGH},
        ("independence_p > 0.05",),
        "No dependence was found between the model's scores with and without the circuit.",
        "That there is none: few prompts make this test easy to pass.",
    ),
    Metric(
        "sufficiency",
        {"sufficiency_p": LOW},
        ("sufficiency_p < 0.05",),
        "Alone, the circuit is closer to the full model than nine in ten random circuits are.",
        "That it is close: random circuits are a low bar.",
    ),
    Metric(
        "partial_necessity",
        {"necessity_p": LOW},
        ("necessity_p < 0.05",),
        "Ablating the circuit changes the score more than ablating nine in ten random circuits does.",
        "That the behaviour is gone without it.",
    ),
    Metric(
        "minimality",
        {"redundant_share": LOW},
        ("redundant_share <= 0",),
        "No member of the circuit matters as little as a random outsider.",
        "That no smaller circuit would do: members are taken out one at a time.",
    ),
)
_OTHERS = (
    Metric(
        "knockout",
        {"recovery": LOW},
        (),
        "The share of the score that is left when the circuit is ablated.",
        "That the circuit is idle when much is left: backup components can take over.",
    ),
    Metric(
        "robustness",
        {"worst_faithfulness": HIGH},
        (),
        "Whether faithfulness survives each of the four ablations.",
        "Which ablation asks the right question. Zero ablation harms most circuits.",
    ),
    Metric(
        "completeness",
        {"incompleteness": LOW},
        (),
        "Whether the circuit and the full model react alike when the same part is taken out of both.",
        "The worst case: it searches some subsets, so the value is a lower bound.",
    ),
    Metric(
        "circuit_probe",
        {"knn_accuracy": HIGH, "ablation_drop": HIGH, "block_drop": HIGH, "circuit_neurons": NEITHER},
        ("knn_accuracy > 0.9", "ablation_drop > 0.03"),
        "Some neurons of the block sort prompts by the variable, and ablating them hurts the task.",
        "That the block is needed for the task: block_drop says that.",
        {"variable": "label", "epochs": 90, "penalty": 1e-7},
        needs_behaviour=False,
    ),
    Metric(
        "residual_probe",
        {"probe_accuracy": HIGH},
        (),
        "A probe can read the variable from the residual stream after the block.",
        "That the block computes the variable, or that the model uses it.",
        {"variable": "label", "hidden": 0},
        needs_behaviour=False,
    ),
    Metric(
        "full_score",
        {"full_score": HIGH},
        (),
        "How well the full model does the task. Every other metric reports it too.",
        "Anything about the circuit.",
        needs_behaviour=False,
    ),
)

PROTOCOLS = {"D01": _D01, "D02": _D02, "D03": _D03, "hypothesis_tests": _HYPOTHESIS_TESTS}
METRICS = {metric.name: metric for group in (*PROTOCOLS.values(), _OTHERS) for metric in group}
METRIC_OF = {quantity: metric for metric in METRICS.values() for quantity in metric.quantities}
_OTHER_NAMES = {"faithfulness": "output_variants", "d": "cohens_d"}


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
    owner = METRIC_OF.get(_OTHER_NAMES.get(text, text))
    return f"It is a quantity of the metric {owner.name!r}." if owner else suggestion(name, known)


def quantity_named(name: object) -> str:
    """A quantity's own name, given that or another name for it."""
    own = _OTHER_NAMES.get(str(name), str(name))
    if own in METRIC_OF:
        return own
    if own in METRICS:
        raise ClaimError(
            f"{own} is a metric. Name one of its quantities: {', '.join(METRICS[own].quantities)}."
        )
    raise ClaimError(f"There is no quantity {name!r}. {suggestion(name, [*METRIC_OF, 'faithfulness'])}")


def direction_of(quantity: str) -> int:
    return METRIC_OF[quantity].quantities[quantity]
