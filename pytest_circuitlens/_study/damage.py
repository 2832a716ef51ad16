"""Damage: the share of the score that goes when one component is ablated at every position."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import islice

from .._deferred import np
from .._digest import digest
from .._spec.circuit import Circuit
from .._spec.components import Component, Member
from .bootstrap import ratio
from .controls import random_edges
from .study import Study

MOST_MEASURED = 256  # components on one side; a seeded sample stands in for more


def damage_draws(study: Study, components: Sequence[Component]) -> np.ndarray:
    """[components, draws]."""
    runs = [study.without(Circuit(Member(component))) for component in components]
    changes = study.sample.changes(runs, study.sample.full, "ablating one component at a time")
    return ratio(-study.sample.mean(changes), study.sample.height)


def damages(study: Study, components: Sequence[Component]) -> dict[Component, float]:
    return dict(zip(components, damage_draws(study, components)[:, 0].tolist(), strict=True))


def sampled(study: Study, components: Sequence[Component], size: int = MOST_MEASURED) -> list[Component]:
    if len(components) <= size:
        return list(components)
    if components[0].kind == "feature":
        # Which are active changes with the checkpoint, and a baseline needs nearly the same sample.
        return sorted(components, key=lambda component: digest(study.method.seed, str(component)))[:size]
    ordered = sorted(components, key=str)
    return [ordered[index] for index in sorted(study.rng("sample").choice(len(ordered), size, replace=False))]


def outside(study: Study, kind: str) -> list[Component]:
    inside = set(study.circuit._components)
    return [node for node in study.population(kind) if node not in inside]


def outsider_count(study: Study, kind: str) -> int:
    """How many components `rest` stands for."""
    return study.scope.count(kind) - len(study.circuit) if study.scope.on_edges else len(outside(study, kind))


def rest(study: Study, kind: str) -> list[Component]:
    """The components of this kind outside the circuit, or a sample of them."""
    if study.scope.on_edges:
        return list(islice(random_edges(study.shape, study.circuit, study.rng("rest")), MOST_MEASURED))
    return sampled(study, outside(study, kind))


def quarters(size: int) -> list[int]:
    """The doses: none, and then each quarter of a circuit of this size, rounded up."""
    return sorted({math.ceil(quarter * size / 4) for quarter in range(5)})


def dose_orders(study: Study, circuits: Sequence[Circuit]) -> list[list[Component]]:
    """Each circuit's components by signed damage, most first. The first circuit is the claim's.

    Over MOST_MEASURED edges, neurons or features are too many for that, and so are a control's edges; then, and
    when their file scored them, they keep their order.
    """
    own = study.circuit
    listed = study.scope.has_many and (own._ranked or len(own) > MOST_MEASURED)
    if listed and not own._ranked:
        study.caution(
            f"Over {MOST_MEASURED} {study.scope.name} without scores are dosed as listed, "
            "so list the most important first."
        )
    measured = [] if listed else circuits[:1] if study.scope.on_edges else circuits
    damage = damages(study, list(dict.fromkeys(c for circuit in measured for c in circuit._components)))
    by_damage = [sorted(circuit._components, key=lambda c: (-damage[c], str(c))) for circuit in measured]
    return by_damage + [list(circuit._components) for circuit in circuits[len(measured) :]]


def listing(damage: Mapping[Component, float], *, most: bool = True, count: int = 3) -> str:
    """The components with the most or the least damage, whatever its sign, each with its damage."""
    chosen = sorted(damage, key=lambda component: abs(damage[component]), reverse=most)[:count]
    return ", ".join(f"{component} ({damage[component]:z.2f})" for component in chosen)


def missing_heads(study: Study) -> list[str]:
    """A pointer for a circuit that is not enough. It costs the knockouts, which every circuit on the task shares."""
    if study.scope.on_edges or study.shape.layers * study.shape.heads > MOST_MEASURED:
        return []
    damage = {head: value for head, value in damages(study, rest(study, "head")).items() if value > 0}
    return [f"Heads outside the circuit with the most damage: {listing(damage)}."] if damage else []
