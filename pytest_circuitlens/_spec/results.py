"""What a metric gives: quantities, and the words that explain them."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from .._errors import NotANumber

MOST_LISTED = 2000  # prompts in a finding
OF_THE_MODEL = ("full_score", "full_accuracy", "answer_probability")  # every measurement has these


def listed(count: int) -> slice:
    """The prompts that results keep: all of them, or MOST_LISTED at most, evenly spaced."""
    return slice(None, None, (count - 1) // MOST_LISTED + 1)


@dataclass(frozen=True)
class Quantity:
    """A point estimate, its 95% interval and the median of the random circuits, where it has them.

    `low` and `high` speak of more prompts from these templates, and `group_low` and `group_high` of new templates.
    """

    value: float
    low: float | None = None
    high: float | None = None
    control: float | None = None
    group_low: float | None = None
    group_high: float | None = None

    def _not_a_number(self, *_: object) -> NoReturn:
        # Comparing `value` here would skip the verdict rules, and leave nothing in the report.
        raise NotANumber(
            f"{self} is not a number. For the number, add .value (or .low, .high, .control). To test it "
            "and have it reported, write a threshold, as in assert_holds(q.faithfulness > 0.7) or "
            "claim.judge(q.faithfulness > 0.7)."
        )

    __lt__ = __le__ = __gt__ = __ge__ = __float__ = __round__ = __abs__ = __neg__ = _not_a_number
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _not_a_number
    __truediv__ = __rtruediv__ = _not_a_number

    def __bool__(self) -> NoReturn:
        raise NotANumber(
            f"{self} is neither true nor false. Judge a threshold, as in assert_holds(q.faithfulness > 0.7) "
            "or assert claim.judge(q.faithfulness > 0.7)."
        )

    def __eq__(self, other: object) -> bool:
        if isinstance(other, numbers.Number):  # or `!= 0` would always hold
            self._not_a_number()
        return vars(self) == vars(other) if isinstance(other, Quantity) else NotImplemented

    def __format__(self, spec: str) -> str:
        return self._not_a_number() if spec else str(self)


@dataclass(frozen=True, eq=False)
class Traced(Quantity):
    """A quantity with what a baseline needs to compare it in pairs. Users are given the plain one."""

    jackknife: Sequence[float] = ()  # how far the value moves when each block of prompts is left out
    by_prompt: Sequence[float] = ()  # values whose mean it is, where there are such
    trials: int = 0  # for a share of prompts, how many it is a share of
    left_out: Any = None  # its last draws, until the sample's bootstrap has read them


@dataclass(frozen=True)
class Finding:
    """The result of one metric. `details` is plain JSON data."""

    quantities: Mapping[str, Quantity]
    details: Mapping[str, Any] = field(default_factory=dict)
    explanation: Sequence[str] = ()  # what the values mean, pointing at heads and prompts; shown on failure
    notes: Sequence[str] = ()  # cautions; always shown
    unjudged: Mapping[str, str] = field(default_factory=dict)  # a quantity that is NaN -> the cause and hint
    controls: int = 0  # how many random circuits, outsiders or masks were run
    lower_bounds: Mapping[str, str] = field(default_factory=dict)  # a quantity that may be larger -> why
    in_sample: bool = False  # whether the circuit was fitted or chosen on some of the prompts
