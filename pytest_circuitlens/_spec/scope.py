"""Scope: all that `only` ablates, but for the parts that it keeps."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from .components import Component, Node, Shape
from .kinds import KINDS
from .site import Site


@dataclass(frozen=True)
class Scope:
    shape: Shape
    layers: tuple[tuple[str, tuple[int, ...]], ...]  # each kind, with the layers in which it is in scope

    @classmethod
    def of(cls, components: Iterable[Component], shape: Shape, *, mlps: bool = False) -> Scope:
        parts = list(components)
        own = {part.kind for part in parts}
        if "edge" in own:
            return cls(shape, (("edge", ()),))
        kinds = own | {"mlp"} if mlps else own or {"head"}
        everywhere = {other for kind in kinds for other in KINDS[kind].scope}
        nodes = [*parts, *(node for kind in everywhere for node in shape.nodes(kind))]
        layers = {kind: {node.site.layer for node in nodes if node.kind == kind} for kind in KINDS}
        return cls(shape, tuple((kind, tuple(sorted(found))) for kind, found in layers.items() if found))

    @property
    def kinds(self) -> list[str]:
        return [kind for kind, _ in self.layers]

    @property
    def on_edges(self) -> bool:
        return self.kinds == ["edge"]

    @property
    def name(self) -> str:
        """As in "heads and MLPs"."""
        return " and ".join(f"{KINDS[kind].noun}s" for kind in self.kinds)

    @property
    def unit(self) -> str:
        """As in "every head and MLP"."""
        return " and ".join(KINDS[kind].noun for kind in self.kinds)

    @cached_property
    def sites(self) -> list[Site]:
        return [Site(KINDS[kind].site, layer) for kind, layers in self.layers for layer in layers]

    def nodes(self, kind: str) -> list[Node]:
        return self.shape.nodes(kind, dict(self.layers).get(kind, ()))

    def count(self, kind: str) -> int:
        if kind == "edge":
            return self.shape.edge_count()
        return len(dict(self.layers)[kind]) * self.shape.units(kind)

    @property
    def size(self) -> int:
        return sum(map(self.count, self.kinds))
