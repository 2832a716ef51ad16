"""Checking that a model has every part of a circuit. It needs the model's configuration, and no weights."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._errors import ClaimError, first_few
from .._parts.dictionary import checked_index
from .._parts.direction_part import directions_among
from .._parts.feature_part import features_among
from .._parts.part import Member
from .._parts.shape import Shape
from .._parts.site import ModuleOutput
from .._spec.part_set import PartSet

if TYPE_CHECKING:
    from .._models.model import Model


def fitted(circuit: PartSet, model: Model) -> PartSet:
    """`fitted_to_shape`, with the checks that need the model's modules or a dictionary's real size."""
    circuit = fitted_to_shape(circuit, model.shape, model.name)
    for feature in features_among(circuit.parts):
        if feature.holder.size is None:
            from .._engines.coder import Coder  # imports torch

            Coder(
                feature.holder, width=model.shape.width_of(feature.holder.site)
            )  # finds the size by encoding
        checked_index(feature.holder, feature.index or 0)
    for site in (site for part in circuit.parts for site in part.sites):
        if isinstance(site, ModuleOutput) and model.outline.layers[site.layer].norms_after:
            raise site.refusal("a norm")
    return circuit


def fitted_to_shape(circuit: PartSet, shape: Shape, model: str) -> PartSet:
    """The circuit with shorthands such as "attn6" expanded. Raises ClaimError if the model lacks a part."""
    made_for = circuit.provenance.made_for
    if made_for and made_for != Shape(
        shape.layers, shape.heads, made_for.width and shape.width, shape.parallel
    ):
        raise ClaimError(
            f"The circuit's graph was made for a model with {made_for}, and {model} has {shape}. "
            "Run the claim on the model that the graph was found in."
        )
    if faults := list(dict.fromkeys(filter(None, (part.misfit(shape) for part in circuit.parts)))):
        raise ClaimError(
            f"The circuit does not fit {model}, which has {shape}, counted from 0: "
            f"{first_few(faults, separator='; ')}. Correct these, or name the model that has them."
        )
    for direction in directions_among(circuit.parts):
        direction.require_not_layer_rows_everywhere(shape)
    if all(part.expanded(shape) == [part] for part in circuit.parts):
        return circuit
    return circuit.derived(
        {
            role: [Member(one, position) for part, position in members for one in part.expanded(shape)]
            for role, members in circuit.roles.items()
        }
    )
