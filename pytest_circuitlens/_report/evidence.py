"""What one claim's results show together: five lines, and a sentence for a paper.

Each quantity is held to a fixed bar, so that a lax threshold of the claim's own shows nothing.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .._errors import counted
from .._record.record import Description, Doubt, Entry, JudgedThreshold
from .._spec.catalogue import shown_name
from .._spec.flags import BARS
from .._spec.threshold import COMPARISONS

SHOWN, NOT_SHOWN, UNTESTED = "shown", "not shown", "untested"
_ON_THE_CIRCUIT = ("uninformative", "padded", "in_sample")


class Test(NamedTuple):
    metric: str
    quantity: str
    words: str

    @property
    def comparison(self) -> str:
        return BARS[self.quantity].comparison

    @property
    def bar(self) -> float:
        return BARS[self.quantity].bound


class Aspect(NamedTuple):
    name: str
    phrase: str  # follows "the circuit is"
    tests: tuple[Test, ...]  # the first is the one to suggest


ASPECTS = (
    Aspect("needed", "needed", (
        Test("knockout", "recovery", "share of the score left without it"),
        Test("effect_size", "cohens_d", "Cohen's d"),
    )),
    Aspect("enough", "sufficient", (
        Test("output_variants", "output_variants", "faithfulness"),
        Test("corrupt_restore_behavioral", "corrupt_restore_behavioral", "share restored"),
        Test("interchange", "interchange_accuracy", "interchange accuracy"),
    )),
    Aspect("graded", "graded in its effect", (
        Test("dose_response", "monotonicity", "monotonicity"),
        Test("strength_response", "max_effect", "largest effect over strengths"),
    )),
    Aspect("specific", "specific", (
        Test("dose_response", "selectivity", "selectivity over random circuits"),
        Test("strength_response", "therapeutic_ratio", "therapeutic ratio"),
        Test("strength_response", "selectivity_index", "selectivity index"),
    )),
    Aspect("general", "general", (
        Test("generalization_gap", "generalization_gap", "gap on held-out prompts"),
        Test("cross_task_generalization", "cross_task_generalization", "faithfulness on related tasks"),
        Test("robustness", "worst_faithfulness", "faithfulness under the worst ablation"),
    )),
)  # fmt: skip


class Line(NamedTuple):
    aspect: str
    status: str
    detail: str


class Summary(NamedTuple):
    lines: list[Line]
    sentence: str


class _Reading(NamedTuple):
    text: str  # the figure, with what is wrong with it
    missed: bool  # or failed on a flag
    doubted: bool


def only_probes(entries: Sequence[Entry]) -> bool:
    """Whether the entries probe a block and do nothing else, so that the claim's ablation has no part."""
    metrics = {entry.metric for entry in entries} - {None, "full_score"}
    return bool(metrics) and metrics <= {"circuit_probe", "residual_probe"}


def model_name(claim: Description) -> str:
    return f"{claim.model} (edited)" if claim.edited else claim.model


def parts(claim: Description) -> str:
    """As in "26 heads (18% of the scope)"."""
    one = " or ".join(kind.noun for kind in claim.kinds) or claim.kind
    text = counted(claim.size, one, claim.kind)
    if not isinstance(share := claim.scope_share, float):
        return text
    return f"{text} ({100 * share:.{2 if share < 0.99 else 4}g}% of the scope)"


def summarise(entries: Sequence[Entry]) -> Summary | None:
    """Of one claim's entries. None where they did not test its circuit."""
    claim = entries[0].claim
    if claim is None or only_probes(entries):
        return None
    lines, figures = [], {}
    for aspect in ASPECTS:
        readings = list(dict.fromkeys(r for test in aspect.tests for r in _readings(test, entries)))
        figures[aspect.name] = "; ".join(reading.text for reading in readings)
        if not readings:
            lines.append(Line(aspect.name, UNTESTED, _to_settle(aspect, entries)))
            continue
        shown = not any(r.missed for r in readings) and not all(r.doubted for r in readings)
        lines.append(Line(aspect.name, SHOWN if shown else NOT_SHOWN, figures[aspect.name]))
    return Summary(lines, _sentence(claim, lines, entries))


def _readings(test: Test, entries: Sequence[Entry]) -> Iterator[_Reading]:
    meets = COMPARISONS[test.comparison]
    judged = [(entry, t) for entry in entries for t in entry.thresholds if t.quantity == test.quantity]
    for entry in entries:
        measured = entry.estimate(test.quantity)
        if entry.metric != test.metric or measured.value is None:
            continue
        # An entry that stopped early for another of its metric's quantities has a rougher figure for this one.
        if judged and all(other.prompts_used != entry.prompts_used for other, _ in judged):
            continue
        own = [t for other, t in judged if other.estimate(test.quantity).value == measured.value]
        if any(t.met is None for t in own):
            continue
        # A stricter threshold of the claim's own counts too.
        stricter = [t for t in own if BARS[test.quantity].is_within(t.comparison, t.bound)]
        bars = [(test.comparison, test.bar), *((t.comparison, t.bound) for t in stricter)]
        missed = [f"needs {sign} {bar:g}" for sign, bar in bars if not COMPARISONS[sign](measured.value, bar)]
        doubts = [] if missed else _doubts(measured.doubts or [], stricter)
        serious = [doubt for doubt in doubts if doubt.flag != "template_dependent" or doubt.fails]
        remarks = missed[:1] or list(dict.fromkeys(map(_remark, serious or doubts)))
        digits = 2 if meets(round(measured.value, 2), test.bar) == meets(measured.value, test.bar) else 4
        ends = (
            "" if None in (measured.low, measured.high) else f" [{measured.low:z.2f}, {measured.high:z.2f}]"
        )
        words = (
            f"{test.words} at least" if test.quantity in entry.details.get("lower_bounds", ()) else test.words
        )
        if entry.options.get("edit") == "add":
            remarks = ["by steering", *remarks]
        if entry.prompts_used:
            remarks = [f"from {entry.prompts_used} of the prompts", *remarks]
        text = ", ".join([f"{words} {measured.value:z.{digits}f}{ends}", *remarks])
        yield _Reading(text, bool(missed) or any(doubt.fails for doubt in doubts), bool(serious))


def _doubts(at_bar: Sequence[Doubt], stricter: Sequence[JudgedThreshold]) -> list[Doubt]:
    """Where a test judged the quantity, its word on the circuit stands. An interval is still held to the bar."""
    if not stricter:
        return list(at_bar)
    tested = (doubt for t in stricter for doubt in t.doubts if doubt.flag in _ON_THE_CIRCUIT or doubt.fails)
    return [*(doubt for doubt in at_bar if doubt.flag not in _ON_THE_CIRCUIT), *tested]


def _remark(doubt: Doubt) -> str:
    return f"{doubt.brief}, which the claim allows" if doubt.effect == "allowed" else doubt.brief


def _to_settle(aspect: Aspect, entries: Sequence[Entry]) -> str:
    tried = {entry.metric for entry in entries}
    metrics = list(dict.fromkeys(test.metric for test in aspect.tests))
    stuck = [shown_name(metric) for metric in metrics if metric in tried]
    advice = [f"{' and '.join(stuck)} could not be judged"] if stuck else []
    return "; ".join(advice + [f'run protocol("{metric}")' for metric in metrics if metric not in tried][:1])


def _sentence(claim: Description, lines: Sequence[Line], entries: Sequence[Entry]) -> str:
    def phrases(status: str) -> list[str]:
        return [
            aspect.phrase if status == UNTESTED else f"{aspect.phrase} ({line.detail})"
            for aspect, line in zip(ASPECTS, lines, strict=True)
            if line.status == status
        ]

    findings = []
    if shown := phrases(SHOWN):
        findings.append(f"was {_joined(shown, 'and')}")
    if not_shown := phrases(NOT_SHOWN):
        findings.append(f"was not shown to be {_joined(not_shown, 'or')}")
    counted_above = {test.quantity for aspect in ASPECTS for test in aspect.tests}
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
