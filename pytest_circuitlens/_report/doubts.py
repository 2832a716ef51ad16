"""Why a pass deserves less trust. Each doubt is decided here, once, and recorded with its reason.

Verdicts, the summary and the tables only read what was recorded.
"""

from __future__ import annotations

from collections.abc import Iterator

from .._errors import first_few
from .._record.record import Doubt, Entry, Estimate
from .._spec.flags import BARS, EFFECT_SIZES, FLAGS, LEAST_SUPERIORITY
from .._spec.threshold import COMPARISONS
from .terminal import number

CHANCE = 0.05  # a larger permutation p-value could be chance
MOST_OF_SCOPE = 0.5
# The whole scope gets these by definition, and leaves no random circuit to say so.
_WON_BY_SIZE = {name for name, bar in BARS.items() if bar.identifies} - {"cohens_d", "flip_rate"}
_SAYS_LITTLE = "so the pass says little about this circuit"

_BORDERLINE = Doubt(
    "borderline",
    "borderline",
    "the interval contains the threshold, so other prompts could give the other verdict.",
)
_TEMPLATE_DEPENDENT = Doubt(
    "template_dependent",
    "on these templates only",
    "the interval over groups contains the threshold, so other templates could give the other verdict. More "
    "templates would decide it, and more prompts would not.",
)
_IN_SAMPLE = Doubt(
    "in_sample",
    "on prompts that it was chosen on",
    "the prompts are those that chose the circuit, and on them even noise stands out. Give the claim other prompts.",
)


def of_pass(
    entry: Entry, quantity: str, comparison: str, bound: float, *, positive: bool = True
) -> list[Doubt]:
    """The doubts on a value that meets this threshold, in the order of FLAGS.

    `positive` says that the threshold is on the side that supports the circuit. Only then can chance or size win it.
    """
    measured, found = entry.estimate(quantity), []
    if _holds(measured, bound):
        found.append(_BORDERLINE)
    elif _holds(measured.over_groups, bound):
        found.append(_TEMPLATE_DEPENDENT)
    if positive:
        found += [*_uninformative(entry, quantity, comparison, bound)][:1]
        found += _padded(entry, quantity)
    if "in_sample" in entry.flags:
        found.append(_IN_SAMPLE)
    return sorted(found, key=lambda doubt: FLAGS.index(str(doubt.flag)))


def add_at_bars(entry: Entry) -> None:
    """Give each quantity that reaches the summary's bar its doubts there, whether or not a test judges it."""
    for name, measured in entry.quantities.items():
        bar = BARS.get(name)
        reached = (
            bar and measured.value is not None and COMPARISONS[bar.comparison](measured.value, bar.bound)
        )
        if (
            bar
            and reached
            and (found := [*of_pass(entry, name, bar.comparison, bar.bound), *_thin(entry, name)])
        ):
            measured.doubts = found


def add_to_old(entry: Entry) -> None:
    """Formats 1 and 2 have flags but no reasons. The flags, and so the verdicts, stay as they were recorded."""
    add_at_bars(entry)
    for threshold in entry.thresholds:
        if threshold.met:
            found = {
                d.flag: d for d in of_pass(entry, threshold.quantity, threshold.comparison, threshold.bound)
            }
            threshold.doubts = [
                found.get(flag) or Doubt(flag, flag, "the file does not say why.") for flag in threshold.flags
            ]


def _holds(measured: Estimate, bound: float) -> bool:
    return measured.low is not None and measured.high is not None and measured.low <= bound <= measured.high


def _uninformative(entry: Entry, quantity: str, comparison: str, bound: float) -> Iterator[Doubt]:
    control, share = entry.estimate(quantity).control, entry.claim and entry.claim.scope_share
    if control is not None and COMPARISONS[comparison](control, bound):
        yield Doubt(
            "uninformative",
            "as for random circuits",
            f"random circuits meet the threshold too, {_SAYS_LITTLE}. Use a threshold that they miss, or corrupt "
            "prompts that remove more of the behaviour.",
        )
    is_ablated = entry.options.get("edit") != "add"
    if quantity in _WON_BY_SIZE and is_ablated and isinstance(share, float) and share > MOST_OF_SCOPE:
        yield Doubt(
            "uninformative",
            "with over half of the scope",
            f"the circuit holds {share:.0%} of its scope, and all of it passes by definition, {_SAYS_LITTLE}. "
            "Claim fewer parts.",
        )
    p, smallest = entry.details.get("permutation_p"), entry.details.get("smallest_p", 0)
    # In a very small model the best circuit of a size is still one of fewer than 20.
    is_testable = isinstance(p, int | float) and isinstance(smallest, int | float) and smallest <= CHANCE
    if quantity in EFFECT_SIZES and is_testable and isinstance(p, int | float) and p > CHANCE:
        yield Doubt(
            "uninformative",
            "within chance",
            f"chance could give as large a gap (permutation p = {number(p)}), {_SAYS_LITTLE}. Add the parts "
            "outside it that do most damage, or rely on another test.",
        )


def _padded(entry: Entry, quantity: str) -> Iterator[Doubt]:
    superiority = entry.estimate("superiority").value
    if quantity not in EFFECT_SIZES or superiority is None or superiority >= LEAST_SUPERIORITY:
        return
    reason = (
        f"superiority is {number(superiority)}, under {LEAST_SUPERIORITY}, so a part of the circuit carries its "
        "effect size. Try it without its weakest members."
    )
    if isinstance(weak := entry.details.get("below_median"), list) and weak:
        names = first_few(list(map(str, weak)), 40)
        reason += f" These members matter less than the median outsider, though they may be backups: {names}."
    yield Doubt("padded", "padded", reason)


def _thin(entry: Entry, quantity: str) -> Iterator[Doubt]:
    """Doubts with no flag: the test is sound, but the summary's word would claim more than it."""
    doses = entry.details.get("fractions", entry.details.get("strengths"))
    if quantity in ("monotonicity", "max_effect") and isinstance(doses, list) and len(doses) < 3:
        yield Doubt(None, "from a single dose", "one dose draws no curve.")
    selectivity = entry.estimate("selectivity").value
    if quantity == "monotonicity" and selectivity is not None and selectivity <= BARS["selectivity"].bound:
        yield Doubt(
            None, "in an effect too small to tell from random circuits'", "noise can fall in steps too."
        )
    if quantity == "generalization_gap" and entry.claim and not entry.claim.held_out:
        yield Doubt(
            None, "but these are two halves, as none was held out", "the circuit may have met both halves."
        )
