"""Run: one pass over a set of prompts with one intervention."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from .._parts.dictionary import Dictionary, Feature
from .._parts.site import Site
from .components import Edge, Member, Shape, sites_of
from .scope import Scope


@dataclass(frozen=True)
class Silenced:
    """Output units of one matrix whose weights are zeroed; their biases stay.

    `matrix` is q, k, v or o in attention, and in, gate or out in an MLP. Units count along that
    matrix alone, head by head, whether or not the model stores it fused with others.
    """

    layer: int
    matrix: str
    units: tuple[int, ...]


@dataclass(frozen=True)
class Run:
    """`without` and `restore` write values into the members; `only` writes into all else in its scope.

    `add` steers with the members' vectors.

    The full run is `Run()`, and the corrupt run is `Run("restore")`.
    """

    kind: Literal["only", "without", "restore", "add"] = "without"
    members: frozenset[Member] = frozenset()
    ablation: str | None = None  # None where nothing is ablated
    scope: Scope | None = None  # for `only`
    strength: float = 1.0
    silenced: tuple[Silenced, ...] = ()  # on an otherwise full run

    def at(self, strength: float) -> Run:
        """This run at another strength. At 0, a run on the clean prompts is the full run."""
        return replace(self, strength=float(strength)) if strength or self.kind == "restore" else Run()

    @cached_property
    def text(self) -> str:
        """The same for equal runs in every process, but for the content of their dictionaries."""
        members = sorted(f"{getattr(part, 'digest', part)}@{position}" for part, position in self.members)
        scope = self.scope and self.scope.regions
        return repr((self.kind, members, self.ablation, scope, self.strength, self.silenced))

    @cached_property
    def dictionaries(self) -> tuple[Dictionary, ...]:
        own = (part.dictionary for part, _ in self.members if isinstance(part, Feature))
        return tuple(sorted({*own, *(self.scope.dictionaries if self.scope else ())}, key=lambda d: d.name))

    @property
    def reads(self) -> str:
        """The prompts that go in."""
        return "corrupt" if self.kind == "restore" else "clean"

    @property
    def writes(self) -> str | None:
        """Where the written values come from: an ablation, or "clean" for the full run's own."""
        return "clean" if self.kind == "restore" and self.members else self.ablation

    @cached_property
    def on_edges(self) -> bool:
        return self.scope.on_edges if self.scope else any(isinstance(c, Edge) for c, _ in self.members)

    @cached_property
    def sites(self) -> list[Site]:
        """Those that it edits; for an edge, its receiver's."""
        return (
            self.scope.sites
            if self.scope
            else sorted({s for part, _ in self.members for s in sites_of(part)})
        )

    def first_layer(self, shape: Shape) -> int:
        """No earlier layer is changed. For a run that changes nothing, the number of layers."""
        if self.scope and self.on_edges:
            return 0
        # The logits, and the stream that they read, count as the last layer.
        layers = (site.layer if 0 <= site.layer < shape.layers else shape.layers - 1 for site in self.sites)
        return min([*layers, *(group.layer for group in self.silenced)], default=shape.layers)
