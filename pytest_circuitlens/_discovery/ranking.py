"""A score for every part of a kind, and the circuits that come of the best."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from .._errors import ClaimError, MissingInput, brief, suggestion
from .._parts.dictionary import Dictionary, Feature
from .._spec.circuit import Circuit
from .._spec.components import Component, Edge, Member, Shape
from .._spec.method import whole_number
from .._study.sample import Sample
from .._study.study import Study

MAX_STEPS = 1000
LEVELS = {"heads": ("head",), "nodes": ("head", "mlp"), "edges": ("edge",), "neurons": ("neuron",)}


@dataclass(frozen=True)
class Level:
    """What is ranked."""

    kinds: tuple[str, ...]
    dictionary: Dictionary | None = None

    @classmethod
    def named(cls, kind: object) -> Level:
        if isinstance(kind, Dictionary):
            return cls(("feature",), kind)
        if not isinstance(kind, str) or kind not in LEVELS:
            raise ClaimError(
                f"Cannot rank {brief(kind)}. {suggestion(kind, LEVELS)} For features, give a Dictionary."
            )
        return cls(LEVELS[kind])

    def parts(self, shape: Shape) -> list[Component]:
        if self.dictionary:
            return [Feature(self.dictionary, index) for index in (*range(self.dictionary.size or 0), None)]
        if self.kinds == ("edge",):
            senders = shape.senders()
            return [Edge(s, to, port) for to, port in shape.inputs() for s in senders[: shape.fan_in(to)]]
        return [node for kind in self.kinds for node in shape.nodes(kind)]

    def example(self) -> Circuit:
        """A circuit that asks of a model what ranking this level does."""
        if self.dictionary:
            return Circuit([self.dictionary.error])
        return Circuit(["embed->logits"] if self.kinds == ("edge",) else [], mlps="mlp" in self.kinds)


@dataclass(frozen=True, eq=False)
class Ranked:
    scores: Mapping[Component, float]
    chosen_on: frozenset[str] = frozenset()

    @cached_property
    def order(self) -> list[Component]:
        """By magnitude, the largest first."""
        return sorted(self.scores, key=lambda part: -abs(self.scores[part]))

    @cached_property
    def has_mlps(self) -> bool:
        return any(part.kind == "mlp" for part in self.scores)

    def circuit(self, parts: Iterable[Component]) -> Circuit:
        circuit = Circuit([Member(part) for part in parts], mlps=self.has_mlps)
        circuit._scores, circuit._chosen_on, circuit._ranked = self.scores, self.chosen_on, circuit._has_edges
        return circuit

    def top(self, count: int) -> Circuit:
        return self.circuit(self.order[:count])

    def connected(self, parts: list[Component]) -> Circuit:
        """These parts, less any edges that lie on no path from the embedding to the logits."""
        dangling = set(self.circuit(parts)._dangling)
        return self.circuit(part for part in parts if part not in dangling)


def checked_steps(steps: object) -> int:
    return whole_number("steps", steps, 1, MAX_STEPS)


def require_corrupt(sample: Sample) -> None:
    if sample.prompts[0].corrupt_ids is None:
        raise MissingInput(
            f"Ranking compares each prompt with a corrupt one, and {sample.name} have none. Add a `corrupt` "
            "field to each row: the same prompt, with what the answer depends on changed."
        )
    if all(prompt.corrupt_ids == prompt.clean_ids for prompt in sample.prompts):
        raise MissingInput(
            f"Among {sample.name}, each corrupt prompt equals its clean one, so every part would score 0. "
            "Write corrupt prompts that differ."
        )


def ranked(study: Study, sample: Sample, level: Level, steps: int) -> Ranked:
    """The study must be open."""
    from .attribution import Attribution  # imports torch

    require_corrupt(sample)
    if not (parts := level.parts(study.shape)):
        raise ClaimError(f"{study.model.name} has no {level.kinds[0]}s to rank. Rank 'heads' or 'nodes'.")
    if level.kinds == ("edge",) and study.runner.engine_name == "hooks":
        # A real run refuses a model in which edges are not defined.
        study.subset(sample.name, sample.prompts[:1]).scores([study.only(level.example(), "resample")])
    totals = sample.read(Attribution(study.task.score, level.kinds, steps, level.dictionary), "ranking")
    if not totals["attribution"].any():
        raise MissingInput(
            f"On {sample.name} every part scores exactly 0: the task's score has no gradient there, or these "
            "parts pass on nothing that the corrupt prompts change. Rank other parts, or use a score that changes "
            "smoothly with the logits."
        )
    means = (totals["attribution"] / len(sample.prompts)).tolist()
    return Ranked(
        dict(zip(parts, means, strict=True)), frozenset(name for p in sample.prompts for name in p.identities)
    )
