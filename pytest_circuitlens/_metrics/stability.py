"""Whether faithfulness holds up: under other ablations, and with parts of the circuit taken out."""

from __future__ import annotations

import math
from collections.abc import Iterator

from .._deferred import np
from .._errors import Inconclusive, first_few
from .._record.record import Entry
from .._spec.catalogue import METRICS, Bar, Facts
from .._spec.part_set import PartSet
from .._spec.plots import Bars, Plot
from .._spec.results import Finding, Quantity
from .._spec.threshold import as_threshold, meets
from .._study.bootstrap import distance, quantity, ratio
from .._study.study import Study
from .declaring import built_in
from .faithfulness import faithfulness_draws

ABLATIONS = ("mean", "resample", "clean_mean", "zero")  # the ones that robustness compares
SEARCH_STEPS, CANDIDATES_PER_STEP, PIECES = 4, 4, 26


def _plot(entry: Entry, faithfulness: dict[str, float | None]) -> Iterator[Plot]:
    yield Bars(
        faithfulness,
        levels={"full model": 1},
        name="ablations",
        title="Faithfulness under each ablation",
        caption="The same circuit and prompts. Only the value written in place of an ablated component differs.",
        xlabel="faithfulness",
    )


@built_in(
    {
        "worst_faithfulness": Facts(
            "high", bar=Bar(">", 0.7, "robust", "faithfulness under the worst ablation")
        )
    },
    plot=_plot,
)
def robustness(study: Study) -> Finding:
    """Whether faithfulness survives each of the four ablations.

    Use it to see whether the result depends on how you ablate. The value is the lowest faithfulness under
    `mean`, `resample`, `clean_mean` and `zero` ablation, and the details name those that change the verdict.

    Does not show: Which ablation asks the right question. Zero ablation harms most circuits.
    """
    own = faithfulness_draws(study, study.sample, study.circuits)
    draws, obstacles = {}, []
    for ablation in ABLATIONS:
        try:
            draws[ablation] = faithfulness_draws(study, study.sample, study.circuits, ablation)
        except Inconclusive as error:
            obstacles.append(f"Under {ablation} there is no faithfulness. {error}")
    values = {ablation: float(draws[ablation][0, 0]) if ablation in draws else None for ablation in ABLATIONS}
    threshold = as_threshold(METRICS["output_variants"].thresholds[0])
    flips = [
        ablation for ablation in draws if meets(values[ablation], threshold) != meets(own[0, 0], threshold)
    ]
    listed = ", ".join(f"{ablation} {values[ablation]:z.2f}" for ablation in draws)
    verdict = f"flips under {', '.join(flips)}" if flips else "is the same under each"
    explanation = [
        f"Faithfulness by ablation: {listed}.",
        f"The verdict on faithfulness > {threshold.bound:g} {verdict}.",
    ]
    # If an ablation could not run, the lowest of the others might pass where the lowest of all four would fail.
    worst = Quantity(math.nan) if obstacles else quantity(np.min(list(draws.values()), 0))
    unjudged = {"worst_faithfulness": " ".join(obstacles)} if obstacles else {}
    details = {"faithfulness": values, "flips": flips}
    return Finding({"worst_faithfulness": worst}, details, explanation, unjudged=unjudged)


@built_in({"incompleteness": Facts("low")})
def completeness(study: Study) -> Finding:
    """Whether the circuit and the full model react alike when the same part is taken out of both.

    Use it to look for backup paths that the circuit lacks, as in Wang et al. 2022. It removes subsets of the
    circuit from both, and gives the largest gap between their scores as a share of the full score. Near 0,
    the two suffer alike.

    Does not show: The worst case: it searches some subsets, so the value is a lower bound.
    """
    sample, circuit = study.sample, study.circuit
    gaps: dict[PartSet, np.ndarray] = {}

    def worst_of(subsets: list[PartSet]) -> PartSet:
        runs = [run for subset in subsets for run in (study.only(circuit - subset), study.without(subset))]
        scores = sample.mean(sample.scores(runs, "completeness"))
        gaps.update(zip(subsets, ratio(scores[::2] - scores[1::2], sample.height), strict=True))
        return max(subsets, key=lambda subset: abs(gaps[subset][0]))

    # Two roles can hold one component at different positions, so remove a role's components at every position.
    roles = {role: circuit.subset(m.part for m in members) for role, members in circuit.roles.items() if role}
    current, rng = worst_of([circuit.subset(()), *roles.values()]), study.rng("completeness")
    components = sorted(circuit.parts, key=str)
    # Greedy search: each step tries moving a few random pieces into or out of the subset, and keeps the largest gap.
    for _ in range(SEARCH_STEPS if components else 0):
        pieces = np.array_split(rng.permutation(len(components)), min(PIECES, len(components)))
        moved = [{components[index] for index in piece} for piece in pieces[:CANDIDATES_PER_STEP]]
        current = worst_of([circuit.subset(set(current.parts) ^ piece) for piece in moved])

    worst = max(gaps, key=lambda subset: abs(gaps[subset][0]))
    only, without = sample.scores([study.only(circuit - worst), study.without(worst)]).mean(1)
    return Finding(
        {"incompleteness": distance(sample.bootstrap.finished(quantity(gaps[worst])))},
        {
            "worst_subset": worst.names,
            "by_role": {role: float(abs(gaps[subset][0])) for role, subset in roles.items()},
            "subsets": len(gaps),
        },
        [
            f"With {first_few(worst.names, 8) or 'nothing'} taken out, the circuit scores {only:z.2f} and "
            f"the full model {without:z.2f}."
        ],
    )
