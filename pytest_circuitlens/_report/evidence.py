"""What one claim's results show together: five lines, and a sentence for a paper.

Each quantity is held to a fixed bar, so that a lax threshold of the claim's own shows nothing.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .._errors import counted
from .._spec.catalogue import shown_name
from .._spec.threshold import COMPARISONS, LEAST_SUPERIORITY
from .record import Description, Entry, Estimate

SHOWN, NOT_SHOWN, UNTESTED = "shown", "not shown", "untested"


class Test(NamedTuple):
    metric: str
    quantity: str
    words: str
    comparison: str
    bar: float


class Aspect(NamedTuple):
    name: str
    phrase: str  # follows "the circuit is"
    tests: tuple[Test, ...]  # the first is the one to suggest


ASPECTS = (
    Aspect("needed", "needed", (
        Test("knockout", "recovery", "share of the score left without it", "<", 0.5),
        Test("effect_size", "cohens_d", "Cohen's d", ">", 0.8),
    )),
    Aspect("enough", "sufficient", (
        Test("output_variants", "output_variants", "faithfulness", ">", 0.7),
        Test("corrupt_restore_behavioral", "corrupt_restore_behavioral", "share restored", ">", 0.5),
        Test("interchange", "interchange_accuracy", "interchange accuracy", ">", 0.7),
    )),
    Aspect("graded", "graded in its effect", (
        Test("dose_response", "monotonicity", "monotonicity", ">=", 0.8),
        Test("strength_response", "max_effect", "largest effect over strengths", ">", 0.5),
    )),
    Aspect("specific", "specific", (
        Test("dose_response", "selectivity", "selectivity over random circuits", ">", 2),
        Test("strength_response", "therapeutic_ratio", "therapeutic ratio", ">", 2),
        Test("strength_response", "selectivity_index", "selectivity index", ">", 10),
    )),
    Aspect("general", "general", (
        Test("generalization_gap", "generalization_gap", "gap on held-out prompts", "<", 0.2),
        Test("cross_task_generalization", "cross_task_generalization", "faithfulness on related tasks", ">", 0.5),
        Test("robustness", "worst_faithfulness", "faithfulness under the worst ablation", ">", 0.7),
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
    missed: bool
    doubted: bool


def only_probes(entries: Sequence[Entry]) -> bool:
    """Whether the entries probe a block and do nothing else, so that the claim's ablation has no part."""
    metrics = {entry.metric for entry in entries} - {None, "full_score"}
    return bool(metrics) and metrics <= {"circuit_probe", "residual_probe"}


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
    judged_on = {e.prompts_used for e in entries if any(t.quantity == test.quantity for t in e.thresholds)}
    for entry in entries:
        if (
            judged_on and entry.prompts_used not in judged_on
        ):  # it stopped for another of its metric's quantities
            continue
        measured = entry.estimate(test.quantity)
        own = [t for t in entry.thresholds if t.quantity == test.quantity]
        if entry.metric != test.metric or measured.value is None or any(t.met is None for t in own):
            continue
        # A stricter threshold of the claim's own counts too.
        bars = [(test.comparison, test.bar)]
        bars += [(t.comparison, t.bound) for t in own if t.comparison[0] == test.comparison[0]]
        missed = [f"needs {sign} {bar:g}" for sign, bar in bars if not COMPARISONS[sign](measured.value, bar)]
        doubts = [] if missed else list(_doubts(test, entry, measured))
        remarks = missed[:1] or doubts
        by_group = measured.over_groups
        if not remarks and _holds(by_group, test.bar):
            remarks = ["on these templates only"]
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
        yield _Reading(text, bool(missed), bool(doubts))


def _doubts(test: Test, entry: Entry, measured: Estimate) -> Iterator[str]:
    """Why a value that clears its bar still shows nothing."""
    if _holds(measured, test.bar):
        yield "borderline"
    if measured.control is not None and COMPARISONS[test.comparison](measured.control, test.bar):
        yield "as for random circuits"
    elif isinstance(p := entry.details.get("permutation_p"), float) and p > 0.05:
        yield "within chance"
    share = entry.claim and entry.claim.scope_share
    if test.metric == "output_variants" and isinstance(share, float) and share > 0.5:
        yield "with over half of the scope"
    if (superiority := entry.estimate("superiority").value) is not None and superiority < LEAST_SUPERIORITY:
        yield "padded"
    doses = entry.details.get("fractions", entry.details.get("strengths"))
    if test.quantity in ("monotonicity", "max_effect") and isinstance(doses, list) and len(doses) < 3:
        yield "from a single dose"
    selectivity = entry.estimate("selectivity").value
    if test.quantity == "monotonicity" and selectivity is not None and selectivity <= 2:
        yield "in an effect too small to tell from random circuits'"
    if "in_sample" in entry.flags:
        yield "on prompts that it was chosen on"
    if test.metric == "generalization_gap" and entry.claim and not entry.claim.held_out:
        yield "but these are two halves, as none was held out"


def _holds(measured: Estimate, bar: float) -> bool:
    return measured.low is not None and measured.high is not None and measured.low <= bar <= measured.high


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
        f"In {claim.model}, on {counted(claim.prompts, 'prompt')} of {claim.task} ({claim.score}, "
        f"{claim.method.ablation} ablation{intervals}), a circuit of {parts(claim)} {'; it '.join(findings)}."
    )


def _joined(items: Sequence[str], word: str) -> str:
    return f"{', '.join(items[:-1])} {word} {items[-1]}" if len(items) > 1 else items[0]
