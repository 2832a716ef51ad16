"""Scope: all that `only` ablates, but for the parts that it keeps."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from .._parts.dictionary import Dictionary, Feature
from .._parts.direction import Direction
from .._parts.kinds import KINDS
from .._parts.site import Site
from .components import Component, Node, Shape, sites_of


@dataclass(frozen=True)
class Scope:
    shape: Shape
    regions: tuple[tuple[str, tuple[Site, ...]], ...]  # each kind, with the sites at which it is in scope
    dictionaries: tuple[Dictionary, ...] = ()
    obstacle: str | None = None  # why nothing can be run alone in it

    @classmethod
    def of(cls, components: Iterable[Component], shape: Shape, *, mlps: bool = False) -> Scope:
        parts = list(components)
        own = {part.kind for part in parts}
        if "edge" in own:
            return cls(shape, (("edge", ()),))
        kinds = own | {"mlp"} if mlps else own or {"head"}
        everywhere = {other for kind in kinds for other in KINDS[kind].scope}
        parts += [node for kind in everywhere for node in shape.nodes(kind)]
        sites = {
            kind: {site for part in parts if part.kind == kind for site in sites_of(part)} for kind in KINDS
        }
        # An MLP whose neurons are in scope is ablated through them, or those that are kept would be lost.
        sites["mlp"] -= {Site("mlp", site.layer) for site in sites["neuron"]}
        spread = [part for part in parts if isinstance(part, Direction) and len(sites_of(part)) > 1]
        return cls(
            shape,
            tuple((kind, tuple(sorted(found))) for kind, found in sites.items() if found or kind in own),
            tuple(dict.fromkeys(part.dictionary for part in parts if isinstance(part, Feature))),
            f"{spread[0]} is at several sites, where each would undo the last" if spread else None,
        )

    @property
    def kinds(self) -> list[str]:
        return [kind for kind, _ in self.regions]

    @property
    def on_edges(self) -> bool:
        return self.kinds == ["edge"]

    @property
    def has_many(self) -> bool:
        return any(KINDS[kind].many for kind in self.kinds)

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
        return list(dict.fromkeys(site for _, sites in self.regions for site in sites))

    def nodes(self, kind: str) -> list[Node]:
        return self.shape.nodes(kind, [site.layer for site in dict(self.regions).get(kind, ())])

    def count(self, kind: str) -> int:
        """How many parts of this kind there are. A site has as many directions as dimensions."""
        sites = dict(self.regions)[kind]
        counts = {
            "edge": self.shape.edge_count,
            "direction": lambda: sum(map(self.shape.width_of, sites)),
            "feature": lambda: sum((dictionary.size or 0) + 1 for dictionary in self.dictionaries),
        }
        return counts[kind]() if kind in counts else len(sites) * self.shape.units(kind)

    @property
    def size(self) -> int:
        return sum(map(self.count, self.kinds))
