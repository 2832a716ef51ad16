"""Results as plain text: the summary table of a claim, and the explanation of a failure."""

from __future__ import annotations

import math
import textwrap
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .._errors import counted, first_few
from .._spec.threshold import meets_recorded
from .record import VERDICTS, Entry, Record, by_claim, controls_stated, file_of, key_in_file

WIDTH = 100
_UNPRINTABLE = ("Cc", "Cf", "Cs", "Cn", "Zl", "Zp")  # controls, direction overrides, lone surrogates


class Row(NamedTuple):
    quantity: str
    value: str = ""
    interval: str = ""
    threshold: str = ""
    control: str = ""
    verdict: str = ""


HEADER = Row("quantity", "value", "95% interval", "threshold", "control", "verdict")


def printable(text: object) -> str:
    """The text on one line, with whatever a terminal would obey written as an escape."""
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in _UNPRINTABLE else c for c in str(text))


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def number(value: float | None) -> str:
    if value is None or math.isnan(value):
        return "n/a"
    if isinstance(value, int) or 1000 <= abs(value) < 1e6:
        return f"{value:.0f}"
    if abs(value) < 1e-9:  # rounding error
        return "0.000"
    return f"{value:.3f}" if 0.001 <= abs(value) < 1000 else f"{value:.1e}"


def _beside(value: float | None, bound: float) -> str:
    """The value, with more digits if it would round onto its bound."""
    text = number(value)
    return f"{value:.8g}" if text == number(bound) and value != bound else text


def interval(quantity: Mapping[str, Any]) -> str:
    ends = [number(quantity.get(end)) for end in ("low", "high")]
    return "" if "n/a" in ends else f"[{', '.join(ends)}]"


def estimate(quantity: Mapping[str, Any]) -> str:
    """The value with its interval."""
    return f"{number(quantity.get('value'))} {interval(quantity)}".rstrip()


def only_probes(entries: Sequence[Entry]) -> bool:
    """Whether the entries probe a block and do nothing else, so that the claim's ablation has no part."""
    metrics = {entry["metric"] for entry in entries} - {None, "full_score"}
    return bool(metrics) and metrics <= {"circuit_probe", "residual_probe"}


def setting(entries: Sequence[Entry]) -> str:
    """What one claim's entries were measured on, in one line."""
    claim = entries[0]["claim"]
    stated = claim.get("stated_model")
    model = f"stated for {stated}, run on {claim['model']}" if stated else claim["model"]
    score = "" if claim["score"] == "logit_diff" else f" scored by {claim['score']}"
    one = {"heads": "head", "heads and MLPs": "head or MLP", "edges": "edge"}.get(
        claim["kind"], claim["kind"]
    )
    method = f"{claim['method']['ablation']} ablation, {counted(claim['size'], one, claim['kind'])}"
    if only_probes(entries):
        block = next((e["details"]["block"] for e in entries if "block" in e["details"]), "one block")
        zeroed = any(entry["metric"] == "circuit_probe" for entry in entries)
        method = f"neurons of {block} zeroed" if zeroed else f"residual stream after {block}"
    return f"{model}, {counted(claim['prompts'], 'prompt')}{score}, {method}, {claim['engine']} engine"


def title(entries: Sequence[Entry]) -> str:
    claim, file = entries[0]["claim"], file_of(entries[0])
    name = claim.get("title") or claim["task"]
    place = "::".join(filter(None, [file, _shared_test(entries)]))
    return f"{name} ({place})" if file else str(name)


def _shared_test(entries: Sequence[Entry]) -> str:
    """What the entries' tests have in common, which tells one file's claims apart."""
    keys = map(key_in_file, entries)
    tests = [key.rpartition("::")[0] if e["metric"] else key for key, e in zip(keys, entries, strict=True)]
    functions, cases = zip(*(test.removesuffix("]").partition("[")[::2] for test in tests), strict=True)
    if len(set(functions)) > 1:
        return ""
    columns = zip(*(case.split("-") for case in cases), strict=False)
    shared = "-".join(column[0] for column in columns if len(set(column)) == 1)
    return f"{functions[0]}[{shared}]" if shared else functions[0]


def rows(entries: Sequence[Entry]) -> list[Row]:
    """One row a threshold, one for each other quantity, and the full model's score last."""
    return list(rows_with_figures(entries))


def rows_with_figures(entries: Sequence[Entry]) -> dict[Row, Mapping[str, Any]]:
    tested = {threshold["quantity"] for entry in entries for threshold in entry["thresholds"]}
    found: dict[Row, Mapping[str, Any]] = {}
    last = {}
    for entry in entries:
        quantities = entry["quantities"]
        if not quantities and not entry["thresholds"]:
            found[Row(name_of(entry), verdict=_word(shown_verdict(entry)))] = {}
            continue
        own = {_threshold_row(t, entry): quantities.get(t["quantity"], {}) for t in entry["thresholds"]}
        verdict = "" if own else _word(entry["verdict"])
        for name, quantity in quantities.items():
            if name == "full_score" and entry["metric"] != name:
                last[_row(name, quantity)] = quantity
            elif name not in tested or not entry["thresholds"]:
                own[_row(name, quantity, verdict=verdict)] = quantity
        found |= own or {Row(name_of(entry), verdict=verdict): {}}
    return found if any(row.quantity == "full_score" for row in found) else found | last


def remarks(entries: Sequence[Entry]) -> list[str]:
    """What a reader of one claim's table must also know."""
    claim = entries[0].get("claim") or {}
    found = []
    if claim.get("overrides"):
        values = {**claim["method"], "controls": controls_stated(claim), "engine": claim["engine"]}
        settings = (f"{name} = {values[name]}" if name in values else name for name in claim["overrides"])
        found.append(f"Flags override the claim's method: {', '.join(settings)}.")
    if claim.get("dropped"):
        found.append(f"Dropped {counted(claim['dropped'], 'row')} of the task that could not be used.")
    if claim.get("engine_note"):
        found.append(claim["engine_note"])
    found += _flag_meanings(entries)
    reasons = defaultdict(list)
    for entry in entries:
        if entry["reason"]:
            reasons[shown_verdict(entry), entry["reason"]].append(name_of(entry))
    for (verdict, reason), names in reasons.items():
        word = f" ({_word(verdict)})" if verdict else ""
        found.append(f"{first_few(list(dict.fromkeys(names)), 3)}{word}: {reason}")
    return list(dict.fromkeys(found + [note for entry in entries for note in entry["notes"]]))


def table(entries: Sequence[Entry]) -> str:
    """The summary of one claim."""
    if not entries:
        return ""
    grid = [[printable(cell) for cell in row] for row in (HEADER, *rows(entries))]
    columns = [i for i in range(len(HEADER)) if any(row[i] for row in grid[1:])]
    widths = {i: max(len(row[i]) for row in grid) for i in columns}
    figures = (Row._fields.index("value"), Row._fields.index("control"))
    lines = [
        "  ".join(row[i].rjust(widths[i]) if i in figures else row[i].ljust(widths[i]) for i in columns)
        for row in grid
    ]
    claim = entries[0].get("claim")
    heading = [printable(title(entries)), printable(setting(entries))] if claim else []
    return "\n".join([*heading, *(f"  {line.rstrip()}" for line in lines), *map(_bullet, remarks(entries))])


def headline(entry: Entry) -> list[str]:
    """Each threshold that is at fault beside its value; every threshold if none is."""
    thresholds = entry["thresholds"]
    at_fault = [t for t in thresholds if not t["met"]] or [t for t in thresholds if t["flags"]] or thresholds
    lines = []
    for threshold in at_fault:
        quantity = entry["quantities"].get(threshold["quantity"], {})
        figure = f"{_beside(quantity.get('value'), threshold['bound'])} {interval(quantity)}".rstrip()
        line = f"{as_typed(threshold)} = {figure}, needs {_bound(threshold)}"
        if threshold["flags"]:
            line += f" ({', '.join(threshold['flags'])})"
        if number(quantity.get("control")) != "n/a":
            line += f"; random circuits: {number(quantity['control'])}"
        lines.append(line)
    return lines


def explain(entry: Entry) -> str:
    """Why the entry has its verdict: the figure, what it means, and what it was measured on."""
    reason = [entry["reason"]] if entry["reason"] else []
    if entry["verdict"] in ("inconclusive", "regressed") and reason:
        first = [f"{name_of(entry)} {_OPENINGS[entry['verdict']]}: {reason.pop()}"]
        rest = []
        if entry["verdict"] == "regressed":
            cause, stop, where = first[0].partition(". ")
            first, rest = [cause + stop.strip()], [*filter(None, [where]), *headline(entry)]
    else:
        first, rest = headline(entry) or [f"{name_of(entry)}: {_word(entry['verdict'])}"], []
    body = [*rest, *reason, *_flag_meanings([entry]), *entry["explanation"], *entry["notes"]]
    if entry.get("claim"):
        body.append(setting([entry]))
    return "\n".join([*map(printable, first), *(_wrap(text, "  ", "  ") for text in dict.fromkeys(body))])


def as_typed(threshold: Mapping[str, Any]) -> str:
    """The threshold's quantity, by the name that the user gave it."""
    return str(threshold.get("alias", threshold["quantity"]))


def name_of(entry: Entry) -> str:
    """The quantity that an entry tests, else its metric, else its test."""
    if len(entry["thresholds"]) == 1:
        return as_typed(entry["thresholds"][0])
    return str(entry["metric"] or key_in_file(entry))


def shown_verdict(entry: Entry) -> str:
    """A test that passed with nothing judged, as its reason says, must not read as a claim that passed."""
    unjudged = entry["verdict"] == "passed" and entry["reason"] and not entry["thresholds"]
    return "ran" if unjudged else str(entry["verdict"])


def unmeasured(entries: Sequence[Entry]) -> list[str]:
    """The tests that have no claim to be listed under, gathered by their reason."""
    tests = defaultdict(list)
    for entry in entries:
        if not entry.get("claim"):
            tests[file_of(entry), shown_verdict(entry), entry["reason"]].append(name_of(entry))
    return [
        f"{file}: {first_few(list(dict.fromkeys(names)), 3)} ({_word(verdict)})"
        + f": {reason}" * bool(reason)
        for (file, verdict, reason), names in tests.items()
    ]


def against_baseline(record: Record) -> list[str]:
    """What differs from the baseline without being a regression."""
    if not record.get("baseline"):
        return []
    changes = (f"{file_of(e)}: {change}" for e in record["results"] for change in e.get("changed", ()))
    lines = [f"changed: {change}" for change in dict.fromkeys(changes)]
    states = ("new", "vanished") if record["finished"] else ("new",)
    return lines + [f"{state}: {key}" for state in states for key in record["baseline"][state]]


def tally(record: Record) -> str:
    counts = Counter(map(shown_verdict, record["results"]))
    text = ", ".join(
        f"{counts[verdict]} {_word(verdict)}" for verdict in (*VERDICTS, "ran") if counts[verdict]
    )
    state = "" if record["finished"] else " The run did not finish."
    if record["finished"] and record["exit_status"]:
        state = f" The run failed, with exit status {record['exit_status']}."
    return f"{text or 'No results'}.{state}"


def summary(record: Record) -> str:
    """Every claim of a run."""
    return "\n\n".join(_sections(record))


def _sections(record: Record) -> Iterator[str]:
    yield from map(table, by_claim(record["results"]))
    if lines := unmeasured(record["results"]):
        yield "\n".join(["Not measured", *map(_bullet, lines)])
    if lines := against_baseline(record):
        yield "\n".join(["Against the baseline", *(f"  {printable(line)}" for line in lines)])
    if record.get("problems"):
        yield "\n".join(map(printable, record["problems"]))


_BORDERLINE = (
    "borderline: the interval contains the threshold, so other prompts could give the other verdict."
)
_OPENINGS = {"inconclusive": "is inconclusive", "regressed": "regressed"}


def _flag_meanings(entries: Sequence[Entry]) -> list[str]:
    doubted = defaultdict(list)
    for entry in entries:
        for threshold in entry["thresholds"]:
            if "uninformative" in threshold["flags"]:
                doubted[_why_uninformative(threshold, entry)].append(as_typed(threshold))
    return [_BORDERLINE] * any("borderline" in entry["flags"] for entry in entries) + [
        f"uninformative: on {', '.join(dict.fromkeys(names))}, {why}, so the pass says little about this circuit."
        for why, names in doubted.items()
    ]


def _why_uninformative(threshold: Mapping[str, Any], entry: Entry) -> str:
    if meets_recorded(entry["quantities"].get(threshold["quantity"], {}).get("control"), threshold):
        return "random circuits meet the threshold too"
    if isinstance(p := entry["details"].get("permutation_p"), int | float):
        return f"chance could give as large a gap (permutation p = {number(p)})"
    return "the metric doubts its own figure"


def _row(name: str, quantity: Mapping[str, Any], threshold: str = "", verdict: str = "") -> Row:
    control = number(quantity.get("control")).replace("n/a", "")
    return Row(name, number(quantity.get("value")), interval(quantity), threshold, control, verdict)


def _threshold_row(threshold: Mapping[str, Any], entry: Entry) -> Row:
    quantity = entry["quantities"].get(threshold["quantity"], {})
    row = _row(as_typed(threshold), quantity, _bound(threshold), _verdict_on(threshold, entry))
    return row._replace(value=_beside(quantity.get("value"), threshold["bound"]))


def _bound(threshold: Mapping[str, Any]) -> str:
    return f"{threshold['comparison']} {threshold['bound']:.10g}"


def _word(verdict: str | None) -> str:
    return (verdict or "").replace("_", " ")


def _verdict_on(threshold: Mapping[str, Any], entry: Entry) -> str:
    """The entry's verdict, except for a threshold that is clearly met beside one that is missed."""
    missed_another = entry["verdict"] in ("failed", "known_failure") and not all(
        other["met"] for other in entry["thresholds"]
    )
    word = "met" if threshold["met"] and missed_another else _word(entry["verdict"])
    return f"{word} ({', '.join(threshold['flags'])})" if threshold["flags"] else word


def _wrap(text: str, first: str, rest: str) -> str:
    return textwrap.fill(
        printable(text),
        WIDTH,
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _bullet(text: str) -> str:
    return _wrap(text, "  - ", "    ")
