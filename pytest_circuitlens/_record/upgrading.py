"""Upgrading a record that an earlier release wrote, so that no other module has to know the older formats.

A merged file can hold entries from several releases. Most steps therefore look at which fields an entry lacks, and not
at the file's format. No step changes a value or a verdict.
"""

from __future__ import annotations

from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from .._parts.kinds import KINDS
from . import doubts
from .record import FORMAT, Description, Doubt, Entry, Record

_DEFAULT_CONTROLS_IN_FORMAT_1 = 10
_POOLED_SIZES = ("cohens_d", "hedges_g")


def upgraded(record: Record) -> Record:
    """Fill in what the current format has and this record lacks. The entries are changed in place."""
    for entry in record.results:
        if entry.claim:
            entry.claim = _with_kinds(_with_controls(entry.claim, entry.details))
        _mark_biased_effect_sizes(entry)
        if record.format < 3:
            _add_doubts(entry)
        elif entry.metric == "output_variants" and "floor" not in entry.details:
            doubts.add_at_bars(entry)  # it was written before faithfulness had doubts of its own
    return replace(record, format=FORMAT)


def _with_controls(claim: Description, details: dict[str, Any]) -> Description:
    """Format 1 stored the claim's setting, or 10 if it had none, where we now store how many controls ran."""
    if claim.stated_controls is not UNSET:
        return claim
    stored, drops = claim.method.controls, details.get("control_drops")
    ran = len(drops) if isinstance(drops, list) else details.get("controls")
    stated = None if stored == _DEFAULT_CONTROLS_IN_FORMAT_1 else stored
    return replace(claim.with_controls(ran if isinstance(ran, int) else stored), stated_controls=stated)


def _with_kinds(claim: Description) -> Description:
    """Older files name the kinds of part only in words, as in "heads and MLPs"."""
    if claim.kinds:
        return claim
    plurals = claim.kind.split(" and ")
    return replace(claim, kinds=[name for name, kind in KINDS.items() if f"{kind.noun}s" in plurals])


def _mark_biased_effect_sizes(entry: Entry) -> None:
    """Format 1, which has no `sampled` in its details, pooled a sample's variance as if it had measured every part."""
    if "sampled" not in entry.details and any(note.startswith("A seeded sample was") for note in entry.notes):
        for name in entry.quantities.keys() & _POOLED_SIZES:
            entry.quantities[name].definition = 0


def _add_doubts(entry: Entry) -> None:
    """Formats 1 and 2 stored a pass's flags without their reasons. Find the reasons, and keep the flags as they are."""
    doubts.add_at_bars(entry)
    for threshold in entry.thresholds:
        if threshold.met:
            found = doubts.of_pass(entry, threshold.quantity, threshold.comparison, threshold.bound)
            by_flag = {doubt.flag: doubt for doubt in found}
            threshold.doubts = [
                by_flag.get(flag) or Doubt(flag, flag, "the file does not say why.")
                for flag in threshold.flags
            ]
