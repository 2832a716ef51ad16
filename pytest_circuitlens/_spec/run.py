"""Run: one forward pass over a set of prompts, with one intervention."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

from .._parts.dictionary import Dictionary
from .._parts.feature_part import dictionaries_of
from .._parts.part import Member
from .._parts.shape import Shape
from .._parts.site import Site
from .scope import Scope


class Needs(NamedTuple):
    """What some runs require of an engine. Whether the incremental engine can meet that depends on the model."""

    longest_prompt: int
    on_edges: bool = False


@dataclass(frozen=True)
class Silenced:
    """Output units of one matrix whose weights are set to zero, as circuit probing ablates them. The biases stay.

    `matrix` is q, k, v or o in attention, and in, gate or out in an MLP. Units are counted along that matrix
    alone, head by head, even where the model stores it fused with others.
    """

    layer: int
    matrix: str
    units: tuple[int, ...]


@dataclass(frozen=True)
class Run:
    """What a forward pass changes. `Run()` is the full model, and `Run("restore")` is the model on corrupt prompts.

    `without` ablates the members. `only` ablates all else in the scope. `restore` runs the corrupt prompts and patches
    in the members' clean activations. `add` steers by adding the members' vectors.
    """

    kind: Literal["only", "without", "restore", "add"] = "without"
    members: frozenset[Member] = frozenset()
    ablation: str | None = None  # None if nothing is ablated
    scope: Scope | None = None  # set for `only`
    strength: float = 1.0
    silenced: tuple[Silenced, ...] = ()  # used on a run that changes nothing else

    def at(self, strength: float) -> Run:
        """This run at another strength. At 0, a run on the clean prompts is the full run."""
        return replace(self, strength=float(strength)) if strength or self.kind == "restore" else Run()

    @cached_property
    def text(self) -> str:
        """Identifies the run in every process. The runner adds the digests of its dictionaries."""
        members = sorted(f"{part.digest}@{position}" for part, position in self.members)
        scope = self.scope and self.scope.digest
        return repr((self.kind, members, self.ablation, scope, self.strength, self.silenced))

    @cached_property
    def dictionaries(self) -> tuple[Dictionary, ...]:
        own = dictionaries_of(member.part for member in self.members)
        return tuple(sorted({*own, *(self.scope.dictionaries if self.scope else ())}, key=lambda d: d.name))

    @property
    def reads(self) -> str:
        """Which prompts the model is given: "clean" or "corrupt"."""
        return "corrupt" if self.kind == "restore" else "clean"

    @property
    def writes(self) -> str | None:
        """Where the patched values come from: the name of an ablation, or "clean" for the full run."""
        return "clean" if self.kind == "restore" and self.members else self.ablation

    @cached_property
    def on_edges(self) -> bool:
        return self.scope.on_edges if self.scope else any(part.kind == "edge" for part, _ in self.members)

    @cached_property
    def sites(self) -> list[Site]:
        """The sites that it edits. For an edge that is its receiver's."""
        if self.scope:
            return self.scope.sites
        return sorted({site for part, _ in self.members for site in part.sites})

    def first_layer(self, shape: Shape) -> int:
        """The first layer that it changes. For a run that changes nothing, the number of layers."""
        if self.scope and self.on_edges:
            return 0
        # The logits, and the stream that they read, count as the last layer.
        layers = (site.layer if 0 <= site.layer < shape.layers else shape.layers - 1 for site in self.sites)
        return min([*layers, *(group.layer for group in self.silenced)], default=shape.layers)
