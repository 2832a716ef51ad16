"""Dimensions: the sizes of a model, against which a part checks that it exists."""

from __future__ import annotations

from dataclasses import dataclass, field

from .._errors import ClaimError, counted
from .kinds import KINDS
from .site import Site

_SITE_NOUNS = {"z": "attention", "attn": "attention", "mlp": "MLP", "neurons": "single MLP with neurons"}


@dataclass(frozen=True)
class Dimensions:
    layers: int
    heads: int
    width: int | None = None  # of the residual stream
    parallel: bool = False  # the MLP runs beside its layer's heads, and does not read their output
    absent: tuple[Site, ...] = ()  # the sites that some layers of a hybrid model lack
    # Graph files and masks do not record these two, so they are left out of comparisons.
    neurons: int = field(default=0, compare=False)
    d_head: int = field(default=0, compare=False)

    def __str__(self) -> str:
        width = f", width {self.width}" if self.width else ""
        size = f"{counted(self.layers, 'layer')} of {counted(self.heads, 'head')}"
        return size + width + ", parallel blocks" * self.parallel

    @property
    def is_hybrid(self) -> bool:
        """Whether some layer has no attention or no MLP."""
        return any(site.kind in ("z", "mlp") for site in self.absent)

    def width_of(self, site: Site) -> int:
        return {"z": self.heads * self.d_head, "neurons": self.neurons}.get(site.kind, self.width or 0)

    def units(self, kind: str) -> int:
        """How many parts of this kind one layer has."""
        return getattr(self, KINDS[kind].units, 1)

    def layers_with(self, kind: str) -> list[int]:
        """The layers that have parts of this kind."""
        return [layer for layer in range(self.layers) if Site(KINDS[kind].site, layer) not in self.absent]

    def lacks(self, site: Site) -> str | None:
        """Why the model has no such site, or None if it has."""
        if site.layer >= self.layers + (site.kind == "resid"):
            return f"the last is {site.kind}{self.layers - (site.kind != 'resid')}"
        if site in self.absent:
            return f"layer {site.layer} has no {_SITE_NOUNS[site.kind]}, or none under a name that is known"
        return None

    def require(self, site: Site, model: str) -> None:
        if cause := self.lacks(site):
            raise ClaimError(f"There is no site {site} in {model}, since {cause}. Name another.")
