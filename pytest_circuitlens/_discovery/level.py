"""Level: the kinds of part that are ranked together, such as heads with MLPs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from .._errors import ClaimError, brief, suggestion
from .._parts.dictionary import Dictionary
from .._parts.edge import Edge
from .._parts.feature_part import FeaturePart
from .._parts.kinds import KINDS
from .._parts.node import EMBED, LOGITS
from .._parts.part import Part
from .._parts.shape import Shape
from .._spec.part_set import PartSet

LEVELS = {"heads": ("head",), "nodes": ("head", "mlp"), "edges": ("edge",), "neurons": ("neuron",)}


@dataclass(frozen=True)
class Level:
    kinds: tuple[str, ...]
    dictionary: Dictionary | None = None  # for features

    @classmethod
    def named(cls, kind: object) -> Level:
        if isinstance(kind, Dictionary):
            return cls(("feature",), kind)
        if not isinstance(kind, str) or kind not in LEVELS:
            raise ClaimError(
                f"Cannot rank {brief(kind)}. {suggestion(kind, LEVELS)} For features, give a Dictionary."
            )
        return cls(LEVELS[kind])

    @property
    def on_edges(self) -> bool:
        return self.kinds == ("edge",)

    @property
    def site_kinds(self) -> list[str]:
        """The kinds of site at which its parts are read."""
        return [self.dictionary.site.kind] if self.dictionary else [KINDS[kind].site for kind in self.kinds]

    def parts(self, shape: Shape) -> Sequence[Part]:
        if self.dictionary:
            return [
                FeaturePart(self.dictionary, index) for index in (*range(self.dictionary.size or 0), None)
            ]
        return shape.edges() if self.on_edges else [node for kind in self.kinds for node in shape.nodes(kind)]

    def example(self) -> PartSet:
        """A small circuit of this level. A claim on it checks that the model can be ranked so."""
        if self.dictionary:
            return PartSet.everywhere([FeaturePart(self.dictionary, None)])
        return PartSet.everywhere([Edge(EMBED, LOGITS)] if self.on_edges else [], mlps="mlp" in self.kinds)
