"""Run: one pass over a set of prompts with one intervention."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from .components import LOGITS, Edge, Member, Shape


@dataclass(frozen=True)
class Neurons:
    """Output units of one matrix whose weights are zeroed; their biases stay.

    `matrix` is q, k, v or o in attention, and in, gate or out in an MLP. Units count along that
    matrix alone, head by head, whether or not the model stores it fused with others.
    """

    layer: int
    matrix: str
    units: tuple[int, ...]


@dataclass(frozen=True)
class Run:
    """`without` and `restore` write values into the members; `only` writes into all else in scope.

    The full run is `Run()`, and the corrupt run is `Run("restore")`.
    """

    kind: Literal["only", "without", "restore"] = "without"
    members: frozenset[Member] = frozenset()
    ablation: str | None = None  # None where nothing is ablated
    scope: Literal["heads", "heads and MLPs", "edges"] = "heads"  # edges if the members are, else for `only`
    neurons: tuple[Neurons, ...] = ()  # on an otherwise full run

    @cached_property
    def text(self) -> str:
        """The same for equal runs in every process."""
        return repr((self.kind, sorted(map(str, self.members)), self.ablation, self.scope, self.neurons))

    @property
    def reads(self) -> str:
        """The prompts that go in."""
        return "corrupt" if self.kind == "restore" else "clean"

    @property
    def writes(self) -> str | None:
        """Where the written values come from: an ablation, or "clean" for the full run's own."""
        return "clean" if self.kind == "restore" and self.members else self.ablation

    def first_layer(self, shape: Shape) -> int:
        """No earlier layer is changed. For a run that changes nothing, the number of layers."""
        if self.kind == "only":
            return 0
        nodes = (c.receiver if isinstance(c, Edge) else c for c, _ in self.members)
        layers = [shape.layers - 1 if node == LOGITS else node.layer for node in nodes]
        return min([*layers, *(group.layer for group in self.neurons)], default=shape.layers)
