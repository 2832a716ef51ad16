"""Entries with chosen figures, for the reports that are drawn from them."""

import msgspec

from pytest_circuitlens._record.record import Entry, Record
from pytest_circuitlens._record.serialising import json_safe
from pytest_circuitlens._record.upgrading import upgraded

CLAIM = {
    "title": "Names",
    "source": None,
    "model": "small",
    "stated_model": None,
    "revision": None,
    "dtype": "float32",
    "device": "cpu",
    "engine": "incremental",
    "engine_note": None,
    "shape": {"layers": 2, "heads": 4},
    "task": "names",
    "score": "logit_diff",
    "prompts": 64,
    "held_out": 0,
    "dropped": 0,
    "prompts_hash": "abc",
    "circuit": {"movers": ["1.0@end", "1.1"]},
    "size": 2,
    "kind": "heads",
    "method": {"ablation": "mean", "controls": 10, "seed": 0},
    "overrides": [],
}


def blank_entry(version=3, **fields):
    """From fields as a results file of this format has them, upgraded as on reading."""
    made = msgspec.convert({"key": "", "nodeid": "", "metric": None, "quantities": {}} | fields, Entry)
    return upgraded(Record(format=version, results=[made])).results[0]


def changes(baseline, now, **options):
    """The fields that comparing with the baseline changes."""
    before, after = json_safe(now), json_safe(baseline.compare(now, **options))
    return {name: value for name, value in after.items() if before.get(name) != value}


def quantity(value, spread=0.1, control=None):
    ends = (None, None) if spread is None else (value - spread, value + spread)
    return {"value": value, "low": ends[0], "high": ends[1], "control": control}


def threshold(name, comparison, bound, met=True, flags=()):
    return {"quantity": name, "comparison": comparison, "bound": bound, "met": met, "flags": list(flags)}


def entry(value=0.9, *, full=3.0, spread=0.1, comparison=">", claim=(), **fields):
    """A pass of `output_variants`."""
    usual = {
        "key": "claims/test_names.py::test_it::output_variants",
        "nodeid": "test_names.py::test_it",
        "metric": "output_variants",
        "verdict": "passed",
        "thresholds": [threshold("output_variants", comparison, 0.5)],
        "quantities": {"output_variants": quantity(value, spread, 0.02), "full_score": quantity(full)},
        "claim": CLAIM | dict(claim),
    }
    return blank_entry(2, **usual | fields)  # the upgrade of format 2 gives the flags their reasons
