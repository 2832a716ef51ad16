"""WholeSite: all of a site's activation as one part. Users cannot name it; a direction is compared with it."""

from __future__ import annotations

from dataclasses import dataclass

from .dimensions import Dimensions
from .part import Holder, Region
from .site import Site


@dataclass(frozen=True)
class WholeSite:
    site: Site

    kind = "site"
    size = 1
    holder = None
    has_vector = False

    def __str__(self) -> str:
        return str(self.site)

    @property
    def sites(self) -> tuple[Site, ...]:
        return (self.site,)

    @property
    def output(self) -> WholeSite:
        return self

    @property
    def digest(self) -> str:
        return f"all of {self.site}"

    def held_by(self, holder: Holder) -> WholeSite:
        return self

    def misfit(self, model: Dimensions) -> str | None:
        return model.lacks(self.site)

    def expanded(self, model: Dimensions) -> list[WholeSite]:
        return [self]

    def regions(self, model: Dimensions) -> list[Region]:
        return []
