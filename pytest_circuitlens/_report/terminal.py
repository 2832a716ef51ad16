"""Results as plain text: the summary table of a claim, and the explanation of a failure."""

from __future__ import annotations

import math
import re
import textwrap
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import asdict

from .._errors import counted, first_few
from .._record.record import (
    VERDICTS,
    Description,
    Entry,
    Estimate,
    JudgedThreshold,
    Record,
    by_claim,
    grouped,
)
from .evidence import model_name, only_probes, parts, summarise
from .rows import Cell, Line, rows

WIDTH = 100
MOST_NARROWING = 40  # of an interval; from 64 prompts, that takes as many as a task may have
_ON_OTHER_PROMPTS = ("circuit_probe", "residual_probe", "cross_task_generalization", "generalization_gap")
_UNPRINTABLE = ("Cc", "Cf", "Cs", "Cn", "Zl", "Zp")  # controls, direction overrides, lone surrogates
# GitHub's ::error:: begins a line. Its older ##[error], Azure's ##vso[ and TeamCity's may stand anywhere.
_CI_COMMAND = re.compile(r"\A(\s*):(?=:)|#(?=#[a-z]*\[)")


class Row(NamedTuple):
    quantity: str
    value: str = ""
    interval: str = ""
    groups: str = ""
    threshold: str = ""
    control: str = ""
    verdict: str = ""


HEADER = Row("quantity", "value", "95% interval", "over groups", "threshold", "control", "verdict")


def visible(text: object) -> str:
    """The text on one line, with whatever a terminal would obey written as an escape."""
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in _UNPRINTABLE else c for c in str(text))


def printable(text: object) -> str:
    """Likewise, and with nothing that a CI server would obey on finding it in a log."""
    return _CI_COMMAND.sub(lambda found: f"{found[1] or ''}\\x{ord(found[0][-1]):x}", visible(text))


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


def interval(quantity: Estimate) -> str:
    low, high = number(quantity.low), number(quantity.high)
    return "" if "n/a" in (low, high) else f"[{low}, {high}]"


def estimate(quantity: Estimate) -> str:
    """The value with its interval."""
    return f"{number(quantity.value)} {interval(quantity)}".rstrip()


def setting(claim: Description, entries: Sequence[Entry]) -> str:
    """What one claim's entries were measured on, in one line."""
    stated = claim.stated_model
    model = f"stated for {stated}, run on {model_name(claim)}" if stated else model_name(claim)
    score = "" if claim.score == "logit_diff" else f" scored by {claim.score}"
    method = f"{claim.method.ablation} ablation, {parts(claim)}"
    if only_probes(entries):
        block = next((e.details["block"] for e in entries if "block" in e.details), "one block")
        zeroed = any(entry.metric == "circuit_probe" for entry in entries)
        method = f"neurons of {block} zeroed" if zeroed else f"residual stream after {block}"
    if claim.allow:
        method += f", allowing {' and '.join(claim.allow)}"
    return f"{model}, {counted(claim.prompts, 'prompt')}{score}, {method}, {claim.engine} engine"


def title(claim: Description, entries: Sequence[Entry]) -> str:
    name, file = claim.title or claim.task, entries[0].file
    place = "::".join(filter(None, [file, _shared_test(entries)]))
    return f"{name} ({place})" if file else name


def _shared_test(entries: Sequence[Entry]) -> str:
    """What the entries' tests have in common, which tells one file's claims apart."""
    tests = [entry.test.rpartition("::")[0] if entry.metric else entry.test for entry in entries]
    functions, cases = zip(*(test.removesuffix("]").partition("[")[::2] for test in tests), strict=True)
    if len(set(functions)) > 1:
        return ""
    columns = zip(*(case.split("-") for case in cases), strict=False)
    shared = "-".join(column[0] for column in columns if len(set(column)) == 1)
    return f"{functions[0]}[{shared}]" if shared else functions[0]


def text_rows(entries: Sequence[Entry]) -> dict[Row, tuple[Line, Cell]]:
    """Each of a claim's rows as text, with the row itself."""
    return {_row(line, cell): (line, cell) for line, cell in rows(entries)}


def remarks(entries: Sequence[Entry]) -> list[str]:
    """What a reader of one claim's table must also know."""
    claim, found = entries[0].claim, []
    if claim and claim.overrides:
        values = {**asdict(claim.method), "controls": claim.controls_setting, "engine": claim.engine}
        settings = (f"{name} = {values[name]}" if name in values else name for name in claim.overrides)
        found.append(f"Flags override the claim's method: {', '.join(settings)}.")
    if claim and claim.dropped:
        found.append(f"Dropped {counted(claim.dropped, 'row')} of the task that could not be used.")
    if claim and claim.engine_note:
        found.append(claim.engine_note)
    found += _flag_meanings(entries)
    reasons = grouped(((e.shown_verdict, e.reason), e.name) for e in entries if e.reason)
    found += [_verdict_of(names, verdict, reason) for (verdict, reason), names in reasons.items()]
    return list(dict.fromkeys(found + [note for entry in entries for note in entry.notes]))


def _verdict_of(names: Sequence[str], verdict: str, reason: str | None) -> str:
    text = f"{first_few(names, 3)} ({_word(verdict)})" if verdict else first_few(names, 3)
    return f"{text}: {reason}" if reason else text


def table(entries: Sequence[Entry], *, summarised: bool = False) -> str:
    """One claim's results, if `summarised` after what they show together."""
    if not entries:
        return ""
    grid = [[printable(cell) for cell in row] for row in (HEADER, *text_rows(entries))]
    columns = [i for i in range(len(HEADER)) if any(row[i] for row in grid[1:])]
    widths = {i: max(len(row[i]) for row in grid) for i in columns}
    numeric = (Row._fields.index("value"), Row._fields.index("control"))
    lines = [
        "  ".join(row[i].rjust(widths[i]) if i in numeric else row[i].ljust(widths[i]) for i in columns)
        for row in grid
    ]
    claim = entries[0].claim
    heading = [printable(title(claim, entries)), printable(setting(claim, entries))] if claim else []
    if summarised and (shown := summarise(entries)):
        heading += [_wrap(line.detail, f"  {line.aspect:<10}{line.status:<11}") for line in shown.lines]
        heading += [_wrap(f"For a paper: {shown.sentence}"), ""]
    return "\n".join([*heading, *(f"  {line.rstrip()}" for line in lines), *map(_bullet, remarks(entries))])


def headline(entry: Entry) -> list[str]:
    """Each threshold that is at fault beside its value; every threshold if none is."""
    thresholds = entry.thresholds
    at_fault = [t for t in thresholds if not t.holds or t.quantity in (entry.regressed or ())]
    if not at_fault and not entry.regressed:
        at_fault = [t for t in thresholds if t.flags] or thresholds
    lines = []
    for threshold in at_fault:
        quantity = entry.estimate(threshold.quantity)
        measured = f"{_beside(quantity.value, threshold.bound)} {interval(quantity)}".rstrip()
        line = f"{threshold.name} = {measured}, needs {_bound(threshold)}"
        if threshold.flags:
            line += f" ({', '.join(threshold.flags)})"
        if quantity.control is not None:
            line += f"; random circuits: {number(quantity.control)}"
        lines.append(line)
    return lines


def explain(entry: Entry) -> str:
    """Why the entry has its verdict: the value, what it means, and what it was measured on."""
    body: list[str | None]
    if entry.verdict == "inconclusive" and entry.reason:
        first, body = [f"{entry.name} is inconclusive: {entry.reason}"], []
    elif entry.verdict == "regressed" and entry.reason:
        cause, stop, where = f"{entry.name} regressed: {entry.reason}".partition(". ")
        first, body = [cause + stop.strip()], [where, *headline(entry)]
    else:
        first, body = headline(entry) or [f"{entry.name}: {_word(entry.verdict)}"], [entry.reason]
    body += [*_flag_meanings([entry]), *entry.explanation, *entry.notes]
    if entry.claim:
        body.append(setting(entry.claim, [entry]))
    return "\n".join([*map(printable, first), *(_wrap(text) for text in dict.fromkeys(body) if text)])


def unmeasured(entries: Sequence[Entry]) -> list[str]:
    """The tests that have no claim to be listed under, gathered by their reason."""
    tests = grouped(((e.file, e.shown_verdict, e.reason), e.name) for e in entries if not e.claim)
    return [f"{file}: {_verdict_of(names, verdict, why)}" for (file, verdict, why), names in tests.items()]


def against_baseline(record: Record) -> list[str]:
    """What differs from the baseline without being a regression."""
    if not record.baseline:
        return []
    changes = (f"{e.file}: {change}" for e in record.results for change in e.changed or ())
    lines = [f"changed: {change}" for change in dict.fromkeys(changes)]
    lines += [f"new: {key}" for key in record.baseline.new]
    return lines + [f"vanished: {key}" for key in record.baseline.vanished if record.finished]


def tally(record: Record) -> str:
    counts = Counter(entry.shown_verdict for entry in record.results)
    text = ", ".join(f"{counts[name]} {_word(name)}" for name in (*VERDICTS, "ran") if counts[name])
    state = "" if record.finished else " The run did not finish."
    if record.finished and record.exit_status:
        state = f" The run failed, with exit status {record.exit_status}."
    return f"{text or 'No results'}.{state}"


def summary(record: Record) -> str:
    """Every claim of a run."""
    sections = [table(entries, summarised=True) for _, entries in by_claim(record.results)]
    if lines := unmeasured(record.results):
        sections.append("\n".join(["Not measured", *map(_bullet, lines)]))
    if lines := against_baseline(record):
        sections.append("\n".join(["Against the baseline", *(f"  {printable(line)}" for line in lines)]))
    if record.problems:
        sections.append("\n".join(map(printable, record.problems)))
    return "\n\n".join(sections)


def _flag_meanings(entries: Sequence[Entry]) -> Iterator[str]:
    judged = [(threshold, entry) for entry in entries for threshold in entry.thresholds]
    doubts = (((d.flag, d.effect == "allowed", d.reason), t.name) for t, _ in judged for d in t.doubts)
    for (flag, allowed, reason), names in grouped(doubts).items():
        yield f"{flag}{', which the claim allows' * allowed}: on {', '.join(names)}, {reason}"
    yield from filter(None, (_prompts_to_decide(t, entry) for t, entry in judged))


def _prompts_to_decide(threshold: JudgedThreshold, entry: Entry) -> str | None:
    """For a pass or a miss whose interval holds the bound. An interval narrows with the root of the prompts."""
    measured, bound = entry.estimate(threshold.quantity), threshold.bound
    value, low, high = measured.value, measured.low, measured.high
    if threshold.met is None or value is None or low is None or high is None or not low <= bound <= high:
        return None
    reach, lead = value - low if value > bound else high - value, abs(value - bound)
    if reach >= MOST_NARROWING * lead:
        return f"{threshold.name} is too near its threshold for any practical number of prompts to decide it."
    factor = max((reach / lead) ** 2, 1.1)
    amount = f"{factor:,.{1 if factor < 10 else 0}f} times as many prompts"
    if entry.claim and entry.metric not in _ON_OTHER_PROMPTS and entry.claim.prompts < 10**9:
        amount = f"{float(f'{factor * entry.claim.prompts:.2g}'):,.0f} prompts"
    partly = (
        " Or more: part of its interval is from sampling components." if entry.details.get("sampled") else ""
    )
    return f"If {threshold.name} keeps its value, about {amount} would decide it.{partly}"


def _row(line: Line, cell: Cell) -> Row:
    name, measured = cell.alias or line.name, cell.estimate
    verdict = _word(cell.verdict) + (f" ({', '.join(cell.flags)})" if cell.flags else "")
    if not cell.is_measured:
        return Row(name, verdict=verdict)
    value = number(measured.value) if line.bound is None else _beside(measured.value, line.bound)
    control = number(measured.control).replace("n/a", "")
    return Row(
        name, value, interval(measured), interval(measured.over_groups), line.threshold, control, verdict
    )


def _bound(threshold: JudgedThreshold) -> str:
    return f"{threshold.comparison} {threshold.bound:.10g}"


def _word(verdict: str) -> str:
    return verdict.replace("_", " ")


def _wrap(text: str, first: str = "  ") -> str:
    wrapper = textwrap.TextWrapper(
        WIDTH, first, " " * len(first), break_long_words=False, break_on_hyphens=False
    )
    return printable_lines(wrapper.fill(visible(text)))


def _bullet(text: str) -> str:
    return _wrap(text, "  - ")
