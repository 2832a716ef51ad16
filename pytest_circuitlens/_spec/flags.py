"""The flags that a pass can carry, the bars that make a quantity evidence, and which flags fail a test."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, NamedTuple

FLAGS = ("borderline", "uninformative", "padded", "template_dependent", "in_sample")
STRICT_FLAGS = ("borderline", "uninformative")
LEAST_SUPERIORITY = 0.8  # under it, a pass on Cohen's d rests on a part of the circuit

# What a flag does to its test: nothing; nothing, because the claim allows it; or fail it, and on whose word.
Effect = Literal["noted", "allowed", "default", "--circuit-strict", "--circuit-fail-on"]


class Bar(NamedTuple):
    """The level from which the summary counts a quantity as evidence."""

    comparison: str
    bound: float
    identifies: bool = True  # whether reaching it says "it is this circuit", and not some other

    def is_within(self, comparison: str, bound: float) -> bool:
        """Whether a threshold is at this bar or stricter."""
        if comparison[0] != self.comparison[0]:
            return False
        return bound >= self.bound if comparison[0] == ">" else bound <= self.bound


BARS = {
    "recovery": Bar("<", 0.5),
    "cohens_d": Bar(">", 0.8),
    "output_variants": Bar(">", 0.7),
    "corrupt_restore_behavioral": Bar(">", 0.5),
    "interchange_accuracy": Bar(">", 0.7),
    "selectivity": Bar(">", 2),
    "flip_rate": Bar(">", 0.5),
    "max_effect": Bar(">", 0.5),
    "therapeutic_ratio": Bar(">", 2),
    "selectivity_index": Bar(">", 10),
    "monotonicity": Bar(">=", 0.8, identifies=False),
    "generalization_gap": Bar("<", 0.2, identifies=False),
    "cross_task_generalization": Bar(">", 0.5, identifies=False),
    "worst_faithfulness": Bar(">", 0.7),
}
EFFECT_SIZES = ("cohens_d", "glass_delta", "hedges_g")  # one finding on three scales, which share a bar


@dataclass(frozen=True)
class Strictness:
    """What a run's options ask beyond the default."""

    strict: bool = False
    fail_on: tuple[str, ...] = ()

    def effect(
        self, flag: str, quantity: str, comparison: str, bound: float, allow: Collection[str]
    ) -> Effect:
        """What this flag does to a pass on this threshold. A referee's --circuit-fail-on outranks `allow`."""
        if flag in self.fail_on:
            return "--circuit-fail-on"
        if flag in allow:
            return "allowed"
        bar = BARS.get("cohens_d" if quantity in EFFECT_SIZES else quantity)
        claims_the_circuit = bar is not None and bar.identifies and bar.is_within(comparison, bound)
        if flag == "in_sample" or (flag in ("uninformative", "padded") and claims_the_circuit):
            return "default"
        return "--circuit-strict" if self.strict and flag in STRICT_FLAGS else "noted"
