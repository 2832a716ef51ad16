"""Tests that killed their xdist worker. They send no entry, so the controller makes one from the test's id."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import pytest

from .._record.record import Entry
from .._report.publishing import Scrubber
from .naming import file_names, model_ids, without_model
from .options import SETTINGS

_REASON = (
    "Its xdist worker died during this test. If memory ran out, use fewer workers: each holds a copy of the "
    "model. Otherwise run the test without -n to see why."
)


def crash_entry(config: pytest.Config, nodeid: str, collected: Sequence[str]) -> tuple[int, Entry]:
    """Return the test's index among the `collected` ids, and an entry that records the crash."""

    def path_of(test: str) -> Path:
        return config.rootpath / test.partition("::")[0]

    file = file_names({path_of(test) for test in (*collected, nodeid)})[path_of(nodeid)]
    name = nodeid.partition("::")[2]
    if len(models := config.stash[SETTINGS].models) > 1:
        # Take the shortest result, since one model's id may end with another's.
        name = min((without_model(name, model) for model in model_ids(models).values()), key=len)
    place = collected.index(nodeid) if nodeid in collected else len(collected)
    entry = Entry.blank(None, "error", _REASON)
    entry.key, entry.nodeid = map(Scrubber(config.rootpath).key, (f"{file}::{name}", nodeid))
    return place, entry
