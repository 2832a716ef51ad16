"""The flags that a pass can carry, and the rule for which of them fail the test."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from .catalogue import facts_of

FLAGS = ("borderline", "uninformative", "padded", "template_dependent", "in_sample", "dormant", "readout")
# These say that the pass is not about this circuit, so they fail a threshold that claims it is.
ON_THE_CIRCUIT = ("uninformative", "padded", "dormant", "readout")
STRICT_FLAGS = ("borderline", "uninformative")

# What a flag does to its test. "noted" and "allowed" leave it passing; the others say what made it fail.
Effect = Literal["noted", "allowed", "default", "--circuit-strict", "--circuit-fail-on"]


@dataclass(frozen=True)
class Strictness:
    """The options --circuit-strict and --circuit-fail-on, which make more flags fail a test."""

    strict: bool = False
    fail_on: tuple[str, ...] = ()

    def effect(
        self, flag: str, quantity: str, comparison: str, bound: float, allow: Collection[str]
    ) -> Effect:
        """Decide what a flag does to a pass on this threshold. --circuit-fail-on overrides the claim's `allow`."""
        if flag in self.fail_on:
            return "--circuit-fail-on"
        if flag in allow:
            return "allowed"
        bar = facts_of(facts_of(quantity).rescales or quantity).bar
        claims_the_circuit = bar is not None and bar.identifies and bar.is_within(comparison, bound)
        if flag == "in_sample" or (flag in ON_THE_CIRCUIT and claims_the_circuit):
            return "default"
        return "--circuit-strict" if self.strict and flag in STRICT_FLAGS else "noted"
