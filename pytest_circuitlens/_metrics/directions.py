"""The effect size of directions. There are no "other directions" to list, so they are compared with random ones."""

from __future__ import annotations

from .._deferred import np
from .._errors import Inconclusive
from .._spec.part_set import PartSet
from .._spec.results import Finding
from .._study.bootstrap import quantity, ratio
from .._study.sizes import SMALLEST_SD
from .._study.study import Study

FEWEST_CONTROLS = 39  # so that beating them all has p = 0.025


def direction_effect_size(study: Study) -> Finding:
    """Ablate the circuit's directions together, at their own positions, and compare that with random directions."""
    sample, own, count = study.sample, _directions(study.circuit), max(FEWEST_CONTROLS, study.control_count)
    controls = [_directions(study.controls.draw("controls", number)) for number in range(count)]
    if any(control.size < own.size for control in controls):
        raise Inconclusive(
            "The activations vary too little outside the circuit's directions to draw random ones like them. "
            "Use a subspace with fewer dimensions, or more varied prompts."
        )
    study.controls_run = count
    changes = sample.changes([*map(study.without, (own, *controls))], sample.full, "ablating directions")
    signed = ratio(-sample.mean(changes), sample.height)  # [circuits, draws]
    ours, theirs = np.abs(signed[0]), np.abs(signed[1:])
    d, values = _z_score(ours, theirs), theirs[:, 0]
    of_controls = np.array([_z_score(value, np.delete(values, n)) for n, value in enumerate(values)])
    correction = 1 - 3 / (4 * (count - 1) - 1)
    p = float((1 + (values >= ours[0]).sum()) / (1 + count))
    each, others = signed[:1], theirs
    # Superiority ablates each direction alone. Together, one that matters would hide any number that do not.
    if len(own) > 1:
        singles = [c.subset([c.parts[n % len(c)]]) for n, c in enumerate(controls)]
        runs = [*map(study.without, [*(own.subset([part]) for part in own.parts), *singles])]
        alone = ratio(-sample.mean(sample.changes(runs, sample.full, "each direction")), sample.height)
        each, others = alone[: len(own)], np.abs(alone[len(own) :])
    wins = np.sign(np.abs(each)[:, None] - others).mean((0, 1))
    name = " + ".join(map(str, own.parts))
    reading = f"The direction {'stands' if d[0] > 0.8 else 'does not stand'} out from random ones."
    return Finding(
        {
            "cohens_d": quantity(d, of_controls),
            "glass_delta": quantity(d, of_controls),  # both use only the controls' spread
            "hedges_g": quantity(correction * d, correction * of_controls),
            "superiority": quantity((1 + wins) / 2, [0.5]),  # the median control gets 0.5 by definition
        },
        {
            "damage": dict(zip(map(str, own.parts), each[:, 0].tolist(), strict=True)),
            "direction_damage": float(signed[0, 0]),
            "direction_controls": signed[1:, 0].tolist(),
            "permutation_p": p,
            "reading": reading,
        },
        [
            f"{reading} Ablating {name} changes the score by {ours[0]:z.1%}, and {count} random directions with "
            f"the activations' covariance change it by {values.mean():z.1%} on average (p = {p:.2g})."
        ],
    )


def _directions(circuit: PartSet) -> PartSet:
    return circuit.subset(circuit.of_kind("direction"))


def _z_score(damage: np.ndarray, controls: np.ndarray) -> np.ndarray:
    return (damage - controls.mean(0)) / np.maximum(controls.std(0, ddof=1), SMALLEST_SD)
