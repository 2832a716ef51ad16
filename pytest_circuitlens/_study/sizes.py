"""Effect sizes between two sets of parts, either of which may be a sample of a larger set."""

from __future__ import annotations

from dataclasses import dataclass

from .._deferred import np
from .bootstrap import RESAMPLED

SIZES = ("cohens_d", "glass_delta", "hedges_g", "superiority")
SMALLEST_SD = 1e-9


@dataclass(frozen=True)
class Side:
    """The absolute damage of the parts that were measured, and how many parts they stand for."""

    damage: np.ndarray  # [parts, draws]
    weights: np.ndarray  # the same shape; each draw's add up to 1
    count: int

    @classmethod
    def of(cls, damage: np.ndarray, count: int, rng: np.random.Generator) -> Side:
        """If the parts are a sample, each bootstrap draw resamples them as well as the prompts.

        That variation shrinks to 0 as the sample nears the whole set, as in Rao and Wu 1988.
        """
        weights, measured = np.ones(damage.shape), len(damage)
        if measured < count:
            resampled = weights[:, RESAMPLED]
            picks = rng.multinomial(measured, np.full(measured, 1 / measured), resampled.shape[1])
            resampled += np.sqrt(1 - measured / count) * (picks.T - 1)
        return cls(np.abs(damage), weights / measured, count)

    @property
    def mean(self) -> np.ndarray:
        return (self.weights * self.damage).sum(0)

    @property
    def variance(self) -> np.ndarray:
        measured = len(self.damage)
        return (self.weights * (self.damage - self.mean) ** 2).sum(0) * measured / max(measured - 1, 1)


def sizes(inside: Side, outside: Side) -> np.ndarray:
    """The draws of each effect size in SIZES: [sizes, draws]."""
    gap, count = inside.mean - outside.mean, inside.count + outside.count
    pooled = sum((side.count - 1) * side.variance for side in (inside, outside)) / (count - 2)
    d = gap / np.maximum(np.sqrt(pooled), SMALLEST_SD)
    spread = np.maximum(np.sqrt(outside.variance), SMALLEST_SD) if len(outside.damage) > 1 else np.nan
    return np.stack([d, gap / spread, d * (1 - 3 / (4 * count - 9)), superiority(inside, outside)])


def superiority(inside: Side, outside: Side) -> np.ndarray:
    """The share of pairs in which the member has more damage than the outsider. A tie counts half."""
    lead = sum(
        weight * np.einsum("cd,cd->d", outside.weights, np.sign(member - outside.damage))
        for member, weight in zip(inside.damage, inside.weights, strict=True)
    )
    return np.round((1 + lead) / 2, 12)  # exact, so that rounding cannot fail `>= 1`
