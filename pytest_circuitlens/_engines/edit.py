"""Edit: the change that a run makes at one site, x ← x + strength × (source − x), along some parts alone.

Steering is the same with a fixed vector in the place of (source − x).
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._parts.dictionary import Dictionary
from .._parts.kinds import KINDS
from .._parts.part import Member
from .._parts.shape import Shape
from .._parts.site import Site
from .._spec.run import Run
from .activations import Activations
from .arithmetic import ARITHMETIC, UNITS, Arithmetic, EditedSite
from .batch import Tokens
from .coder import Coder
from .transfer import sent


@dataclass(frozen=True, eq=False)
class Edit:
    at: EditedSite
    members: list[Member]
    inverted: bool  # everything at the site but the members is changed, as when a circuit runs alone
    strength: float
    steers: bool = False

    @property
    def has_vectors(self) -> bool:
        """Whether it involves directions or features, and not just whole heads, MLPs or neurons."""
        return bool(self.steers or self.at.coders or self._by_arithmetic.keys() - {UNITS})

    def apply(self, x: Tensor, tokens: Tokens) -> None:
        """Change `x`, [tokens, width], in place."""
        if self.steers:
            for part, position in self.members:
                rows = sent(np.flatnonzero(tokens.at(position)), x.device)
                x[rows] += (self.strength * ARITHMETIC[part.kind].vector(part, self.at, x)).to(x.dtype)
        elif self.has_vectors:
            live = x.double()  # in float32, the next norm would magnify the rounding left in a zeroed stream
            gap = self._source(tokens, live) - live
            along = torch.zeros_like(gap)
            for arithmetic, members in self._by_arithmetic.items():
                along = arithmetic.project(members, self.at, along, gap, live, tokens)
            x.copy_(live + self.strength * (gap - along if self.inverted else along))
        else:
            self._replace_units(x.unflatten(1, (self.at.units, -1)), tokens)

    def changed_units(self, tokens: Tokens) -> np.ndarray:
        """[tokens, units]: the heads, MLPs or neurons that it changes."""
        listed: list[Any] = self._by_arithmetic.get(UNITS, [])
        return UNITS.listed(listed, self.at.units, tokens) ^ self.inverted

    def replaced_units(self, tokens: Tokens) -> np.ndarray:
        """[tokens, units]: those that it overwrites completely, so that an engine need not compute them."""
        return self.changed_units(tokens) & (self.strength == 1 and not self.has_vectors)

    def _replace_units(self, x: Tensor, tokens: Tokens) -> None:
        """The fast path, which needs no projection. `x` is [tokens, units, a unit's width]."""
        changed, source = self.changed_units(tokens), self.at.source
        touched = np.flatnonzero(changed.any(0))
        units = slice(None) if len(touched) == self.at.units else sent(touched, x.device)
        live = x[:, units]
        if source is None:
            target = torch.zeros_like(live)
        else:
            table = source.sites[self.at.site].reshape(-1, *x.shape[1:]).to(x.device)
            target = table[:, units][sent(tokens.pick(source.rows), x.device)].to(x.dtype)
        if self.strength != 1:
            target = live.lerp(target, self.strength)
        x[:, units] = torch.where(sent(changed[:, touched, None], x.device), target, live)

    def _source(self, tokens: Tokens, like: Tensor) -> Tensor:
        if self.at.source is not None:
            return self.at.source_values(self.at.site, tokens, like)
        # With every feature and the error at zero, a dictionary still writes its bias.
        bias = next((coder.bias.to(like) for coder in self.at.coders.values() if self.inverted), 0)
        return torch.zeros_like(like) + bias

    @cached_property
    def _by_arithmetic(self) -> dict[Arithmetic[Any], list[Member]]:
        grouped: dict[Arithmetic[Any], list[Member]] = {one: [] for one in ARITHMETIC.values()}
        for member in self.members:
            grouped[ARITHMETIC[member.part.kind]].append(member)
        return {arithmetic: members for arithmetic, members in grouped.items() if members}


def edits_of(
    run: Run, shape: Shape, source: Activations, coders: Mapping[Dictionary, Coder]
) -> dict[Site, Edit]:
    """The edit that a run makes at each site. Runs on edges have code of their own in each engine."""
    members = defaultdict(list)
    # Vectors are summed in a fixed order, so that the rounding is the same in every process.
    for member in sorted(run.members, key=str) if run.dictionaries or run.kind == "add" else run.members:
        for site in member.part.sites:
            members[site].append(member)
    units = {kind.site: shape.units(name) for name, kind in KINDS.items() if kind.site}

    def edit(site: Site) -> Edit:
        own = {dictionary: coders[dictionary] for dictionary in run.dictionaries if dictionary.site == site}
        at = EditedSite(site, units.get(site.kind, 1), None if run.writes == "zero" else source, own)
        return Edit(at, members[site], run.kind == "only", run.strength, run.kind == "add")

    return {site: edit(site) for site in run.sites}
