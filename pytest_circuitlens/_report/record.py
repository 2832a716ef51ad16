"""The results record: plain JSON data from which every report is drawn."""

from __future__ import annotations

import json
import math
import numbers
import platform
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from importlib import metadata
from typing import Any

FORMAT = 1
VERDICTS = ("passed", "failed", "inconclusive", "reported", "known_failure", "regressed", "skipped", "error")
_LIBRARIES = ("pytest-circuitlens", "pytest", "torch", "transformer-lens", "transformers", "numpy", "scipy")

Entry = dict[str, Any]  # the result of one metric in one test
Record = dict[str, Any]


def plain(data: Any) -> Any:
    """`data` as strict JSON holds it: NumPy's types become Python's, and NaN and infinity become None."""
    if data is None or isinstance(data, bool):
        return data
    if hasattr(data, "tolist"):
        return plain(data.tolist())
    if isinstance(data, numbers.Integral):
        return int(data)
    if isinstance(data, numbers.Real):
        return float(data) if math.isfinite(data) else None
    if isinstance(data, Mapping):
        return {str(name): plain(value) for name, value in data.items()}
    if isinstance(data, list | tuple):
        return [plain(value) for value in data]
    return str(data)


def blank_entry(**known: Any) -> Entry:
    """An entry with every field, for a test that measured nothing."""
    fields: Entry = dict.fromkeys(("key", "nodeid", "metric", "verdict", "reason", "claim"))
    fields |= {name: [] for name in ("flags", "thresholds", "explanation", "notes")}
    return fields | {name: {} for name in ("quantities", "details", "options")} | known


def _versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            found[library] = metadata.version(library)
    return found


def make_record(entries: Iterable[Entry], **run: Any) -> Record:
    """`run` overrides what is said of the run: its command, versions, exit_status and finished."""
    defaults = {"command": "", "finished": True, "exit_status": 0, "versions": _versions()}
    return {"format": FORMAT, **defaults, **run, "results": list(entries)}


def to_json(record: Record) -> str:
    return json.dumps(plain(record), indent=1, allow_nan=False) + "\n"


def is_failure(entry: Entry) -> bool:
    """Whether the entry fails a run. `expected` marks a test that asked for this outcome and got it."""
    if entry["verdict"] in ("inconclusive", "error"):
        return not entry.get("expected")
    return entry["verdict"] in ("failed", "regressed")


def was_judged(entry: Entry) -> bool:
    return entry["verdict"] not in ("skipped", "error")


def is_under(key: str, tests: Iterable[str]) -> bool:
    """Whether the key belongs to one of these tests or classes."""
    return any(key == test or key.startswith((f"{test}::", f"{test}#")) for test in tests)


def not_run(keys: set[str], entries: Sequence[Entry]) -> list[str]:
    """Those of a baseline's keys that no entry accounts for, not even as skipped."""
    idle = [entry["key"] for entry in entries if not was_judged(entry)]
    return sorted(key for key in keys - {e.get("compared_with") for e in entries} if not is_under(key, idle))


def succeeded(record: Record) -> bool:
    return record["finished"] and record["exit_status"] == 0 and not any(map(is_failure, record["results"]))


def file_of(entry: Entry) -> str:
    return str(entry.get("key") or "").partition("::")[0]


def key_in_file(entry: Entry) -> str:
    """The key less its file: the test, and then the metric if there is one."""
    return str(entry.get("key")).partition("::")[2]


def same_claim(one: Entry, other: Entry) -> bool:
    """Whether the entries are of one claim, whose metrics may run different numbers of controls."""
    first, second = (
        claim and claim | {"method": claim["method"] | {"controls": controls_stated(claim)}}
        for claim in (one["claim"], other["claim"])
    )
    return bool(first == second)


def controls_stated(claim: Mapping[str, Any]) -> Any:
    """The claim's own setting, or None. A record without the field has it in `method`, with 10 for None."""
    return claim.get("stated_controls", claim["method"]["controls"])


def controls_run(entry: Entry) -> Any:
    """In a record without `stated_controls`, only the details have the number, where it was not 10."""
    details = entry["details"]
    if isinstance(drops := details.get("control_drops"), list):
        return len(drops)
    return details.get("controls", entry["claim"]["method"]["controls"])


def by_claim(entries: Iterable[Entry]) -> list[list[Entry]]:
    """The entries that have a claim, one list a claim and file, in the order in which they first appear."""
    groups: list[list[Entry]] = []
    for entry in entries:
        if entry.get("claim"):
            same = (g for g in groups if file_of(g[0]) == file_of(entry) and same_claim(g[0], entry))
            if group := next(same, None):
                group.append(entry)
            else:
                groups.append([entry])
    return groups


def merge(records: Sequence[Record]) -> Record:
    """The shards of a run as one record. It succeeded only if every shard did."""
    entries = {json.dumps(entry, sort_keys=True): entry for record in records for entry in record["results"]}
    libraries = dict.fromkeys(name for record in records for name in record["versions"])
    merged = {
        "format": FORMAT,
        "command": "\n".join(dict.fromkeys(record["command"] for record in records if record["command"])),
        "finished": all(record["finished"] for record in records),
        "exit_status": next((record["exit_status"] for record in records if record["exit_status"]), 0),
        "problems": list(dict.fromkeys(text for record in records for text in record.get("problems", ()))),
        "versions": {
            name: ", ".join(dict.fromkeys(r["versions"][name] for r in records if name in r["versions"]))
            for name in libraries
        },
    }
    if compared := [record["baseline"] for record in records if record.get("baseline")]:
        missed = {key for shard in compared for key in shard["vanished"]}
        merged["baseline"] = {
            "new": list(dict.fromkeys(key for shard in compared for key in shard["new"])),
            "vanished": not_run(missed, list(entries.values())),  # another shard may have had the test
        }
    return merged | {"results": list(entries.values())}
