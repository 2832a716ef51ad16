"""What a metric gives: quantities, and the words that explain them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Quantity:
    """A point estimate, its 95% interval and the median of the random circuits, where it has them."""

    value: float
    low: float | None = None
    high: float | None = None
    control: float | None = None


@dataclass(frozen=True)
class Finding:
    """The result of one metric. `details` is plain JSON data."""

    quantities: Mapping[str, Quantity]
    details: Mapping[str, Any] = field(default_factory=dict)
    explanation: Sequence[str] = ()  # what the figures mean, pointing at heads and prompts; shown on failure
    notes: Sequence[str] = ()  # cautions; always shown
    unjudged: Mapping[str, str] = field(default_factory=dict)  # a quantity that is NaN -> the cause and cure
    uninformative: Sequence[str] = ()  # quantities whose pass means little, whatever the control says
