"""FeaturePart: one feature of a dictionary, or its reconstruction error, as a part of a circuit."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import cast

from .dictionary import Dictionary, Feature
from .dimensions import Dimensions
from .direction_part import misplaced
from .part import Holder, Part, Region
from .site import Site


@dataclass(frozen=True)
class FeaturePart:
    holder: Dictionary
    index: int | None  # None for the reconstruction error

    kind = "feature"
    size = 1

    def __str__(self) -> str:
        return str(Feature(self.holder, self.index))

    @property
    def sites(self) -> tuple[Site, ...]:
        return (self.holder.site,)

    @property
    def output(self) -> FeaturePart:
        return self

    @property
    def digest(self) -> str:
        """The runner adds the dictionary's own digest, since a wrapped object has none."""
        return str(self)

    @property
    def has_vector(self) -> bool:
        return self.index is not None

    def held_by(self, holder: Holder) -> FeaturePart:
        return FeaturePart(cast(Dictionary, holder), self.index)

    def misfit(self, model: Dimensions) -> str | None:
        trained = f", which was trained on {self.holder.model_name}," if self.holder.model_name else ""
        return misplaced(f"the dictionary {self.holder.name}{trained}", self.holder.width, self.sites, model)

    def expanded(self, model: Dimensions) -> list[FeaturePart]:
        return [self]

    def regions(self, model: Dimensions) -> list[Region]:
        """Every feature of its dictionary, and the error."""
        return [Region(self.kind, self.holder.site, (self.holder.size or 0) + 1, self.holder)]


def features_among(parts: Iterable[Part]) -> list[FeaturePart]:
    return [part for part in parts if isinstance(part, FeaturePart)]


def dictionaries_of(parts: Iterable[Part]) -> tuple[Dictionary, ...]:
    return tuple(dict.fromkeys(feature.holder for feature in features_among(parts)))
