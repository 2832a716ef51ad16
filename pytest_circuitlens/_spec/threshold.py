"""Thresholds, and the objects such as `q.cohens_d` that make one when you compare them with a number."""

from __future__ import annotations

import numbers
import operator
import re
from dataclasses import dataclass, field
from typing import NoReturn

from .._errors import ClaimError, UnknownQuantity, brief, is_number, plain
from .catalogue import METRIC_OF, quantity_named

COMPARISONS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le}
TOLERANCE = 0.05  # by default, the share of a baseline's value that may be lost without a regression
THRESHOLD_TEXT = re.compile(
    r"\s*(?:q\.)?(\w+)\s*([<>]=?)\s*([-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)\s*"
)


@dataclass(frozen=True, repr=False)
class Threshold:
    """A bound on a quantity, such as `d > 0.8`. You usually make one by comparing `q.NAME` with a number.

    A threshold measures nothing by itself, so it is neither true nor false. Pass it to an assertion helper,
    to `protocol` or to `Claim.judge`. These also take it as text, such as `"cohens_d > 0.8"`.

    Parameters
    ----------
    quantity : str
        The name of a quantity, or one of the aliases "faithfulness" and "d".
    comparison : {">", ">=", "<", "<="}
        How the value must compare with the bound.
    bound : float
        A finite number.

    Attributes
    ----------
    quantity : str
        The quantity's name, with an alias resolved.
    comparison : str
        As given.
    bound : float
        As given.

    Raises
    ------
    ClaimError
        If the quantity is unknown, the bound is not a finite number, or the threshold is used as a truth value.

    Examples
    --------
    >>> from pytest_circuitlens import Threshold, q
    >>> threshold = q.faithfulness > 0.7
    >>> threshold
    faithfulness > 0.7
    >>> threshold == Threshold("output_variants", ">", 0.7)
    True
    """

    quantity: str
    comparison: str
    bound: float
    _written: str = field(init=False, compare=False)  # the name or alias that the user wrote, for display

    def __post_init__(self) -> None:
        object.__setattr__(self, "_written", str(self.quantity))
        object.__setattr__(self, "quantity", quantity_named(self.quantity))
        object.__setattr__(self, "bound", plain(self.bound))
        if self.comparison not in COMPARISONS or not is_number(self.bound):
            raise ClaimError(
                f"'{self._written} {self.comparison} {brief(self.bound)}' is not a threshold. Compare the "
                f"quantity with a finite number by <, <=, > or >=, as in q.{self._written} > 0.8."
            )
        object.__setattr__(self, "bound", float(self.bound))

    def __repr__(self) -> str:
        return f"{self._written} {self.comparison} {repr(self.bound).removesuffix('.0')}"

    def __bool__(self) -> NoReturn:
        raise ClaimError(
            f"'{self}' is a threshold, which is neither true nor false until a helper judges it. Write "
            f"assert_holds(q.{self}). Give several, or both ends of a range, as separate arguments."
        )


def name_as_written(threshold: Threshold) -> str:
    """The threshold's quantity as the user wrote it, which may be an alias."""
    return threshold._written


def as_threshold(given: object) -> Threshold:
    """Accept a Threshold, or parse text such as "cohens_d > 0.8"."""
    if isinstance(given, Threshold):
        return given
    if isinstance(given, str) and len(given) < 200 and (match := THRESHOLD_TEXT.fullmatch(given)):
        return Threshold(match[1], match[2], float(match[3]))
    if isinstance(given, str):
        raise ClaimError(f"{brief(given)} is not a threshold. Write one like 'cohens_d > 0.8'.")
    raise ClaimError(
        f"{brief(given)} is not a threshold. Compare a quantity of pytest_circuitlens, not a number of your "
        "own, as in assert_effect_size(d > 0.8) or assert_holds(q.faithfulness > 0.7)."
    )


def meets(value: float | None, threshold: Threshold) -> bool:
    return value is not None and bool(COMPARISONS[threshold.comparison](value, threshold.bound))


def is_p_value(quantity: str) -> bool:
    """Whether the quantity is a p-value. By convention its name then ends in `_p`, in a user's metric too."""
    return quantity.endswith("_p")


class _Comparable:
    """A quantity's name, which makes a Threshold when it is compared with a number."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return f"q.{self._name}"

    def __gt__(self, bound: float) -> Threshold:
        return Threshold(self._name, ">", bound)

    def __ge__(self, bound: float) -> Threshold:
        return Threshold(self._name, ">=", bound)

    def __lt__(self, bound: float) -> Threshold:
        return Threshold(self._name, "<", bound)

    def __le__(self, bound: float) -> Threshold:
        return Threshold(self._name, "<=", bound)

    def __eq__(self, other: object) -> bool:
        # Otherwise `assert d != 0` would pass without measuring anything.
        if isinstance(other, numbers.Number):
            bool(self)
        return self is other

    def __hash__(self) -> int:
        return hash(self._name)

    def __bool__(self) -> NoReturn:
        raise ClaimError(
            f"{self} has no value here. Bound it by <, <=, > or >=, as in assert_holds({self} > 0.8)."
        )


class _Quantities:
    """The type of `q`, which has an attribute for every quantity in the catalogue."""

    def __getattr__(self, name: str) -> _Comparable:
        try:
            quantity_named(name)
        except ClaimError as error:
            raise UnknownQuantity(str(error)) from None
        return _Comparable(name)

    def __dir__(self) -> list[str]:
        return [*METRIC_OF, "faithfulness"]


q = _Quantities()
"""Every quantity by name, those of your own metrics included. Compare one with a number to make a `Threshold`.

Examples
--------
>>> from pytest_circuitlens import Claim, q
>>> Claim(model, task, circuit).judge(q.faithfulness > 0.7, q.recovery < 0.5).passed
True
"""

d = _Comparable("cohens_d")
"""Short for `q.cohens_d`: by how many standard deviations the circuit's parts matter more than the others.

Examples
--------
>>> from pytest_circuitlens import d
>>> d > 0.8
cohens_d > 0.8
"""

monotonicity = _Comparable("monotonicity")
"""Short for `q.monotonicity`: the share of steps at which the score falls as more of the circuit is ablated.

Examples
--------
>>> from pytest_circuitlens import monotonicity
>>> monotonicity >= 0.8
monotonicity >= 0.8
"""

selectivity = _Comparable("selectivity")
"""Short for `q.selectivity`: how many times more of the score goes with the circuit than with a random one.

Examples
--------
>>> from pytest_circuitlens import selectivity
>>> selectivity > 2
selectivity > 2
"""
