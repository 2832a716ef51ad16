"""Reading a results file. It may come from a stranger, so its shape is checked."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .._errors import ClaimError, brief
from .._files import MAX_RESULTS_BYTES as MAX_BYTES
from .record import FORMAT, VERDICTS, Record, blank_entry, plain


def read_record(path: str | os.PathLike[str]) -> Record:
    """A results file, checked and with every optional field filled in."""
    hint = "Give a file that --circuit-json wrote."
    try:
        if not Path(path).is_file():
            raise ClaimError(f"There is no results file {path}. {hint}")
        if Path(path).stat().st_size > MAX_BYTES:
            raise ClaimError(f"{path} is over the limit of {MAX_BYTES // 10**6} MB. {hint}")
        content = Path(path).read_bytes()
    except OSError as error:
        raise ClaimError(f"Cannot read {path}: {error.strerror}. {hint}") from None
    try:
        data = plain(json.loads(content))
    except (ValueError, RecursionError) as error:
        raise ClaimError(f"{path} is not JSON ({error}). {hint}") from None
    version = data.get("format") if isinstance(data, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise ClaimError(
            f"{path} has format {version}, which is newer than format {FORMAT}. Upgrade pytest-circuitlens."
        )
    if fault := _fault(data, _RECORD, "the file"):
        raise ClaimError(f"{path} is not a results file: {fault}. {hint}")
    data["results"] = [blank_entry(**entry) for entry in data["results"]]
    for entry in data["results"]:
        for quantity in entry["quantities"].values():
            quantity |= {name: quantity.get(name) for name in ("low", "high", "control")}
    return {"command": "", "finished": True, "exit_status": 0, "versions": {}} | data


# The shape of the file. A list gives the shape of each item and a tuple gives alternatives. In a dict, a name
# that ends in "?" may be absent and "*" stands for every name.
_NUMBER, _TEXT = (int, float, None), (str, None)
_CLAIM = {
    **dict.fromkeys(("model", "task", "score", "kind"), _TEXT),
    **dict.fromkeys(("title?", "source?", "stated_model?", "revision?", "engine_note?"), _TEXT),
    **dict.fromkeys(("dtype", "device", "engine", "prompts_hash"), _TEXT),
    **dict.fromkeys(("prompts", "size", "held_out?", "dropped?", "stated_controls?"), _NUMBER),
    "circuit": {"*": [str]},
    "method": {"ablation": _TEXT, "controls": _NUMBER, "seed": _NUMBER},
    "overrides?": [str],
}
_ENTRY = {
    "key": str,
    "nodeid": str,
    "metric": _TEXT,
    "verdict": VERDICTS,
    "reason?": _TEXT,
    "quantities": {"*": dict.fromkeys(("value", "low?", "high?", "control?"), _NUMBER)},
    "thresholds?": [
        {
            "quantity": str,
            "alias?": str,
            "comparison": (">", ">=", "<", "<="),
            "bound": (int, float),
            "met": (bool, None),
            "flags": [str],
        }
    ],
    **{name: [str] for name in ("flags?", "explanation?", "notes?", "changed?")},
    "details?": dict,
    "options?": dict,
    "claim?": (_CLAIM, None),
}
_RECORD = {
    "format": FORMAT,
    "results": [_ENTRY],
    "command?": str,
    "finished?": bool,
    "exit_status?": int,
    "problems?": [str],
    "versions?": {"*": str},
    "baseline?": {"new": [str], "vanished": [str]},
}


def _fault(data: Any, shape: Any, place: str) -> str | None:
    """The first way in which `data` departs from `shape`."""
    parts: Iterable[tuple[Any, Any, str]]
    if isinstance(shape, tuple):
        faults = [_fault(data, choice, place) for choice in shape]
        return faults[0] if all(faults) else None
    if isinstance(shape, list) and isinstance(data, list):
        parts = ((item, shape[0], f"{place}[{index}]") for index, item in enumerate(data))
    elif isinstance(shape, dict) and isinstance(data, dict):
        if missing := [name for name in shape if name[-1] not in "?*" and name not in data]:
            return f"{place} has no {missing[0]!r}"
        named = {name.rstrip("?"): part for name, part in shape.items()}
        prefix = "" if shape is _RECORD else f"{place}."
        parts = (
            (value, named.get(name, named.get("*", object)), prefix + name) for name, value in data.items()
        )
    else:
        fits = isinstance(data, shape) if isinstance(shape, type) else data == shape
        return None if fits else f"{place} is {brief(data)}"
    return next(filter(None, (_fault(*part) for part in parts)), None)
