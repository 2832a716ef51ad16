"""Damage: the share of the score that is lost when one part is ablated at every position."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from .._deferred import np
from .._parts.part import Part
from .._spec.part_set import PartSet
from .bootstrap import ratio
from .study import Study

MOST_MEASURED = 256  # parts inside the circuit, or outside it. Of more, a seeded sample is measured.


def damage_draws(study: Study, parts: Sequence[Part]) -> np.ndarray:
    """Bootstrap draws of each part's damage: [parts, draws]."""
    runs = [study.without(PartSet.everywhere([part])) for part in parts]
    changes = study.sample.changes(runs, study.sample.full, "ablating one component at a time")
    return ratio(-study.sample.mean(changes), study.sample.height)


def damages(study: Study, parts: Sequence[Part]) -> dict[Part, float]:
    return dict(zip(parts, damage_draws(study, parts)[:, 0].tolist(), strict=True))


def sampled(study: Study, parts: Sequence[Part], size: int = MOST_MEASURED) -> list[Part]:
    """These parts, or a seeded sample of this size."""
    return study.controls.sampler(parts[0].kind).sample(parts, size) if parts else []


def rest(study: Study, kind: str) -> list[Part]:
    """The parts of this kind outside the circuit, or a seeded sample of them."""
    return study.controls.sampler(kind).outside_sample(MOST_MEASURED)


def quarters(size: int) -> list[int]:
    """How many parts each dose ablates: none, and then each quarter of the circuit, rounded up."""
    return sorted({math.ceil(quarter * size / 4) for quarter in range(5)})


def dose_orders(study: Study, circuits: Sequence[PartSet]) -> list[list[Part]]:
    """The order in which each circuit's parts are ablated: by signed damage, the most first.

    The first circuit is the claim's. Edges, neurons and features keep their listed order if they are ranked already,
    or if there are over MOST_MEASURED of them. A control's edges always do.
    """
    own = study.circuit
    listed = study.scope.has_many and (own.provenance.is_ranked or len(own) > MOST_MEASURED)
    if listed and not own.provenance.is_ranked:
        study.caution(
            f"Over {MOST_MEASURED} {study.scope.name} without scores are dosed as listed, "
            "so list the most important first."
        )
    measured = [] if listed else circuits[:1] if study.scope.on_edges else circuits
    damage = damages(study, list(dict.fromkeys(c for circuit in measured for c in circuit.parts)))
    by_damage = [sorted(circuit.parts, key=lambda c: (-damage[c], str(c))) for circuit in measured]
    return by_damage + [list(circuit.parts) for circuit in circuits[len(measured) :]]


def listing(damage: Mapping[Part, float], *, most: bool = True, count: int = 3) -> str:
    """For a message: the parts with the most or the least absolute damage, each with its damage."""
    chosen = sorted(damage, key=lambda part: abs(damage[part]), reverse=most)[:count]
    return ", ".join(f"{part} ({damage[part]:z.2f})" for part in chosen)


def missing_heads(study: Study) -> list[str]:
    """A hint for a circuit that is not faithful. It knocks out each head, which all claims on the task share."""
    if study.scope.on_edges or study.shape.layers * study.shape.heads > MOST_MEASURED:
        return []
    damage = {head: value for head, value in damages(study, rest(study, "head")).items() if value > 0}
    return [f"Heads outside the circuit with the most damage: {listing(damage)}."] if damage else []
