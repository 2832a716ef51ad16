"""What ablating the circuit does: effect size, dose-response and knockout."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations, pairwise
from typing import Any

from .._deferred import np
from .._errors import Inconclusive
from .._parts.kinds import KINDS
from .._spec.components import Component
from .._spec.method import check_choice
from .._spec.results import Finding, Quantity
from .._study.bootstrap import median, quantity, ratio
from .._study.damage import (
    MOST_MEASURED,
    damage_draws,
    dose_orders,
    listing,
    outsider_count,
    quarters,
    rest,
    sampled,
)
from .._study.sizes import SIZES, Side, sizes
from .._study.study import Study
from .declaring import metric
from .directions import direction_effect_size

PERMUTATIONS = 9999
NOISE_BAND = 0.1  # above the empty circuit's recovery; once the behaviour is gone the curve is noise
MOST_LEFT = 0.8  # with more, the behaviour is not gone, however little the empty circuit takes
SMALLEST_SLOPE = 0.05  # a random circuit's is near 0, and a pass should need a tenth of the behaviour removed
IDLE_DOSE = 1e-6
STRENGTH_DOSES = (0.0, 0.25, 0.5, 0.75, 1.0)


@metric(quantities=SIZES, good="high", default="cohens_d > 0.8")
def effect_size(study: Study) -> Finding:
    """Ablated one at a time, the circuit's components change the score more than the others do.

    Does not show: That they work together, that they are enough, or that their positions are right.
    """
    study.require_rest()
    own = {component.kind for component in study.circuit._components}
    first, *others = (kind for kind in KINDS if kind in own)  # pooled, the MLPs would swamp the heads
    finding = _effect_size_over(study, first)
    details, notes = dict(finding.details), list(finding.notes)
    for kind in others:
        try:
            other = _effect_size_over(study, kind)
        except Inconclusive as error:
            notes.append(f"The {KINDS[kind].noun}s have no effect size of their own. {error}")
        else:
            details[f"{kind}s"] = {name: other.quantities[name].value for name in SIZES}
            details["damage"] = details["damage"] | other.details["damage"]
            details |= {key: value for key, value in other.details.items() if key.startswith("direction_")}
    if any(position and part.kind != "direction" for part, position in study.circuit._members):
        notes.append(
            "Effect size ablates each component at every position, "
            "so it does not test the circuit's positions."
        )
    return replace(finding, details=details, notes=notes)


def _effect_size_over(study: Study, kind: str) -> Finding:
    if kind == "direction":
        return direction_effect_size(study)
    own, *controls = ([c for c in circuit._components if c.kind == kind] for circuit in study.circuits)
    inside, outside = sampled(study, own) if KINDS[kind].many else own, rest(study, kind)
    if not outside or len(inside) + len(outside) < 3:
        raise Inconclusive(
            f"Too few {kind}s are left outside the circuit to compare its own with. "
            "Claim less, or skip effect_size."
        )
    if KINDS[kind].many:
        controls = [sampled(study, control, max(2, MOST_MEASURED // len(controls))) for control in controls]
    components = list(dict.fromkeys([*inside, *outside, *(c for control in controls for c in control)]))
    signed = dict(zip(components, damage_draws(study, components), strict=True))

    counts = len(own), outsider_count(study, kind)
    quantities = _quantities(signed, inside, outside, counts, controls, study.rng("resampled components"))
    ours, theirs = ({c: float(signed[c][0]) for c in side} for side in (inside, outside))
    ours_abs, theirs_abs = np.abs(list(ours.values())), np.abs(list(theirs.values()))
    p = _permutation_p(ours_abs, theirs_abs, study.rng("permutations"))
    reading = _effect_reading(quantities["cohens_d"].value, quantities["glass_delta"].value)
    notes, unjudged = [], {}
    if kind == "feature":
        notes.append("The circuit's features are compared only with those that are active on the task.")
    is_sample = len(inside) + len(outside) < sum(counts)
    if is_sample:
        notes.append(
            f"A seeded sample was measured: {len(inside)} {kind}s in the circuit and {len(outside)} outside it."
        )
    if len(outside) < 2:
        unjudged["glass_delta"] = f"One {kind} outside the circuit has no spread. Use cohens_d."
    damage = {str(c): value for c, value in (ours | theirs).items()}
    middle = np.median(theirs_abs)
    weak = [str(c) for c in sorted(ours, key=lambda c: abs(ours[c])) if abs(ours[c]) < middle]
    return Finding(
        quantities,
        {
            "damage": damage,
            "below_median": weak,
            "sampled": is_sample,
            "permutation_p": p,
            "smallest_p": max(1 / _splits(len(inside), len(outside)), 1 / (PERMUTATIONS + 1)),
            "reading": reading,
        },
        [
            f"{reading} Ablated alone, one of the circuit's {kind}s changes the score by "
            f"{ours_abs.mean():z.1%} on average, and one of the others by {theirs_abs.mean():z.1%} "
            f"(permutation p = {p:.2g}).",
            f"Least damage inside the circuit: {listing(ours, most=False)}. "
            f"Most outside it: {listing(theirs)}.",
        ],
        notes,
        unjudged,
    )


def _quantities(
    signed: Mapping[Component, np.ndarray],
    inside: Sequence[Component],
    outside: Sequence[Component],
    counts: tuple[int, int],
    controls: Sequence[Sequence[Component]],
    rng: np.random.Generator,
) -> dict[str, Quantity]:
    """From each component's draws of damage. `counts` says how many the measured ones stand for on each side."""
    ours, theirs = (
        Side.of(np.array([signed[c] for c in side]), count, rng)
        for side, count in zip((inside, outside), counts, strict=True)
    )
    of_controls = []
    for control in filter(None, controls):
        # The circuit's own members are among a control's rest, each side by what it stands for.
        taken, size = set(control), min(counts)
        left = [c for c in outside if c not in taken]
        weights = [counts[0] / len(inside)] * len(inside) + [
            max(counts[1] - size, 0) / max(len(left), 1)
        ] * len(left)
        damage = np.abs([signed[c][:1] for c in (*inside, *left)])
        others = Side(damage, np.array(weights)[:, None] / sum(weights), sum(counts) - size)
        of_controls.append(
            sizes(Side.of(np.array([signed[c][:1] for c in control]), size, rng), others)[:, 0]
        )
    columns = np.reshape(of_controls, (-1, len(SIZES))).T
    return dict(zip(SIZES, map(quantity, sizes(ours, theirs), columns), strict=True))


def _splits(inside: int, outside: int) -> int:
    """How many circuits of this size there are."""
    return math.comb(inside + outside, inside)


def _permutation_p(inside: np.ndarray, outside: np.ndarray, rng: np.random.Generator) -> float:
    # SciPy's permutation_test refuses a side of one, and a circuit may be one head.
    every, size, observed = np.concatenate([inside, outside]), len(inside), inside.sum() * (1 - 1e-12)
    if _splits(size, len(outside)) <= PERMUTATIONS:  # exact, so that chance cannot carry 1 in 20 past 0.05
        return float((np.sum(list(combinations(every.tolist(), size)), 1) >= observed).mean())
    shuffled = rng.permuted(np.tile(every, (PERMUTATIONS, 1)), axis=1)
    return float(((shuffled[:, :size].sum(1) >= observed).sum() + 1) / (PERMUTATIONS + 1))


def _effect_reading(d: float, delta: float) -> str:
    size = "small: the circuit does not stand out from the rest"
    if d > 1.2:
        size = "very large: the circuit stands far apart from the rest"
    elif d > 0.8:
        size = "large: the circuit stands out"
    elif d > 0.5:
        size = "medium: the circuit differs somewhat from the rest"
    return f"The effect is {size}" + (", against a uniform background." if d > 0.5 and delta > 2 * d else ".")


@metric(
    quantities=["monotonicity", "selectivity"],
    good="high",
    default=["monotonicity >= 0.8", "selectivity > 2"],
)
def dose_response(study: Study, *, by: str = "auto") -> Finding:
    """The behaviour fades as more of the circuit is ablated, and faster than for random circuits.

    Does not show: That every component matters: one dominant head can give the same curve.
    """
    check_choice("value for by", by, ("auto", "components", "strength"))
    study.require_rest()
    sample, circuits = study.sample, study.circuits
    if by == "auto":
        by = (
            "strength" if [part.kind for part in study.circuit._components] == ["direction"] else "components"
        )
    orders = [[] for _ in circuits] if by == "strength" else dose_orders(study, circuits)
    doses: list[Any] = [STRENGTH_DOSES if by == "strength" else quarters(len(order)) for order in orders]
    runs = [
        study.without(circuit).at(dose) if by == "strength" else study.without(circuit._subset(order[:dose]))
        for circuit, order, steps in zip(circuits, orders, doses, strict=True)
        for dose in steps
    ]
    height = sample.height
    recovery = 1 + ratio(sample.mean(sample.changes(runs, sample.full, "dose-response")), height)
    curves = np.split(recovery, np.cumsum([len(steps) for steps in doses])[:-1])  # [doses, draws] each
    floor = float(sample.share(sample.scores([study.empty])[0])[0]) if study.floor_runs else None

    rounding = _rounding_of_mean(study) / height[0]
    falls = [_steps_down(curve[:, 0], floor or 0.0, rounding) for curve in curves]
    monotonic = [float(np.mean(steps)) for steps in falls]
    lost = np.array([1 - curve[-1] for curve in curves])
    background = np.abs(lost[1:]).mean(0) if len(lost) > 1 else np.nan
    selectivity = quantity(lost / np.maximum(background, SMALLEST_SLOPE))
    curve, order, steps = curves[0][:, 0], orders[0], doses[0]
    reading = _dose_reading(monotonic[0], selectivity.value, curve)
    listed = ", ".join(f"{dose:g}" if by == "strength" else str(dose) for dose in steps)
    dosed = f"At strengths {listed}" if by == "strength" else f"With {listed} components ablated"
    explanation = [
        f"{reading} {dosed}, "
        f"the share of the score that is left is {', '.join(f'{value:z.2f}' for value in curve)}.",
    ]
    if len(circuits) > 1:
        explanation.append(
            f"Random circuits of this size change the score by {np.abs(lost[1:, 0]).mean():z.0%}."
        )
    for (before, after), fell in zip(pairwise(steps), falls[0], strict=True):
        if not fell and by == "strength":
            explanation.append(f"It does not fall from strength {before:g} to {after:g}.")
        elif not fell:
            added = ", ".join(map(str, order[before:after][:8])) + (", ..." if after - before > 8 else "")
            explanation.append(f"It does not fall on adding {added}.")
    details = {
        "by": by,
        "fractions": [dose / steps[-1] for dose in steps],
        "faithfulness_at_fraction": curve.tolist(),
        "order": [str(component) for component in order[:MOST_MEASURED]],
        "control_curves": [
            {"fractions": [dose / counts[-1] for dose in counts], "recovery": other[:, 0].tolist()}
            for counts, other in zip(doses[1:], curves[1:], strict=True)
        ],
        "floor": floor,
        "reading": reading,
    }
    no_controls = "Selectivity compares with random circuits, and there are none. Set controls to 1 or more."
    return Finding(
        {"monotonicity": Quantity(monotonic[0], control=median(monotonic[1:])), "selectivity": selectivity},
        details,
        explanation,
        unjudged={} if len(circuits) > 1 else {"selectivity": no_controls},
    )


def _rounding_of_mean(study: Study) -> float:
    """Some models, such as Pythia, round far more than others. A dose too small to matter shows how much."""
    sample = study.sample
    jitter = sample.scores([study.without(study.circuit).at(IDLE_DOSE)])[0] - sample.full
    return max(sample.noise, 3 * float(np.linalg.norm(jitter)) / len(jitter))  # three standard errors


def _steps_down(curve: np.ndarray, floor: float, rounding: float) -> np.ndarray:
    before, after = curve[:-1], curve[1:]
    gone = np.maximum(before, after) <= min(floor + NOISE_BAND, MOST_LEFT)
    regained = np.diff(curve.clip(min=0)) > NOISE_BAND
    return (before - after > rounding) | (gone & ~regained)


def _dose_reading(monotonicity: float, selectivity: float, curve: np.ndarray) -> str:
    if selectivity <= 2:
        return "Not selective: ablating the circuit does too little, next to ablating random components."
    if len(curve) > 3 and curve[-1] < 0.5 and curve[len(curve) // 2] > 0.9:
        return "Redundant: little happens until most of the circuit is gone."
    if monotonicity < 0.8:
        return "A sign of compensation: the score does not keep falling as the dose grows."
    if monotonicity == 1 and selectivity > 3 and (np.diff(curve) < 0).all():
        return "A textbook response: every dose takes more, and random components take little."
    return "A good response: the score falls with the dose."


@metric(quantities=["recovery"], good="low")
def knockout(study: Study) -> Finding:
    """The share of the score that is left when the circuit is ablated.

    Does not show: That the circuit is idle when much is left: backup components can take over.
    """
    sample = study.sample
    scores = sample.scores([study.without(circuit) for circuit in study.circuits], "knockout")
    full, without = sample.full.mean(), float(scores[0].mean())
    explanation = f"The score is {full:z.2f} in the full model and {without:z.2f} without the circuit."
    return Finding({"recovery": quantity(sample.share(scores))}, {"without": without}, [explanation])
