"""Edit: the one change that a run makes to an activation, x ← x + strength × (source − x), along some parts."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .._spec.components import Member, Node, Shape
from .._spec.kinds import KINDS
from .._spec.run import Run
from .._spec.site import Site
from .batch import Tokens


@dataclass
class Activations:
    """A batch's activations at some sites, as rows, and the row of each of its tokens."""

    rows: np.ndarray  # [prompts, positions]
    sites: dict[Site, Tensor]  # [rows, ...]

    def __getitem__(self, site: tuple[str, int]) -> Tensor:
        return self.sites[Site(*site)]


@dataclass(frozen=True)
class Edit:
    site: Site
    units: int  # how many equal parts the site has
    parts: list[Member]
    outside: bool  # whether all but the parts is changed
    source: Activations | None  # None is zero
    strength: float

    def chosen(self, tokens: Tokens) -> np.ndarray:
        """The units that are changed at each token: [tokens, units]."""
        by_position = defaultdict(list)
        for node, position in self.parts:
            by_position[position].append(max(node.unit, 0))  # type: ignore[union-attr]
        listed = np.zeros((len(tokens), self.units), bool)
        for position, units in by_position.items():
            listed[np.ix_(tokens.at(position), np.array(units))] = True
        return ~listed if self.outside else listed

    def apply(self, x: Tensor, tokens: Tokens) -> None:
        """Change `x`, [tokens, width], in place. At full strength, what is replaced is never read."""
        chosen = self.chosen(tokens)
        touched = np.flatnonzero(chosen.any(0))
        units = slice(None) if len(touched) == self.units else torch.as_tensor(touched, device=x.device)
        parts = x.unflatten(1, (self.units, -1))  # [tokens, units, unit's width]
        live = parts[:, units]
        if self.source is None:
            target = torch.zeros_like(live)
        else:
            table = self.source[self.site].reshape(-1, *parts.shape[1:]).to(x.device)
            target = table[:, units][torch.as_tensor(tokens.pick(self.source.rows), device=x.device)].to(
                x.dtype
            )
        if self.strength != 1:
            target = live.lerp(target, self.strength)
        parts[:, units] = torch.where(
            torch.as_tensor(chosen[:, touched, None], device=x.device), target, live
        )


def edits_of(run: Run, shape: Shape, source: Activations) -> dict[Site, Edit]:
    """What a run on anything but edges does, site by site."""
    parts = defaultdict(list)
    for member in run.members:
        assert isinstance(member.component, Node)
        parts[member.component.site].append(member)
    units = {kind.site: shape.units(name) for name, kind in KINDS.items() if kind.site}
    values = None if run.writes == "zero" else source
    return {
        site: Edit(site, units[site.kind], parts[site], run.kind == "only", values, run.strength)
        for site in run.sites
    }
