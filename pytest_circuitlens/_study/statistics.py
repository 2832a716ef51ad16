"""Statistics of the clean activations on a task, which directions and dictionaries need."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING

from .._deferred import np
from .._parts.dictionary import Dictionary
from .._parts.position import Position
from .._parts.site import Site
from .._spec.part_set import PartSet

if TYPE_CHECKING:
    from .._runs.readout import Readout
    from .._runs.store import Arrays

# A token whose norm is this many times the median would dominate a variance, so it is left out. That happens to
# at most this share of the tokens.
OUTLIER, MOST_OUTLIERS = 3, 0.2


class ActivationStatistics:
    """Valid for one state of the model. `pooled` gives a readout's sums over the task's prompts."""

    def __init__(self, circuit: PartSet, pooled: Callable[[Readout], Arrays]) -> None:
        self._circuit, self._pooled = circuit, pooled
        self._root = cache(self._covariance_root)

    def active(self, dictionary: Dictionary) -> np.ndarray:
        """The features that fire on some prompt, at a position where the circuit has one of this dictionary."""
        return np.flatnonzero(self._use(dictionary)["activity"])

    def unexplained_variance(self, dictionary: Dictionary) -> float:
        use = self._use(dictionary)
        variance = (use["squares"] - use["sum"] ** 2 / use["count"]).sum()
        return float(use["error"].sum() / variance) if variance > 0 else np.inf

    def spread(self, sites: tuple[Site, ...], positions: tuple[Position | None, ...]) -> np.ndarray:
        """The square root, [d, d], of the activations' covariance at these sites and positions."""
        return self._root(sites, positions)

    def _covariance_root(self, sites: tuple[Site, ...], positions: tuple[Position | None, ...]) -> np.ndarray:
        from .._runs.readouts import Moments

        sums = self._pooled(Moments(sites, positions))
        covariance = (sums["products"] - sums["sums"].T @ sums["sums"] / sums["count"]) / sums["count"]
        variances, axes = np.linalg.eigh(covariance)
        return axes * np.sqrt(variances.clip(0)) @ axes.T

    def _use(self, dictionary: Dictionary) -> Arrays:
        from .._runs.readouts import NORM_BINS, DictionaryUse, Norms

        positions = {position for part, position in self._circuit.members if part.holder == dictionary}
        below = self._pooled(Norms(dictionary.site))["counts"].cumsum()
        middle, high = NORM_BINS.take(
            below.searchsorted(below[-1] * np.array([0.5, 1 - MOST_OUTLIERS])), mode="clip"
        )
        largest = float(max(OUTLIER * middle, high)) if middle > 0 else np.inf
        return self._pooled(DictionaryUse(dictionary, tuple(sorted(positions or {None}, key=str)), largest))
