"""The results as one HTML page that needs no other file and no network."""

from __future__ import annotations

import base64
import hashlib
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup

from .._errors import ClaimError
from .._spec.catalogue import METRIC_OF, METRICS
from .._spec.circuit import NO_ROLE
from . import plots, terminal
from .charts.chart import HEIGHT
from .record import Entry, Record, by_claim, controls_run, file_of, is_failure, succeeded

MAX_NAMES = 60  # of one role; the results file has the rest
_SIGNS = {
    "passed": "✓",
    "failed": "✗",
    "inconclusive": "?",
    "reported": "·",
    "ran": "·",
    "known_failure": "✗",
    "regressed": "↓",
    "skipped": "–",
    "error": "!",
}


def render_page(record: Record) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FunctionLoader(_template),
        autoescape=True,
        finalize=_visible,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    results, script = record["results"], _template("save.js")
    measured = dict.fromkeys(entry["metric"] for entry in results if entry.get("claim"))
    commands = [_to_paste(line) for line in record.get("command", "").split("\n") if line]
    return templates.get_template("page.html").render(
        record=record,
        commands=commands,
        succeeded=succeeded(record),
        tally=terminal.tally(record),
        claims=[_claim(entries, place) for place, entries in enumerate(by_claim(results), 1)],
        unmeasured=terminal.unmeasured(results),
        regressions=_regressions(results),
        against_baseline=terminal.against_baseline(record),
        metrics=[METRICS[name] for name in measured if name in METRICS],
        header=terminal.HEADER,
        signs=_SIGNS,
        max_names=MAX_NAMES,
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _to_paste(command: str) -> str:
    """A results file may be a stranger's, so anything but one plain call of pytest is shown as a comment."""
    with suppress(ValueError):
        if command.partition(" ")[0] == "pytest" and shlex.join(shlex.split(command)) == command:
            return command
    return f"# not a pytest command: {shlex.quote(command)}"


def _template(name: str) -> str:
    return (resources.files(__package__) / "templates" / name).read_text(encoding="utf-8")


def _visible(value: Any) -> Any:
    """Escaping stops markup. This stops control characters and direction overrides as well."""
    return value if isinstance(value, Markup) else terminal.printable_lines(str(value))


def _regressions(entries: Sequence[Entry]) -> dict[tuple[str, str, str], list[str]]:
    """The tests that the baseline failed, gathered by file, verdict and reason."""
    tests = defaultdict(list)
    for entry in entries:
        if entry["verdict"] == "regressed" or not entry.get("comparable", True):
            tests[file_of(entry), entry["verdict"], entry["reason"] or ""].append(terminal.name_of(entry))
    return tests


def _claim(entries: Sequence[Entry], place: int) -> dict[str, Any]:
    claim = entries[0]["claim"]
    at_fault = [entry for entry in entries if is_failure(entry) or entry["verdict"] == "known_failure"]
    told = {(entry["metric"], sentence) for entry in at_fault for sentence in entry["explanation"]}
    return {
        "place": place,
        "title": claim.get("title") or claim["task"],
        "file": file_of(entries[0]),
        "source": claim.get("source"),
        "setting": terminal.setting(entries),
        "tests": _tests(entries),
        "rows": list(_rows(entries)),
        "failures": _failures(at_fault),
        # A failure's reason is in its own box.
        "remarks": terminal.remarks([e | {"reason": None} if e in at_fault else e for e in entries]),
        "readings": _readings(entries, told),
        "figures": list(_figures(entries, place)),
        "circuit": _roles(claim["circuit"]),
        "method": _method(entries),
    }


def _roles(circuit: Mapping[str, Sequence[str]]) -> list[tuple[str, Sequence[str]]]:
    """Each role that has members, and last the members that have no role."""
    roles = [(role, names) for role, names in circuit.items() if role != NO_ROLE and names]
    placed = {name for _, names in roles for name in names}
    rest = [name for name in circuit.get(NO_ROLE, ()) if name not in placed]
    return [*roles, ("no role" if roles else "", rest)] if rest else roles


def _tests(entries: Sequence[Entry]) -> list[tuple[str, str, tuple[str, ...]]]:
    """The name, verdict and flags of each test that can fail. Tests that agree in all three count once."""
    judged = (entry for entry in entries if entry["verdict"] != "reported")
    return list(
        dict.fromkeys((terminal.name_of(e), terminal.shown_verdict(e), tuple(e["flags"])) for e in judged)
    )


def _rows(entries: Sequence[Entry]) -> Iterator[dict[str, Any]]:
    explained = {entry["metric"] for entry in entries}
    own_names = {terminal.as_typed(t): t["quantity"] for entry in entries for t in entry["thresholds"]}
    for row, quantity in terminal.rows_with_figures(entries).items():
        name = own_names.get(row.quantity, row.quantity)
        word, _, flags = row.verdict.partition(" (")
        metric = METRIC_OF[name].name if name in METRIC_OF else None
        yield {
            "cells": row,
            "word": word,
            "verdict": "passed" if word == "met" else word.replace(" ", "_"),
            "flags": flags.removesuffix(")"),
            "metric": metric if metric in explained else None,
            "gauge": _gauge(quantity, row.threshold),
        }


def _gauge(quantity: Mapping[str, Any], threshold: str) -> dict[str, float] | None:
    """Where a row's figures lie, from 0 to 100, on a scale that includes zero."""
    if not threshold or quantity.get("value") is None:
        return None
    comparison, bound = threshold.split()
    marks = {name: quantity.get(name) for name in ("value", "low", "high", "control")}
    known = {name: mark for name, mark in marks.items() if mark is not None} | {"bound": float(bound)}
    start = min(0, *known.values())
    span = max(0, *known.values()) - start or 1
    places = {name: round(5 + 84 * (mark - start) / span, 1) for name, mark in known.items()}
    passing = (places["bound"], 100) if comparison[0] == ">" else (0, places["bound"])
    return places | {"passes_from": passing[0], "passes_for": round(passing[1] - passing[0], 1)}


def _failures(entries: Sequence[Entry]) -> dict[tuple[str, str, str], list[str]]:
    """The headlines of failed tests, gathered by their verdict, reason and explanation."""
    headlines = defaultdict(list)
    for entry in entries:
        # The baseline's section says once why its tests are not comparable.
        if entry.get("comparable", True):
            judged = entry["verdict"] not in ("inconclusive", "error")
            lines = (judged and terminal.headline(entry)) or [terminal.name_of(entry)]
            headlines[entry["verdict"], entry["reason"], " ".join(entry["explanation"])].extend(lines)
    return headlines


def _readings(entries: Sequence[Entry], told: set[tuple[str, str]]) -> dict[str, list[str]]:
    """What each metric says of its figures, less what a failure has said already."""
    readings = defaultdict(list)
    for metric, sentence in dict.fromkeys((e["metric"], s) for e in entries for s in e["explanation"]):
        if (metric, sentence) not in told:
            readings[metric].append(sentence)
    return readings


def _figures(entries: Sequence[Entry], place: int) -> Iterator[dict[str, Any]]:
    for name, chart, entry in plots.of_claim(entries, place):
        tall = False
        try:
            drawn, caption = Markup(plots.svg(chart, entry, f"f{name}-")), chart.caption
            tall = chart.size(entry)[1] > 1.5 * HEIGHT
        except ClaimError as error:  # one plot must not cost the whole report
            drawn, caption = None, str(error)
        yield {"name": name, "title": chart.title, "caption": caption, "svg": drawn, "tall": tall}


def _controls(entries: Sequence[Entry]) -> str:
    """How many ran, and for which metrics if they differ in that."""
    metrics = defaultdict(list)
    for entry in entries:
        if entry["metric"] and (count := controls_run(entry)):
            metrics[str(count)].append(entry["metric"])
    if len(metrics) < 2:
        return next(iter(metrics), "none")
    return "\n".join(f"{count} for {', '.join(dict.fromkeys(names))}" for count, names in metrics.items())


def _method(entries: Sequence[Entry]) -> dict[str, Any]:
    claim = entries[0]["claim"]
    options = (f"{e['metric']}: {name} = {value!r}" for e in entries for name, value in e["options"].items())
    facts = {
        "model": claim["model"],
        "stated for": claim.get("stated_model"),
        "revision": claim.get("revision"),
        "run on": f"{claim['device']}, {claim['dtype']}, {claim['engine']} engine",
        "task": claim["task"],
        "score": claim["score"],
        "prompts": f"{claim['prompts']}, and {claim.get('held_out') or 'none'} held out",
        "prompts hash": claim["prompts_hash"],
        **({"seed": claim["method"]["seed"]} if terminal.only_probes(entries) else claim["method"]),
        "controls": _controls(entries),
        "options": "\n".join(dict.fromkeys(options)) or None,
    }
    return {name: value for name, value in facts.items() if value is not None}
