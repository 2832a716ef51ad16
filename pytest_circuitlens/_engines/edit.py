"""Edit: the one change that a run makes to an activation, x ← x + strength × (source − x), along some parts.

Steering is the same with a vector in the place of (source − x).
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._parts.dictionary import Dictionary, Feature
from .._parts.direction import Direction
from .._parts.kinds import KINDS
from .._parts.site import Site
from .._spec.components import Member, Node, Shape, sites_of
from .._spec.run import Run
from .activations import Activations, Features
from .batch import Tokens
from .coder import Coder
from .transfer import sent


@dataclass(frozen=True, eq=False)
class Edit:
    site: Site
    units: int  # how many equal parts the site has
    parts: list[Member]
    outside: bool  # whether all but the parts is changed
    source: Activations | None  # None is zero
    strength: float
    coders: Mapping[Dictionary, Coder]  # of the dictionaries at this site
    steers: bool = False

    @property
    def has_vectors(self) -> bool:
        """Whether it does more than replace whole units."""
        return bool(self.steers or self.coders or self._of(Direction))

    def apply(self, x: Tensor, tokens: Tokens) -> None:
        """Change `x`, [tokens, width], in place."""
        if self.steers:
            for part, position in self.parts:
                rows = _on(x, np.flatnonzero(tokens.at(position)))
                x[rows] += (self.strength * self._vector(part, x)).to(x.dtype)
        elif self.has_vectors:
            live = x.double()  # what is left of a zeroed stream would be magnified by the next norm
            gap = self._values(self.site, tokens, live) - live
            along = self._along(gap, live, tokens)
            x.copy_(live + self.strength * (gap - along if self.outside else along))
        else:
            self._replace(x.unflatten(1, (self.units, -1)), tokens)

    def replaces(self, tokens: Tokens) -> np.ndarray:
        """The units whose live value is never read, and so need not be computed: [tokens, units]."""
        whole = self.strength == 1 and not self.has_vectors
        return self.chosen(tokens) & whole

    def chosen(self, tokens: Tokens) -> np.ndarray:
        """The units that are changed at each token: [tokens, units]."""
        return self._listed(tokens) ^ self.outside

    def _replace(self, x: Tensor, tokens: Tokens) -> None:
        """The quick case of units alone. `x` is [tokens, units, unit's width]."""
        chosen = self.chosen(tokens)
        touched = np.flatnonzero(chosen.any(0))
        units = slice(None) if len(touched) == self.units else _on(x, touched)
        live = x[:, units]
        if self.source is None:
            target = torch.zeros_like(live)
        else:
            table = self.source.sites[self.site].reshape(-1, *x.shape[1:]).to(x.device)
            target = table[:, units][_on(x, tokens.pick(self.source.rows))].to(x.dtype)
        if self.strength != 1:
            target = live.lerp(target, self.strength)
        x[:, units] = torch.where(_on(x, chosen[:, touched, None]), target, live)

    def _along(self, gap: Tensor, live: Tensor, tokens: Tokens) -> Tensor:
        """The share of `gap`, [tokens, width], that lies along the parts. Where kinds overlap it counts once."""
        along = torch.zeros_like(gap)
        for dictionary, coder in self.coders.items():
            if members := [
                member for member in self._of(Feature) if member.component.dictionary == dictionary
            ]:
                self._add_features(along, live, tokens, coder, members)
        if directions := self._of(Direction):
            present = np.stack([tokens.at(position) for _, position in directions], 1)  # [tokens, directions]
            for pattern in np.unique(present[present.any(1)], axis=0):
                rows = _on(gap, np.flatnonzero((present == pattern).all(1)))
                span = _span(
                    [member.component for member, here in zip(directions, pattern, strict=True) if here]
                )
                basis = _on(gap, span.astype(float))  # [rank, width]
                along[rows] += (gap[rows] - along[rows]) @ basis.T @ basis
        listed = _on(gap, self._listed(tokens)).repeat_interleave(gap.shape[1] // self.units, 1)
        return torch.where(listed, gap, along)

    def _add_features(
        self, along: Tensor, live: Tensor, tokens: Tokens, coder: Coder, members: list[Any]
    ) -> None:
        own = Features.of(coder.dictionary, [feature for feature, _ in members])
        present = _mask(
            tokens, [(own.columns[f.index], position) for f, position in members], len(own.indices)
        )
        edited = np.flatnonzero(present.any(1))
        rows, mask = _on(live, edited), _on(live, present[edited])
        change = -own.read(coder, live[rows])  # [rows, features and error]
        if self.source is not None:
            kept = next(key for key in self.source.sites if isinstance(key, Features) and key.holds(own))
            change += kept.narrowed(self._values(kept, tokens, change)[rows], own)
        count = len(own.numbers)
        along[rows] += ((change[:, :count] * mask[:, :count]) @ coder.directions(own.numbers)).to(along)
        if own.has_error:
            along[rows] += (change[:, count:] * mask[:, count:]).to(along)

    def _values(self, key: Site | Features, tokens: Tokens, like: Tensor) -> Tensor:
        if self.source is not None:
            return self.source.sites[key].flatten(1).to(like)[_on(like, tokens.pick(self.source.rows))]
        # With every feature and the error at zero, a dictionary still writes its bias.
        bias = next((coder.bias.to(like) for coder in self.coders.values() if self.outside), 0)
        return torch.zeros_like(like) + bias

    def _vector(self, part: Any, like: Tensor) -> Tensor:
        if isinstance(part, Direction):
            return _on(like, np.atleast_2d(part.vector).sum(0))
        return self.coders[part.dictionary].directions([part.index])[0].to(like.device)

    def _listed(self, tokens: Tokens) -> np.ndarray:
        return _mask(tokens, [(max(node.unit, 0), position) for node, position in self._of(Node)], self.units)

    def _of(self, kind: type) -> list[Any]:
        return self._by_type[kind]

    @cached_property
    def _by_type(self) -> dict[type, list[Member]]:
        return {
            kind: [member for member in self.parts if isinstance(member.component, kind)]
            for kind in (Node, Direction, Feature)
        }


def edits_of(
    run: Run, shape: Shape, source: Activations, coders: Mapping[Dictionary, Coder]
) -> dict[Site, Edit]:
    """What a run on anything but edges does, site by site."""
    parts = defaultdict(list)
    for member in sorted(run.members, key=str) if run.dictionaries or run.kind == "add" else run.members:
        for site in sites_of(member.component):
            parts[site].append(member)
    units = {kind.site: shape.units(name) for name, kind in KINDS.items() if kind.site}
    return {
        site: Edit(
            site,
            units.get(site.kind, 1),
            parts[site],
            run.kind == "only",
            None if run.writes == "zero" else source,
            run.strength,
            {dictionary: coders[dictionary] for dictionary in run.dictionaries if dictionary.site == site},
            run.kind == "add",
        )
        for site in run.sites
    }


def _mask(tokens: Tokens, columns: Sequence[tuple[int, Any]], count: int) -> np.ndarray:
    """[tokens, count], true in each column at its position."""
    by_position = defaultdict(list)
    for column, position in columns:
        by_position[position].append(column)
    mask = np.zeros((len(tokens), count), bool)
    for position, listed in by_position.items():
        mask[np.ix_(tokens.at(position), np.array(listed))] = True
    return mask


def _span(directions: list[Any]) -> np.ndarray:
    if len(directions) == 1:
        return directions[0].basis
    return Direction.span_of(np.concatenate([direction.basis for direction in directions]))


def _on(like: Tensor, array: np.ndarray) -> Tensor:
    return sent(array, like.device)
