"""Activations: what is kept of a batch's run, from which ablations take their values."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from .._parts.dictionary import Dictionary, Feature
from .._parts.site import Site
from .._spec.run import Run
from .coder import Coder


@dataclass(frozen=True)
class Features:
    """Some of a dictionary's features, and perhaps its error. These are kept, and averaged, in place of all."""

    dictionary: Dictionary
    numbers: tuple[int, ...]
    has_error: bool

    @classmethod
    def of(cls, dictionary: Dictionary, features: Iterable[Feature]) -> Features:
        indices = {feature.index for feature in features if feature.dictionary == dictionary}
        return cls(
            dictionary, tuple(sorted(index for index in indices if index is not None)), None in indices
        )

    @property
    def indices(self) -> list[int | None]:
        return [*self.numbers, None] if self.has_error else [*self.numbers]

    @cached_property
    def columns(self) -> dict[int | None, int]:
        return {index: column for column, index in enumerate(self.indices)}

    def read(self, coder: Coder, x: Tensor) -> Tensor:
        """[rows, width] to [rows, the features and then the error's width]."""
        values = coder.features(x, self.numbers)
        return torch.cat([values, x.to(values) - coder.reconstruct(x)], 1) if self.has_error else values

    def holds(self, other: Features) -> bool:
        return self.dictionary == other.dictionary and other.columns.keys() <= self.columns.keys()

    def narrowed(self, values: Tensor, other: Features) -> Tensor:
        """What `other` would have read, from what this read."""
        error = range(len(self.numbers), values.shape[1]) if other.has_error else ()
        return values[:, [*(self.columns[number] for number in other.numbers), *error]]


Key = Site | Features


@dataclass
class Activations:
    """A batch's activations as rows, and the row of each of its tokens."""

    rows: np.ndarray  # [prompts, positions]
    sites: dict[Key, Tensor]  # [rows, ...]
    extras: set[Key] = field(
        default_factory=set, kw_only=True
    )  # those that are kept only while runs need them

    def __getitem__(self, site: tuple[str, int]) -> Tensor:
        return self.sites[Site(*site)]

    @property
    def extra_width(self) -> int:
        """How many numbers a row the extras hold."""
        return sum(self.sites[key][0].numel() for key in self.extras)


def keys_of(runs: Sequence[Run]) -> list[Key]:
    """What these runs read of their source: each site before the features in it."""
    features = [part for run in runs for part, _ in run.members if isinstance(part, Feature)]
    dictionaries = dict.fromkeys(feature.dictionary for feature in features)
    sites = dict.fromkeys(site for run in runs if not run.on_edges for site in run.sites)
    return [*sites, *(Features.of(dictionary, features) for dictionary in dictionaries)]
