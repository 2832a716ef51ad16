"""Activations: the cached values of one run on one batch. Ablations take their values from them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from .._parts.dictionary import Dictionary
from .._parts.feature_part import dictionaries_of, features_among
from .._parts.part import Part
from .._parts.site import Site
from .._spec.run import Run
from .coder import Coder


@dataclass(frozen=True)
class FeatureColumns:
    """Some of a dictionary's features, and perhaps its error. Caching all of its features would not fit in memory."""

    dictionary: Dictionary
    numbers: tuple[int, ...]
    has_error: bool

    @classmethod
    def of(cls, dictionary: Dictionary, parts: Iterable[Part]) -> FeatureColumns:
        indices = {feature.index for feature in features_among(parts) if feature.holder == dictionary}
        numbers = tuple(sorted(index for index in indices if index is not None))
        return cls(dictionary, numbers, None in indices)

    @cached_property
    def columns(self) -> dict[int | None, int]:
        """The column of each feature. The error, under None, takes all the columns from its own on."""
        indices: list[int | None] = [*self.numbers, None] if self.has_error else [*self.numbers]
        return {index: column for column, index in enumerate(indices)}

    def read(self, coder: Coder, x: Tensor) -> Tensor:
        """Encode x, [rows, width], into these features followed by the error."""
        values = coder.features(x, self.numbers)
        return torch.cat([values, x.to(values) - coder.reconstruct(x)], 1) if self.has_error else values

    def includes(self, other: FeatureColumns) -> bool:
        return self.dictionary == other.dictionary and other.columns.keys() <= self.columns.keys()

    def select(self, values: Tensor, other: FeatureColumns) -> Tensor:
        """Select the columns of `values` that belong to `other`."""
        error = range(len(self.numbers), values.shape[1]) if other.has_error else ()
        return values[:, [*(self.columns[number] for number in other.numbers), *error]]


Key = Site | FeatureColumns


@dataclass
class Activations:
    """Each site's values as a matrix of rows. Tokens that must have equal values may share a row."""

    rows: np.ndarray  # [prompts, positions]: the row of each token
    sites: dict[Key, Tensor]  # [rows, ...]
    extras: set[Key] = field(default_factory=set, kw_only=True)  # dropped as soon as no run needs them

    def __getitem__(self, site: tuple[str, int]) -> Tensor:
        return self.sites[Site(*site)]

    @property
    def extra_width(self) -> int:
        """How many numbers the extras hold for each row."""
        return sum(self.sites[key][0].numel() for key in self.extras)

    def key_including(self, wanted: FeatureColumns) -> FeatureColumns:
        return next(key for key in self.sites if isinstance(key, FeatureColumns) and key.includes(wanted))


def feature_keys(parts: Sequence[Part]) -> list[FeatureColumns]:
    return [FeatureColumns.of(dictionary, parts) for dictionary in dictionaries_of(parts)]


def keys_of(runs: Sequence[Run]) -> list[Key]:
    """The sites and features that these runs patch in. Sites come first, since features are computed from them."""
    sites = dict.fromkeys(site for run in runs if not run.on_edges for site in run.sites)
    return [*sites, *feature_keys([part for run in runs for part, _ in run.members])]
