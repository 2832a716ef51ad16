"""Turning the record's types, and whatever a metric puts in them, into strict JSON and back."""

from __future__ import annotations

import json
import math
import numbers
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from msgspec import UNSET, Struct, convert, to_builtins
from msgspec.structs import asdict

from .._spec.plots import Plot

V = TypeVar("V")


def json_safe(data: Any) -> Any:
    """Convert `data` to what strict JSON can hold: NumPy's types become Python's, and NaN and infinity None."""
    if data is None or isinstance(data, bool):
        return data
    if hasattr(data, "tolist"):
        return json_safe(data.tolist())
    if isinstance(data, numbers.Integral):
        return int(data)
    if isinstance(data, numbers.Real):
        return float(data) if math.isfinite(data) else None
    if isinstance(data, Plot):  # with its shape, and without the fields that have their defaults
        return json_safe(to_builtins(data, enc_hook=json_safe))
    if isinstance(data, Struct):
        return {name: json_safe(value) for name, value in asdict(data).items() if value is not UNSET}
    if isinstance(data, Mapping):
        return {str(name): json_safe(value) for name, value in data.items()}
    if isinstance(data, list | tuple | range):
        return [json_safe(value) for value in data]
    if isinstance(data, set | frozenset):
        return sorted(map(json_safe, data), key=str)
    if isinstance(data, str):
        return str(data)
    # An option may be a function or an object. Its address would differ from the baseline's in every run.
    return re.sub(r" at 0x[0-9a-fA-F]+", "", str(data))


def to_json(data: Struct | Sequence[Struct], indent: int | None = 1) -> str:
    # msgspec's own JSON refuses the lone surrogates that a prompt or a path may hold.
    text = json.dumps(json_safe(data), indent=indent, allow_nan=False)
    # Put each list of numbers on one line. JSON strings hold no raw newline, so none of them can match.
    return re.sub(r"\[\n[-+.,e0-9\s]++\]", lambda found: "".join(found[0].split()), text) + "\n"


def from_json(text: str, shape: type[V]) -> V:
    return convert(json.loads(text), shape)
