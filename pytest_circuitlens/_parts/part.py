"""Part: what the rest of the package may ask of a head, an edge, a direction or any other part of a circuit.

Two things that a kind needs come from higher layers, so each is one table there: its tensor arithmetic is in
`_engines/arithmetic.py`, and its random counterpart is in `_study/controls.py`.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from .dictionary import Dictionary
from .dimensions import Dimensions
from .direction import BaseDirection
from .position import Position
from .site import Site

Holder = BaseDirection | Dictionary  # an object of the user's that holds a part's numbers and gives it a name


class Region(NamedTuple):
    """All the parts of one kind at one site. A claim's scope is a set of regions."""

    kind: str
    site: Site | None  # None for edges, which are in scope all together
    size: int  # how many parts it has
    dictionary: Dictionary | None = None  # for features


class Part(Protocol):
    """A part is hashable, and `str` gives its name. It has no position: a `Member` adds that."""

    @property
    def kind(self) -> str:
        """Its key in KINDS."""

    @property
    def sites(self) -> tuple[Site, ...]:
        """The activations that a run edits to ablate it."""

    @property
    def output(self) -> Part:
        """The part whose activation it carries: an edge's sender, and otherwise itself."""

    @property
    def digest(self) -> str:
        """Text that identifies it in every process, for the key of a stored run."""

    @property
    def size(self) -> int:
        """How much of a scope it takes up. A subspace counts once for each dimension."""

    @property
    def holder(self) -> Holder | None:
        """The direction or dictionary that it comes from, if any."""

    @property
    def has_vector(self) -> bool:
        """Whether steering can add it."""

    def held_by(self, holder: Holder) -> Part:
        """The same part, taken from a renamed copy of its holder."""

    def misfit(self, model: Dimensions) -> str | None:
        """Why this model has no such part, or None if it has."""

    def expanded(self, model: Dimensions) -> Sequence[Part]:
        """The parts that a shorthand such as "attn6" stands for in this model. Any other part gives itself."""

    def regions(self, model: Dimensions) -> Iterable[Region]:
        """What it brings into the scope of a claim."""


class Member(NamedTuple):
    """A part at one token position, or with None at every position."""

    part: Part
    position: Position | None = None

    def __str__(self) -> str:
        return f"{self.part}@{self.position}" if self.position else str(self.part)
