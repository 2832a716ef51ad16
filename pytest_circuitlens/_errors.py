"""The exceptions that users see, and the phrases that their messages share."""

import difflib
import math
import numbers
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any


class ClaimError(ValueError):
    """Bad input. The message names the place, the cause and the cure."""


class ModelUnavailable(ClaimError):
    """A model cannot be loaded, so no claim on it can run."""


class UnknownKey(ClaimError, KeyError):
    """Also a KeyError, which a Mapping's `in` and `get` rely on, but its message is shown unquoted."""

    __str__ = ClaimError.__str__


class UnknownQuantity(ClaimError, AttributeError):
    """Also an AttributeError, since pytest and notebooks probe objects for attributes."""


class NotANumber(ClaimError, TypeError):
    """A quantity or a measurement was used as a number or a truth value."""


class ClaimFailed(AssertionError):
    """A quantity missed its threshold. `measurement` holds the figures."""

    def __init__(self, message: str, measurement: Any = None) -> None:
        super().__init__(message)
        self.measurement = measurement


class Inconclusive(Exception):
    """The claim cannot be judged. Not an AssertionError, so an expected failure never covers it."""

    def __init__(self, message: str, measurement: Any = None) -> None:
        super().__init__(message)
        self.measurement = measurement  # the model's own score, if it got that far


class NotApplicable(Inconclusive, ClaimError):
    """A metric makes no sense for this kind of circuit: bad input, unless a protocol brought it, which skips it."""


class MissingInput(Inconclusive, ClaimError):
    """The task lacks what a run needs: bad input to `scores`, and an inconclusive test."""


def suggestion(word: object, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or lists the names when none is near."""
    names = list(known)
    nearest = difflib.get_close_matches(str(word), names, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {first_few(names, 40)}."


def brief(value: object, limit: int = 80) -> str:
    """The value's repr, with an ellipsis where it is cut."""
    text = repr(value)
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def first_few(items: Sequence[str], limit: int = 5, separator: str = ", ") -> str:
    """The first items, with a count of the rest."""
    rest = [f"and {len(items) - limit} more"] if len(items) > limit else []
    return separator.join([*items[:limit], *rest])


def counted(count: float | None, noun: str, plural: str | None = None) -> str:
    """The count with its noun: "1 head", "1,024 heads"."""
    return f"{count or 0:,} {noun if count == 1 else plural or f'{noun}s'}"


def plain(value: Any) -> Any:
    """Python's own number, or list of them, for NumPy's or torch's. Anything else stays as it is."""
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    return value.tolist() if hasattr(value, "tolist") else value


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def short_name(model: str) -> str:
    """Reports get published, so they name a model's folder without the path to it."""
    return Path(model).name if os.path.isabs(model) else model


def gist(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300].rstrip('.') if lines else 'no reason given'}."
