"""Threshold, and the quantities (`q.cohens_d`) that build one when compared with a number."""

from __future__ import annotations

import numbers
import operator
import re
from dataclasses import dataclass, field
from typing import NoReturn

from .._errors import ClaimError, UnknownQuantity, brief, is_number, plain
from .catalogue import METRIC_OF, quantity_named

COMPARISONS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le}
TOLERANCE = 0.05  # the share of a baseline's value that may be lost
THRESHOLD_TEXT = re.compile(
    r"\s*(?:q\.)?(\w+)\s*([<>]=?)\s*([-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)\s*"
)


@dataclass(frozen=True, repr=False)
class Threshold:
    """A bound on a quantity, such as `d > 0.8`. It has no truth value: a helper judges it."""

    quantity: str
    comparison: str
    bound: float
    _typed: str = field(init=False, compare=False)  # the quantity as the user named it, for display

    def __post_init__(self) -> None:
        object.__setattr__(self, "_typed", str(self.quantity))
        object.__setattr__(self, "quantity", quantity_named(self.quantity))
        object.__setattr__(self, "bound", plain(self.bound))
        if self.comparison not in COMPARISONS or not is_number(self.bound):
            raise ClaimError(
                f"'{self._typed} {self.comparison} {brief(self.bound)}' is not a threshold. Compare the "
                f"quantity with a finite number by <, <=, > or >=, as in q.{self._typed} > 0.8."
            )
        object.__setattr__(self, "bound", float(self.bound))

    def __repr__(self) -> str:
        return f"{self._typed} {self.comparison} {repr(self.bound).removesuffix('.0')}"

    def __bool__(self) -> NoReturn:
        raise ClaimError(
            f"'{self}' is a threshold, which is neither true nor false until a helper judges it. Write "
            f"assert_holds(q.{self}). Give several, or both ends of a range, as separate arguments."
        )


def as_threshold(given: object) -> Threshold:
    """A Threshold from itself or from text such as "cohens_d > 0.8"."""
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
    """The name of every p-value, and of nothing else, ends in `_p`."""
    return quantity.endswith("_p")


class _Comparable:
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
    """Every quantity by name: `q.cohens_d`, `q.faithfulness`."""

    def __getattr__(self, name: str) -> _Comparable:
        try:
            quantity_named(name)
        except ClaimError as error:
            raise UnknownQuantity(str(error)) from None
        return _Comparable(name)

    def __dir__(self) -> list[str]:
        return [*METRIC_OF, "faithfulness"]


q = _Quantities()
d = _Comparable("cohens_d")
monotonicity = _Comparable("monotonicity")
selectivity = _Comparable("selectivity")
