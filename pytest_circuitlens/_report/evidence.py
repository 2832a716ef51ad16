"""The summary that heads a claim's report: five lines on what the results show, and a sentence for a paper.

Each quantity is compared with the fixed bar that its metric declares, so a lax threshold in a test proves
nothing here.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .._errors import counted
from .._parts.kinds import KINDS
from .._record.doubts import is_steered
from .._record.record import Description, Doubt, Entry, JudgedThreshold
from .._spec.catalogue import METRICS, Aspect, Bar, built_in_metric, shown_name
from .._spec.threshold import COMPARISONS

SHOWN, NOT_SHOWN, UNTESTED = "shown", "not shown", "untested"
_ON_THE_CIRCUIT = ("uninformative", "padded", "in_sample")  # the other flags are about an interval
# The summary's lines, each with the words that follow "the circuit is" in the sentence.
ASPECTS: dict[Aspect, str] = {
    "needed": "needed",
    "enough": "sufficient",
    "graded": "graded in its effect",
    "specific": "specific",
    "general": "general",
}


class Evidence(NamedTuple):
    """A quantity that counts towards one line of the summary."""

    metric: str
    quantity: str
    bar: Bar


def evidence_for(aspect: Aspect) -> list[Evidence]:
    """In the order of declaration. The first is the one to suggest when nothing was tested."""
    return [
        Evidence(metric.name, quantity, facts.bar)
        for metric in METRICS.values()
        for quantity, facts in metric.quantities.items()
        if facts.bar and facts.bar.aspect == aspect
    ]


class Conclusion(NamedTuple):
    """One line of the summary."""

    aspect: str
    status: str
    detail: str


class Summary(NamedTuple):
    lines: list[Conclusion]
    sentence: str


class _Observation(NamedTuple):
    text: str  # the value, followed by any reasons to doubt it
    missed: bool  # whether it misses the bar, or fails on a flag
    doubted: bool


def probe_method(entries: Sequence[Entry]) -> str:
    """Describe the method if the entries only probe a block, so that the claim's ablation plays no part. Else ""."""
    names = {entry.metric for entry in entries} - {None, "full_score"}
    if not names or not all((metric := built_in_metric(name)) and metric.probe_method for name in names):
        return ""
    block = next(filter(None, (entry.typed_details.block for entry in entries)), "one block")
    return next(metric for metric in METRICS.values() if metric.name in names).probe_method.format(
        block=block
    )


def model_name(claim: Description) -> str:
    return f"{claim.model} (edited)" if claim.edited else claim.model


def parts(claim: Description) -> str:
    """Describe the circuit's size, as in "26 heads (18% of the scope)"."""
    one = " or ".join(kind.noun for name, kind in KINDS.items() if name in claim.kinds) or claim.kind
    text = counted(claim.size, one, claim.kind)
    if not isinstance(share := claim.scope_share, float):
        return text
    return f"{text} ({100 * share:.{2 if share < 0.99 else 4}g}% of the scope)"


def summarise(entries: Sequence[Entry]) -> Summary | None:
    """Summarise one claim's entries. Returns None if they did not test its circuit."""
    claim = entries[0].claim
    if claim is None or probe_method(entries):
        return None
    lines = []
    for aspect in ASPECTS:
        observed = list(
            dict.fromkeys(r for test in evidence_for(aspect) for r in _observations(test, entries))
        )
        if not observed:
            lines.append(Conclusion(aspect, UNTESTED, _what_to_run(aspect, entries)))
            continue
        shown = not any(r.missed for r in observed) and not all(r.doubted for r in observed)
        figures = "; ".join(one.text for one in observed)
        lines.append(Conclusion(aspect, SHOWN if shown else NOT_SHOWN, figures))
    return Summary(lines, _sentence(claim, lines, entries))


def _observations(test: Evidence, entries: Sequence[Entry]) -> Iterator[_Observation]:
    """Yield each measured value of one quantity, and how it stands against the bar."""
    meets, bound = COMPARISONS[test.bar.comparison], test.bar.bound
    judged = [(entry, t) for entry in entries for t in entry.thresholds if t.quantity == test.quantity]
    for entry in entries:
        measured = entry.estimate(test.quantity)
        if entry.metric != test.metric or measured.value is None:
            continue
        # Skip an entry that stopped early for another of its metric's quantities: its value for this one is rough.
        details = entry.typed_details
        if judged and all(other.typed_details.prompts_used != details.prompts_used for other, _ in judged):
            continue
        own = [t for other, t in judged if other.estimate(test.quantity).value == measured.value]
        if any(t.met is None for t in own):
            continue
        # If the claim's own threshold is stricter than the bar, the value must meet that too.
        stricter = [t for t in own if test.bar.is_within(t.comparison, t.bound)]
        bars = [(test.bar.comparison, bound), *((t.comparison, t.bound) for t in stricter)]
        missed = [f"needs {sign} {bar:g}" for sign, bar in bars if not COMPARISONS[sign](measured.value, bar)]
        doubts = [] if missed else _doubts(measured.doubts or [], stricter)
        serious = [doubt for doubt in doubts if doubt.flag != "template_dependent" or doubt.fails]
        remarks = missed[:1] or list(dict.fromkeys(map(_remark, serious or doubts)))
        digits = 2 if meets(round(measured.value, 2), bound) == meets(measured.value, bound) else 4
        ends = (
            "" if None in (measured.low, measured.high) else f" [{measured.low:z.2f}, {measured.high:z.2f}]"
        )
        words = test.bar.words + (" at least" if test.quantity in details.lower_bounds else "")
        if is_steered(entry):
            remarks = ["by steering", *remarks]
        if details.prompts_used:
            remarks = [f"from {details.prompts_used} of the prompts", *remarks]
        text = ", ".join([f"{words} {measured.value:z.{digits}f}{ends}", *remarks])
        yield _Observation(text, bool(missed) or any(doubt.fails for doubt in doubts), bool(serious))


def _doubts(at_bar: Sequence[Doubt], stricter: Sequence[JudgedThreshold]) -> list[Doubt]:
    """Combine the doubts found at the bar with those of the tests whose thresholds are at least as strict.

    Such a test has the last word on the flags about the circuit. The flags about an interval still come from
    the bar.
    """
    if not stricter:
        return list(at_bar)
    tested = (doubt for t in stricter for doubt in t.doubts if doubt.flag in _ON_THE_CIRCUIT or doubt.fails)
    return [*(doubt for doubt in at_bar if doubt.flag not in _ON_THE_CIRCUIT), *tested]


def _remark(doubt: Doubt) -> str:
    return f"{doubt.brief}, which the claim allows" if doubt.effect == "allowed" else doubt.brief


def _what_to_run(aspect: Aspect, entries: Sequence[Entry]) -> str:
    tried = {entry.metric for entry in entries}
    metrics = list(dict.fromkeys(test.metric for test in evidence_for(aspect)))
    stuck = [shown_name(metric) for metric in metrics if metric in tried]
    advice = [f"{' and '.join(stuck)} could not be judged"] if stuck else []
    return "; ".join(advice + [f'run protocol("{metric}")' for metric in metrics if metric not in tried][:1])


def _sentence(claim: Description, lines: Sequence[Conclusion], entries: Sequence[Entry]) -> str:
    def phrases(status: str) -> list[str]:
        return [
            phrase if status == UNTESTED else f"{phrase} ({line.detail})"
            for phrase, line in zip(ASPECTS.values(), lines, strict=True)
            if line.status == status
        ]

    findings = []
    if shown := phrases(SHOWN):
        findings.append(f"was {_joined(shown, 'and')}")
    if not_shown := phrases(NOT_SHOWN):
        findings.append(f"was not shown to be {_joined(not_shown, 'or')}")
    counted_above = {test.quantity for aspect in ASPECTS for test in evidence_for(aspect)}
    others = (t for entry in entries for t in entry.thresholds if t.quantity not in counted_above)
    if missed := list(
        dict.fromkeys(f"{t.name} {t.comparison} {t.bound:g}" for t in others if t.met is False)
    ):
        findings.append(f"missed {_joined(missed, 'and')}")
    if untested := phrases(UNTESTED):
        findings.append(f"was not judged on whether it is {_joined(untested, 'or')}")
    intervals = ", 95% intervals" if any("[" in line.detail for line in lines) else ""
    return (
        f"In {model_name(claim)}, on {counted(claim.prompts, 'prompt')} of {claim.task} ({claim.score}, "
        f"{claim.method.ablation} ablation{intervals}), a circuit of {parts(claim)} {'; it '.join(findings)}."
    )


def _joined(items: Sequence[str], word: str) -> str:
    return f"{', '.join(items[:-1])} {word} {items[-1]}" if len(items) > 1 else items[0]
