"""Intervals. A statistic is computed on "draws": its last axis holds the estimate and then each resample.

Arithmetic on draws gives draws, so a ratio of means needs no code of its own for its interval.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from statistics import NormalDist

from .._deferred import np
from .._spec.results import Quantity

RESAMPLES = 2000
WEIGHTS_AT_ONCE, WEIGHTS_KEPT = 2**22, 2**25


class Bootstrap:
    """Resamples the distinct prompts. Rows that repeat a prompt go in and out together."""

    def __init__(self, identities: Sequence[Hashable], seed: Sequence[int]) -> None:
        numbers = {identity: number for number, identity in enumerate(dict.fromkeys(identities))}
        self.distinct = len(numbers)
        self._prompt_of_row = np.array([numbers[identity] for identity in identities])
        self._seed = seed
        self._kept: list[np.ndarray] | None = None

    @cached_property
    def first_rows(self) -> np.ndarray:
        """One row for each distinct prompt."""
        return np.unique(self._prompt_of_row, return_index=True)[1]

    def mean(self, values: np.ndarray) -> np.ndarray:
        """[..., rows] to the draws of their mean, [..., 1 + RESAMPLES]."""
        return np.concatenate(
            [values @ (weights / weights.sum(1, keepdims=True)).T for weights in self._weights()], -1
        )

    def apply(self, statistic: Callable[..., float], *columns: np.ndarray) -> np.ndarray:
        """The draws of a statistic that is not made of means."""
        rows = np.arange(len(self._prompt_of_row))
        picks = (np.repeat(rows, counts) for weights in self._weights() for counts in weights)
        return np.array([statistic(*(column[pick] for column in columns)) for pick in picks])

    def share(self, hits: np.ndarray, controls: np.ndarray | Sequence[float] = ()) -> Quantity:
        """The share of rows that are hits, with Wilson's interval for as many trials as there are distinct prompts."""
        share, z_squared = float(np.mean(hits)), NormalDist().inv_cdf(0.975) ** 2 / self.distinct
        # By formula, since SciPy's takes only a whole number of hits, and a tie counts half.
        reach = np.sqrt(z_squared * share * (1 - share) + z_squared**2 / 4)
        low, high = np.clip((share + z_squared / 2 + np.array([-reach, reach])) / (1 + z_squared), 0, 1)
        return Quantity(share, min(float(low), share), max(float(high), share), median(controls))

    def _weights(self) -> Iterable[np.ndarray]:
        if self._kept is None and len(self._prompt_of_row) * RESAMPLES <= WEIGHTS_KEPT:
            self._kept = [block.astype(np.uint8) for block in self._drawn_weights()]
        return self._kept or self._drawn_weights()

    def _drawn_weights(self) -> Iterator[np.ndarray]:
        """How often each row is in each draw, in blocks of bounded size."""
        yield np.ones((1, len(self._prompt_of_row)), np.int64)
        rng, block = np.random.default_rng(self._seed), max(1, WEIGHTS_AT_ONCE // len(self._prompt_of_row))
        for start in range(0, RESAMPLES, block):
            size = min(block, RESAMPLES - start)
            picks = (
                rng.integers(self.distinct, size=(size, self.distinct))
                + self.distinct * np.arange(size)[:, None]
            )
            counts = np.bincount(picks.ravel(), minlength=picks.size).reshape(picks.shape)
            yield counts[:, self._prompt_of_row]


def ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """A resample may divide by zero; `interval` leaves its NaN out."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return numerator / denominator


def interval(draws: np.ndarray) -> tuple[float | None, float | None]:
    resampled = draws[1:][np.isfinite(draws[1:])]
    if not np.isfinite(draws[0]) or not len(resampled):
        return None, None
    low, high = np.percentile(resampled, [2.5, 97.5])
    # Resampling inflates an absolute value near 0, so the percentiles can both lie to one side of the estimate.
    return float(min(low, draws[0])), float(max(high, draws[0]))


def median(controls: np.ndarray | Sequence[float]) -> float | None:
    """None unless most of the controls could be computed."""
    values = np.asarray(controls, float)
    known = values[np.isfinite(values)]
    return float(np.median(known)) if 2 * len(known) > len(values) else None


def quantity(draws: np.ndarray, controls: np.ndarray | Sequence[float] = ()) -> Quantity:
    """From the circuit's draws and the controls' values, or from [circuit and then controls, draws]."""
    if draws.ndim == 2:
        draws, controls = draws[0], draws[1:, 0]
    return Quantity(float(draws[0]), *interval(draws), median(controls))
